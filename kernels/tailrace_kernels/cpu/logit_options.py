"""`Kernels.process_logits`, with one task for each row. Every index is checked before it is used."""

import math
from typing import NamedTuple

from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.pointers import Floats, Int32s
from tailrace_kernels.cpu.thread_pool import REFUSED
from tailrace_kernels.cpu.vectors import LANES, lanes_of_bits, load_some, store_some, where
from tailrace_kernels.logit_options import ABSENT, FIELDS, field_indices

WIDTH = len(FIELDS)
LOGITS_ROW, ROW, LENGTH = field_indices("logits_row", "row", "length")
PROMPT_START, OUTPUT_START = field_indices("prompt_start", "output_start")
MASK, ALLOWED, STOPS, STOPS_COUNT = field_indices("mask", "allowed", "stops", "stops_count")
BANNED, BANNED_LENGTH, BANNED_COUNT = field_indices("banned", "banned_length", "banned_count")
BIASES, BIASES_COUNT = field_indices("biases", "biases_count")
REPETITION, FREQUENCY, PRESENCE = field_indices("repetition", "frequency", "presence")


class OptionsJob(NamedTuple):
    logits: Floats
    logits_rows: int
    vocabulary: int
    options: Int32s
    float_options: Floats  # `options` again, to read the penalties
    masks: Int32s
    mask_count: int
    words: int
    token_ids: Int32s
    table_height: int
    table_width: int
    lists: Int32s
    float_lists: Floats  # `lists` again, to read the biases
    lists_length: int
    scratch: Floats  # `[threads, vocabulary]`


@inlined
def _are_tokens(token_ids: Int32s, count: int, vocabulary: int) -> bool:
    outside = 0
    for index in range(count):
        outside += (token_ids[index] < 0) | (token_ids[index] >= vocabulary)
    return outside == 0


@inlined
def _fits_lists(job: OptionsJob, offset: int, count: int) -> bool:
    return min(offset, count) >= 0 and offset + count <= job.lists_length


@inlined
def _is_valid(job: OptionsJob, fields: Int32s) -> bool:
    banned_count, banned = fields[BANNED_COUNT], fields[BANNED_LENGTH] * fields[BANNED_COUNT]
    return bool(
        0 <= fields[LOGITS_ROW] < job.logits_rows
        and 0 <= fields[ROW] < job.table_height
        and 0 <= fields[PROMPT_START] <= fields[OUTPUT_START] <= fields[LENGTH] <= job.table_width
        and ABSENT <= fields[MASK] < job.mask_count
        and (fields[ALLOWED] == ABSENT or _fits_lists(job, fields[ALLOWED], job.words))
        and 0 <= banned_count <= banned
        and _fits_lists(job, fields[BANNED], banned)
        and _fits_lists(job, fields[STOPS], fields[STOPS_COUNT])
        and _fits_lists(job, fields[BIASES], 2 * fields[BIASES_COUNT])
        and _are_tokens(job.lists + (fields[BANNED] + banned - banned_count), banned_count, job.vocabulary)
        and _are_tokens(job.lists + fields[STOPS], fields[STOPS_COUNT], job.vocabulary)
        and _are_tokens(job.lists + fields[BIASES], fields[BIASES_COUNT], job.vocabulary)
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
def _ban_stop_tokens(logits: Floats, vocabulary: int, stops: Int32s, count: int, saved: Floats) -> None:
    for index in range(count):
        saved[stops[index]], logits[stops[index]] = logits[stops[index]], -math.inf
    for token in range(vocabulary):
        if logits[token] > -math.inf:
            return
    for index in range(count):
        logits[stops[index]] = saved[stops[index]]


@inlined
def _penalize(logits: Floats, fields: Int32s, penalties: Floats, token_ids: Int32s, counts: Floats) -> None:
    for position in range(fields[PROMPT_START], fields[LENGTH]):
        counts[token_ids[position]] = 0
    for position in range(fields[OUTPUT_START], fields[LENGTH]):
        counts[token_ids[position]] += 1
    for position in range(fields[PROMPT_START], fields[LENGTH]):
        token = token_ids[position]
        logit, count = logits[token], counts[token]
        if count >= 0:
            logit = logit / penalties[REPETITION] if logit > 0 else logit * penalties[REPETITION]
            logits[token] = logit - count * penalties[FREQUENCY] - penalties[PRESENCE] if count else logit
            counts[token] = -1  # so that each token is penalized once


def process(address: int, task: int, thread: int) -> int:
    job = read_job(address, OptionsJob)
    fields, penalties, vocabulary = (
        job.options + task * WIDTH,
        job.float_options + task * WIDTH,
        job.vocabulary,
    )
    if not _is_valid(job, fields):
        return REFUSED
    logits, scratch = job.logits + fields[LOGITS_ROW] * vocabulary, job.scratch + thread * vocabulary
    token_ids = job.token_ids + fields[ROW] * job.table_width
    if fields[MASK] != ABSENT:
        _apply_mask(logits, vocabulary, job.masks + fields[MASK] * job.words)
    if fields[ALLOWED] != ABSENT:
        _apply_mask(logits, vocabulary, job.lists + fields[ALLOWED])
    end, written = token_ids + fields[LENGTH], fields[LENGTH] - fields[OUTPUT_START]
    _ban_sequences(
        logits, job.lists + fields[BANNED], fields[BANNED_LENGTH], fields[BANNED_COUNT], end, written
    )
    if fields[STOPS_COUNT]:
        _ban_stop_tokens(logits, vocabulary, job.lists + fields[STOPS], fields[STOPS_COUNT], scratch)
    for index in range(fields[BIASES], fields[BIASES] + fields[BIASES_COUNT]):
        logits[job.lists[index]] += job.float_lists[index + fields[BIASES_COUNT]]
    if penalties[REPETITION] != 1 or penalties[FREQUENCY] or penalties[PRESENCE]:
        if not _are_tokens(
            token_ids + fields[PROMPT_START], fields[LENGTH] - fields[PROMPT_START], vocabulary
        ):
            return REFUSED
        _penalize(logits, fields, penalties, token_ids, scratch)
    return 0
