"""Speculative decoding: draft a sequence's next tokens, for the model to verify in one step."""
