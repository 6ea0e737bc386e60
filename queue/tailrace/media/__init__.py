"""Fetches images by URL from the hosts that an operator lists, for the gateway and for batches."""
