"""`Kernels.process_logits` in two launches: one for the masks, and one for what names single tokens."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_kernels.logit_options import ABSENT, FIELDS, LogitOptions, mask_words
from tailrace_kernels.staging import upload

_WIDTH, _ABSENT = tl.constexpr(len(FIELDS)), tl.constexpr(ABSENT)
_PLACE, _ROW, _FIRST, _OUTPUT, _LENGTH, _MASK, _ALLOWED = map(tl.constexpr, range(7))
_BANNED, _BANNED_LENGTH, _BANNED_COUNT, _ENDINGS, _ENDINGS_COUNT = map(tl.constexpr, range(7, 12))
_BIASES, _BIASES_COUNT, _REPETITION, _FREQUENCY, _PRESENCE = map(tl.constexpr, range(12, len(FIELDS)))
_WORD_TILE = 128
_TILE = 1024  # No fewer than the threads, or two of them would each change the same logit.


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
    own = row_options + tl.program_id(0) * _WIDTH
    mask, allowed = tl.load(own + _MASK), tl.load(own + _ALLOWED)
    if (mask == _ABSENT) & (allowed == _ABSENT):
        return
    words, bits = tl.program_id(1) * WORD_TILE + tl.arange(0, WORD_TILE), tl.arange(0, 32)[None, :]
    both = tl.load(masks + mask * WORDS + words, mask=words < tl.where(mask == _ABSENT, 0, WORDS), other=-1)
    both &= tl.load(lists + allowed + words, mask=words < tl.where(allowed == _ABSENT, 0, WORDS), other=-1)
    tokens = words[:, None] * 32 + bits
    row = logits + tl.load(own + _PLACE).to(tl.int64) * VOCABULARY + tokens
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
    """One program takes a row. Barriers keep its options in order, since two may name the same token."""
    own = row_options + tl.program_id(0) * _WIDTH
    row = logits + tl.load(own + _PLACE).to(tl.int64) * VOCABULARY
    token_ids += tl.load(own + _ROW).to(tl.int64) * table_stride
    scratch += tl.program_id(0).to(tl.int64) * VOCABULARY
    _ban_sequences(row, own, token_ids, lists, TILE)
    tl.debug_barrier()
    _ban_endings(
        row, lists + tl.load(own + _ENDINGS), tl.load(own + _ENDINGS_COUNT), scratch, VOCABULARY, TILE
    )
    tl.debug_barrier()
    biased, count = lists + tl.load(own + _BIASES), tl.load(own + _BIASES_COUNT)
    for start in range(0, count, TILE):
        tokens, inside = _load_list(biased, start, count, TILE)
        amounts = _load_list(biased + count, start, count, TILE)[0].to(tl.float32, bitcast=True)
        tl.store(row + tokens, tl.load(row + tokens, mask=inside, other=0.0) + amounts, mask=inside)
    _penalize(row, own, token_ids, scratch, TILE)


@triton.jit
def _load_list(
    items: tl.tensor, start: tl.tensor, end: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    places = start + tl.arange(0, TILE)
    return tl.load(items + places, mask=places < end, other=0), places < end


@triton.jit
def _ban_sequences(
    row: tl.tensor, own: tl.tensor, token_ids: tl.tensor, lists: tl.tensor, TILE: tl.constexpr
) -> None:
    table, count = lists + tl.load(own + _BANNED), tl.load(own + _BANNED_COUNT)
    last, output, length = tl.load(own + _BANNED_LENGTH) - 1, tl.load(own + _OUTPUT), tl.load(own + _LENGTH)
    for start in range(0, count, TILE):
        banned, matches = _load_list(table + last * count, start, count, TILE)
        for place in range(last):
            position = length - last + place
            token = tl.load(token_ids + position, mask=position >= output, other=_ABSENT)
            needed = _load_list(table + place * count, start, count, TILE)[0]
            matches &= (needed == _ABSENT) | (needed == token)
        tl.store(row + banned, float("-inf"), mask=matches)


@triton.jit
def _ban_endings(
    row: tl.tensor,
    endings: tl.tensor,
    count: tl.tensor,
    saved: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    for start in range(0, count, TILE):
        tokens, inside = _load_list(endings, start, count, TILE)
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
        tokens, inside = _load_list(endings, start, count, TILE)
        before = tl.load(saved + tokens, mask=inside, other=0).to(tl.float32, bitcast=True)
        tl.store(row + tokens, before, mask=inside)


@triton.jit
def _penalize(
    row: tl.tensor, own: tl.tensor, token_ids: tl.tensor, counts: tl.tensor, TILE: tl.constexpr
) -> None:
    """The work follows the sequence's length and not the vocabulary's size."""
    penalties = own.to(tl.pointer_type(tl.float32))
    repetition, frequency = tl.load(penalties + _REPETITION), tl.load(penalties + _FREQUENCY)
    presence, output, length = tl.load(penalties + _PRESENCE), tl.load(own + _OUTPUT), tl.load(own + _LENGTH)
    first = tl.where(repetition != 1, tl.load(own + _FIRST), output)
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
