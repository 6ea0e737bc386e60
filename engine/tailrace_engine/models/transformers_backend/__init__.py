"""Decoders that only transformers defines, run with its code over our KV cache and matrix products."""
