"""`Kernels.process_logits` in two launches: one for masks, and one for bans, biases and penalties."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.logit_options import ABSENT, FIELDS, LogitOptions, field_indices, mask_words
from tailrace_kernels.staging import upload


def _indices(*names: str) -> list[tl.constexpr]:
    return list(map(tl.constexpr, field_indices(*names)))


_WIDTH, _ABSENT = tl.constexpr(len(FIELDS)), tl.constexpr(ABSENT)
_LOGITS_ROW, _ROW, _LENGTH = _indices("logits_row", "row", "length")
_PROMPT_START, _OUTPUT_START = _indices("prompt_start", "output_start")
_MASK, _ALLOWED, _STOPS, _STOPS_COUNT = _indices("mask", "allowed", "stops", "stops_count")
_BANNED, _BANNED_LENGTH, _BANNED_COUNT = _indices("banned", "banned_length", "banned_count")
_BIASES, _BIASES_COUNT = _indices("biases", "biases_count")
_REPETITION, _FREQUENCY, _PRESENCE = _indices("repetition", "frequency", "presence")
_WORD_TILE = 128
_TILE = 1024  # With more threads than this, two of them would each change the same logit.


def process_logits(logits: Tensor, options: LogitOptions) -> None:
    if not logits.is_contiguous() or logits.data_ptr() % 16:
        raise ValueError("logits that are changed in place must be contiguous, and start on 16 bytes")
    rows, vocabulary = len(options.rows), logits.shape[1]
    table = upload(options.rows.view(np.int32), np.int32, logits.device)
    words = mask_words(vocabulary)
    _mask_logits_kernel[rows, triton.cdiv(words, _WORD_TILE)](
        logits,
        table,
        upload(options.masks, np.int32, logits.device) if len(options.masks) else table,
        options.lists,
        VOCABULARY=vocabulary,
        WORD_TILE=min(_WORD_TILE, triton.next_power_of_2(words)),
        enable_fp_fusion=False,
    )
    _penalize_logits_kernel[(rows,)](
        logits,
        table,
        options.token_ids,
        options.token_ids.stride(0),
        options.lists,
        logits.new_empty(rows, vocabulary, dtype=torch.int32),
        VOCABULARY=vocabulary,
        TILE=_TILE,
        num_warps=8,
        enable_fp_fusion=False,  # so that a penalty has the bits that it has on a CPU
    )


@triton.jit
def _mask_logits_kernel(
    logits: tl.tensor,
    row_options: tl.tensor,
    masks: tl.tensor,
    lists: tl.tensor,
    VOCABULARY: tl.constexpr,
    WORD_TILE: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = (VOCABULARY + 31) // 32
    fields = row_options + tl.program_id(0) * _WIDTH
    mask, allowed = tl.load(fields + _MASK), tl.load(fields + _ALLOWED)
    if (mask == _ABSENT) & (allowed == _ABSENT):
        return
    words, bits = tl.program_id(1) * WORD_TILE + tl.arange(0, WORD_TILE), tl.arange(0, 32)[None, :]
    both = tl.load(masks + mask * WORDS + words, mask=words < tl.where(mask == _ABSENT, 0, WORDS), other=-1)
    both &= tl.load(lists + allowed + words, mask=words < tl.where(allowed == _ABSENT, 0, WORDS), other=-1)
    tokens = words[:, None] * 32 + bits
    row = logits + tl.load(fields + _LOGITS_ROW).to(tl.int64) * VOCABULARY + tokens
    values = tl.load(row, mask=tokens < VOCABULARY, other=0.0)
    tl.store(row, tl.where((both[:, None] >> bits) & 1 != 0, values, float("-inf")), mask=tokens < VOCABULARY)


@triton.jit(do_not_specialize=["table_stride"])
def _penalize_logits_kernel(
    logits: tl.tensor,
    row_options: tl.tensor,
    token_ids: tl.tensor,
    table_stride: tl.tensor,
    lists: tl.tensor,
    scratch: tl.tensor,  # int32 [programs, VOCABULARY], uninitialized
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program takes one row. Barriers order its options, because two may change the same logit."""
    fields = row_options + tl.program_id(0) * _WIDTH
    row = logits + tl.load(fields + _LOGITS_ROW).to(tl.int64) * VOCABULARY
    token_ids += tl.load(fields + _ROW).to(tl.int64) * table_stride
    scratch += tl.program_id(0).to(tl.int64) * VOCABULARY
    _ban_sequences(row, fields, token_ids, lists, TILE)
    tl.debug_barrier()
    _ban_stop_tokens(
        row, lists + tl.load(fields + _STOPS), tl.load(fields + _STOPS_COUNT), scratch, VOCABULARY, TILE
    )
    tl.debug_barrier()
    biased, count = lists + tl.load(fields + _BIASES), tl.load(fields + _BIASES_COUNT)
    for start in range(0, count, TILE):
        tokens, inside = _load_list(biased, start, count, TILE)
        amounts = _load_list(biased + count, start, count, TILE)[0].to(tl.float32, bitcast=True)
        tl.store(row + tokens, tl.load(row + tokens, mask=inside, other=0.0) + amounts, mask=inside)
    _penalize(row, fields, token_ids, scratch, TILE)


@triton.jit
def _load_list(
    items: tl.tensor, start: tl.tensor, end: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    places = start + tl.arange(0, TILE)
    return tl.load(items + places, mask=places < end, other=0), places < end


@triton.jit
def _ban_sequences(
    row: tl.tensor, fields: tl.tensor, token_ids: tl.tensor, lists: tl.tensor, TILE: tl.constexpr
) -> None:
    table, count = lists + tl.load(fields + _BANNED), tl.load(fields + _BANNED_COUNT)
    last, output, length = (
        tl.load(fields + _BANNED_LENGTH) - 1,
        tl.load(fields + _OUTPUT_START),
        tl.load(fields + _LENGTH),
    )
    for start in range(0, count, TILE):
        banned, matches = _load_list(table + last * count, start, count, TILE)
        for place in range(last):
            position = length - last + place
            token = tl.load(token_ids + position, mask=position >= output, other=_ABSENT)
            needed = _load_list(table + place * count, start, count, TILE)[0]
            matches &= (needed == _ABSENT) | (needed == token)
        tl.store(row + banned, float("-inf"), mask=matches)


@triton.jit
def _ban_stop_tokens(
    row: tl.tensor,
    stops: tl.tensor,
    count: tl.tensor,
    saved: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    for start in range(0, count, TILE):
        tokens, inside = _load_list(stops, start, count, TILE)
        before = tl.load(row + tokens, mask=inside, other=0.0)
        tl.store(saved + tokens, before.to(tl.int32, bitcast=True), mask=inside)
        tl.store(row + tokens, float("-inf"), mask=inside)
    tl.debug_barrier()
    searched, none_allowed = tl.full([], 0, tl.int32), count > 0
    while none_allowed & (searched < VOCABULARY):
        tokens = searched + tl.arange(0, TILE)
        values = tl.load(row + tokens, mask=tokens < VOCABULARY, other=float("-inf"))
        none_allowed = tl.sum((values > float("-inf")).to(tl.int32), axis=0) == 0
        searched += TILE
    for start in range(0, tl.where(none_allowed, count, 0), TILE):
        tokens, inside = _load_list(stops, start, count, TILE)
        before = tl.load(saved + tokens, mask=inside, other=0).to(tl.float32, bitcast=True)
        tl.store(row + tokens, before, mask=inside)


@triton.jit
def _penalize(
    row: tl.tensor, fields: tl.tensor, token_ids: tl.tensor, counts: tl.tensor, TILE: tl.constexpr
) -> None:
    """Apply the penalties in time that grows with the sequence's length, and not with the vocabulary."""
    penalties = fields.to(tl.pointer_type(tl.float32))
    repetition, frequency = tl.load(penalties + _REPETITION), tl.load(penalties + _FREQUENCY)
    presence, output, length = (
        tl.load(penalties + _PRESENCE),
        tl.load(fields + _OUTPUT_START),
        tl.load(fields + _LENGTH),
    )
    first = tl.where(repetition != 1, tl.load(fields + _PROMPT_START), output)
    end = tl.where((repetition != 1) | (frequency != 0) | (presence != 0), length, 0)
    for start in range(first, end, TILE):
        tokens, inside = _load_list(token_ids, start, end, TILE)
        tl.store(counts + tokens, 0, mask=inside)
    tl.debug_barrier()
    for start in range(output, end, TILE):
        tokens, inside = _load_list(token_ids, start, end, TILE)
        tl.atomic_add(counts + tokens, 1, mask=inside, sem="relaxed")
    tl.debug_barrier()
    for start in range(first, end, TILE):
        tokens, inside = _load_list(token_ids, start, end, TILE)
        # Of a token's occurrences, only one finds its count, and that one applies the penalties.
        count = tl.atomic_xchg(counts + tokens, -1, mask=inside, sem="relaxed")
        applies = inside & (count >= 0)
        logit = tl.load(row + tokens, mask=applies, other=0.0)
        logit = tl.where(logit > 0, tl.div_rn(logit, repetition), logit * repetition)
        logit = tl.where(count > 0, logit - count.to(tl.float32) * frequency - presence, logit)
        tl.store(row + tokens, logit, mask=applies)
