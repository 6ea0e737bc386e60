"""From logits to tokens: the sampler, logits processors, grammars and beam search."""
