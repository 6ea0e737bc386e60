"""Turns `sampling.structured_outputs` into a grammar, which the core compiles and enforces."""
