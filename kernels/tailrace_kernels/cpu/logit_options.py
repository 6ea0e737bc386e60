"""`Kernels.process_logits`, one row a task. Every index is checked before it is used."""

import math
from typing import NamedTuple

from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.pointers import Floats, Int32s
from tailrace_kernels.cpu.thread_pool import REFUSED
from tailrace_kernels.cpu.vectors import LANES, lanes_of_bits, load_some, store_some, where
from tailrace_kernels.logit_options import ABSENT, FIELDS

WIDTH = len(FIELDS)
PLACE, ROW, FIRST, OUTPUT, LENGTH, MASK, ALLOWED, BANNED, BANNED_LENGTH, BANNED_COUNT = range(10)
ENDINGS, ENDINGS_COUNT, BIASES, BIASES_COUNT, REPETITION, FREQUENCY, PRESENCE = range(10, WIDTH)


class OptionsJob(NamedTuple):
    logits: Floats
    places: int
    vocabulary: int
    options: Int32s
    float_options: Floats  # the same memory
    masks: Int32s
    mask_count: int
    words: int
    token_ids: Int32s
    table_height: int
    table_width: int
    lists: Int32s
    float_lists: Floats  # the same memory
    lists_length: int
    scratch: Floats  # `[threads, vocabulary]`


@inlined
def _are_tokens(token_ids: Int32s, count: int, vocabulary: int) -> bool:
    outside = 0
    for index in range(count):
        outside += (token_ids[index] < 0) | (token_ids[index] >= vocabulary)
    return outside == 0


@inlined
def _is_listed(job: OptionsJob, offset: int, count: int) -> bool:
    return min(offset, count) >= 0 and offset + count <= job.lists_length


@inlined
def _is_sound(job: OptionsJob, own: Int32s) -> bool:
    banned_count, banned = own[BANNED_COUNT], own[BANNED_LENGTH] * own[BANNED_COUNT]
    return bool(
        0 <= own[PLACE] < job.places
        and 0 <= own[ROW] < job.table_height
        and 0 <= own[FIRST] <= own[OUTPUT] <= own[LENGTH] <= job.table_width
        and ABSENT <= own[MASK] < job.mask_count
        and (own[ALLOWED] == ABSENT or _is_listed(job, own[ALLOWED], job.words))
        and 0 <= banned_count <= banned
        and _is_listed(job, own[BANNED], banned)
        and _is_listed(job, own[ENDINGS], own[ENDINGS_COUNT])
        and _is_listed(job, own[BIASES], 2 * own[BIASES_COUNT])
        and _are_tokens(job.lists + (own[BANNED] + banned - banned_count), banned_count, job.vocabulary)
        and _are_tokens(job.lists + own[ENDINGS], own[ENDINGS_COUNT], job.vocabulary)
        and _are_tokens(job.lists + own[BIASES], own[BIASES_COUNT], job.vocabulary)
    )


@inlined
def _apply_mask(logits: Floats, vocabulary: int, words: Int32s) -> None:
    for at in range(0, vocabulary, LANES):
        allowed, left = lanes_of_bits(words[at // 32] >> at % 32), vocabulary - at
        store_some(logits + at, left, where(allowed, load_some(logits + at, left, 0.0), -math.inf))


@inlined
def _ban_sequences(logits: Floats, table: Int32s, length: int, count: int, end: Int32s, written: int) -> None:
    """The output has `written` tokens, and `end` points just past them."""
    for column in range(count):
        for back in range(1, length):
            token = table[(length - 1 - back) * count + column]
            if token != ABSENT and (back > written or (end + -back)[0] != token):
                break
        else:
            logits[table[(length - 1) * count + column]] = -math.inf


@inlined
def _ban_endings(logits: Floats, vocabulary: int, endings: Int32s, count: int, saved: Floats) -> None:
    for index in range(count):
        saved[endings[index]], logits[endings[index]] = logits[endings[index]], -math.inf
    for token in range(vocabulary):
        if logits[token] > -math.inf:
            return
    for index in range(count):
        logits[endings[index]] = saved[endings[index]]


@inlined
def _penalize(logits: Floats, own: Int32s, penalties: Floats, token_ids: Int32s, counts: Floats) -> None:
    for position in range(own[FIRST], own[LENGTH]):
        counts[token_ids[position]] = 0
    for position in range(own[OUTPUT], own[LENGTH]):
        counts[token_ids[position]] += 1
    for position in range(own[FIRST], own[LENGTH]):
        token = token_ids[position]
        logit, count = logits[token], counts[token]
        if count >= 0:
            logit = logit / penalties[REPETITION] if logit > 0 else logit * penalties[REPETITION]
            logits[token] = logit - count * penalties[FREQUENCY] - penalties[PRESENCE] if count else logit
            counts[token] = -1  # so that each token is penalized once


def process(address: int, task: int, thread: int) -> int:
    job = read_job(address, OptionsJob)
    own, penalties, vocabulary = job.options + task * WIDTH, job.float_options + task * WIDTH, job.vocabulary
    if not _is_sound(job, own):
        return REFUSED
    logits, scratch = job.logits + own[PLACE] * vocabulary, job.scratch + thread * vocabulary
    token_ids = job.token_ids + own[ROW] * job.table_width
    if own[MASK] != ABSENT:
        _apply_mask(logits, vocabulary, job.masks + own[MASK] * job.words)
    if own[ALLOWED] != ABSENT:
        _apply_mask(logits, vocabulary, job.lists + own[ALLOWED])
    end, written = token_ids + own[LENGTH], own[LENGTH] - own[OUTPUT]
    _ban_sequences(logits, job.lists + own[BANNED], own[BANNED_LENGTH], own[BANNED_COUNT], end, written)
    if own[ENDINGS_COUNT]:
        _ban_endings(logits, vocabulary, job.lists + own[ENDINGS], own[ENDINGS_COUNT], scratch)
    for index in range(own[BIASES], own[BIASES] + own[BIASES_COUNT]):
        logits[job.lists[index]] += job.float_lists[index + own[BIASES_COUNT]]
    if penalties[REPETITION] != 1 or penalties[FREQUENCY] or penalties[PRESENCE]:
        if not _are_tokens(token_ids + own[FIRST], own[LENGTH] - own[FIRST], vocabulary):
            return REFUSED
        _penalize(logits, own, penalties, token_ids, scratch)
    return 0
