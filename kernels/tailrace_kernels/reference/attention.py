"""Paged attention, one sequence at a time."""

import torch
from torch import Tensor

from tailrace_kernels.interface import RaggedBatch


def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: RaggedBatch,
    scale: float,
    window: int = 0,
    causal: bool = True,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    lookahead: Tensor | None = None,
) -> Tensor:
    """`keys` and `values` are `[blocks, block_size, kv_heads, size]`."""
    (tokens, heads, _), (_, block_size, kv_heads, value_size) = queries.shape, values.shape
    starts = batch.query_starts.tolist()
    output = queries.new_zeros(tokens, heads * value_size)
    for sequence, length in enumerate(batch.context_lengths.tolist()):
        start, end = starts[sequence], starts[sequence + 1]
        blocks = batch.block_table[batch.rows[sequence], : -(-length // block_size)]
        own_keys, own_values = (each[blocks].flatten(0, 1)[:length].float() for each in (keys, values))
        if window:  # Freed blocks may hold NaN, which a weight of 0 would not hide.
            own_values[: max(length - (end - start) + 1 - window, 0)] = 0

        grouped = torch.unflatten(queries[start:end].float(), 1, (kv_heads, heads // kv_heads))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, own_keys) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        query_positions = torch.arange(length - (end - start), length, device=queries.device)
        distance = torch.arange(length, device=queries.device) - query_positions[:, None]
        if position_bias is not None:
            reach = position_bias.shape[1] // 2
            scores += position_bias[:, reach + distance.clamp(-reach, reach)].view_as(scores)
        if causal:
            ahead = 0 if lookahead is None else lookahead[start:end, None]
            scores.masked_fill_((distance > ahead) | (distance <= -(window or length)), -torch.inf)
        if sinks is not None:
            scores = torch.cat(
                [scores, sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, end - start, 1)], dim=-1
            )
        weights = scores.softmax(dim=-1)[..., :length]
        output[start:end] = torch.einsum("hgqk,khd->qhgd", weights, own_values).flatten(1)
    return output
