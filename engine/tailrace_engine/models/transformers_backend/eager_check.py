"""The check at start that a model gives, packed and paged, what it gives with its own eager attention."""

from typing import Any

import torch
from torch import Tensor

from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.kv_cache import allocate_caches, scratch_batch
from tailrace_engine.models.transformers_backend.attention import IMPLEMENTATION
from tailrace_engine.models.transformers_backend.model import TransformersDecoder
from tailrace_kernels.interface import Kernels

_PROMPT_TOKENS = 24


def check_against_eager(decoder: TransformersDecoder, model: Any, kernels: Kernels) -> None:
    """Two prompts share two steps, so state that is kept anywhere but in the cache shows as a difference."""
    length = min(_PROMPT_TOKENS, decoder.context_limit)
    prompts = torch.randint(decoder.vocabulary_size, (2, length), generator=torch.Generator().manual_seed(0))
    prompts = prompts.to(kernels.device)
    model.set_attn_implementation("eager")
    expected = torch.cat([model(input_ids=prompt[None], use_cache=False)[0][0] for prompt in prompts]).float()
    model.set_attn_implementation(IMPLEMENTATION)

    def difference(token_ids: Tensor, embeddings: Tensor | None) -> float:
        hidden = _in_two_steps(decoder, kernels, token_ids, embeddings)
        found = decoder.logits(hidden) if decoder.generates else hidden.float()
        if kernels.dtype == torch.float32:  # Logits may share an offset far larger than their spread.
            return float(((found - expected).std(dim=1) / expected.std(dim=1).clamp(min=1e-6)).max())
        # In 16 bits, rounding alone blurs such logits, and can send a token to another expert.
        return float(((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)).median())

    allowed = 0.01 if kernels.dtype == torch.float32 else 0.1
    if not (error := difference(prompts, None)) <= allowed:
        raise ValueError(
            f"in a packed batch over a paged cache, its output differs from that of its own eager attention "
            f"by {error:.1%} in {kernels.dtype}"
        )
    decoder.takes_embeddings = difference(0 * prompts, model.get_input_embeddings()(prompts)) <= allowed


def _in_two_steps(
    decoder: TransformersDecoder, kernels: Kernels, prompts: Tensor, embeddings: Tensor | None
) -> Tensor:
    length, device = prompts.shape[1], kernels.device
    blocks = -(-length // kernels.block_size)
    caches = allocate_caches(kernels, decoder.kv_groups, [2 * blocks] * len(decoder.kv_groups), exact=True)
    hidden = torch.empty(2, length, decoder.hidden_size, dtype=kernels.dtype, device=device)
    splits = length // 3, length - 1
    for spans in [range(split) for split in splits], [range(split, length) for split in splits]:
        if not any(spans):
            continue
        batch = scratch_batch(kernels, [length] * 2, spans)
        rows, positions = batch.slots // (blocks * kernels.block_size), batch.positions
        given = [] if embeddings is None else [(0, embeddings[rows, positions])]
        context = ForwardContext(caches, [batch] * len(caches), embeddings=given)
        everything = torch.arange(len(rows), device=device)
        hidden[rows, positions] = decoder.forward(prompts[rows, positions], context, everything)
    return hidden.flatten(0, 1)
