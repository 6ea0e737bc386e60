"""KV transfer: blocks kept outside the cache, which this worker or another can load to skip a prefill."""
