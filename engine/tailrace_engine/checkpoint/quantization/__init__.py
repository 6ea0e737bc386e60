"""Readers of quantized checkpoints. Each format maps onto a `GroupedMatrix` or an `Fp8Matrix`."""
