"""Requests to T5 and BART, whose prompt goes to an encoder. Their models are in `models`."""
