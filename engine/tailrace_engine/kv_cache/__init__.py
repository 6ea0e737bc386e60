"""Which blocks of the KV cache each sequence holds. Nothing here holds a tensor."""
