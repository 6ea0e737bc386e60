"""LoRA adapters: loading them, keeping them in memory, and applying them to a batch."""
