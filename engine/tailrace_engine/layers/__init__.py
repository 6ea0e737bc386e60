"""The layers that models are built from. Each loads, shards, quantizes and applies LoRA by itself."""
