"""A stand-in for the model, to stress the scheduler. It is no language model.

A KV slot holds a digest of its whole prefix, and each span checks that its blocks hold exactly the digests
of its own tokens. So any block that is shared, copied, swapped or reused wrongly is caught where it is read.
A recurrent state is the digest of all the tokens that it covers.
"""

import random
from collections import Counter

from msgspec.structs import astuple

from tailrace_engine.kv_cache.specs import NULL_BLOCK
from tailrace_engine.messages import TokenLogprobs
from tailrace_engine.step_plan import StepResult


def digests(token_ids):
    chain, digest = [], 0
    for token_id in token_ids:
        digest = hash((digest, token_id))
        chain.append(digest)
    return chain


def next_token(token_ids, seed, vocabulary_size):
    return hash((digests(token_ids)[-1], seed)) % vocabulary_size


def beam_candidates(token_ids, vocabulary_size):
    generator = random.Random(digests(token_ids)[-1])
    scored = sorted(((-generator.random(), token) for token in range(vocabulary_size)), reverse=True)
    return [TokenLogprobs([token], [logprob], rank) for rank, (logprob, token) in enumerate(scored, 1)]


class SimulatedRunner:
    def __init__(self, info):
        self.info = info
        self.swapped = {}
        self.plans = []
        shape = info.cache_shape
        self._kv = [  # The null block is left out, so that any use of it fails.
            {block: [None] * info.block_size for block in range(1, shape.group_blocks(group) + 1)}
            for group in range(len(info.kv_specs))
        ]
        self._rows = {}

    def launch(self, plan):
        self.plans.append(plan)
        self._apply_changes(plan)
        assert sum(span.count for span in plan.spans) <= self.info.max_step_tokens
        assert len({span.row for span in plan.spans}) == len(plan.spans)
        main = self.info.cache_shape.main_group
        assert sum(len(saved[main]) for saved in self.swapped.values()) <= self.info.swap_blocks
        size, written = self.info.block_size, set()
        for span in plan.spans:
            row = self._rows[span.row]
            assert 0 <= span.row < self.info.max_seqs
            assert span.count > 0
            chain = digests(row.token_ids)
            for group, table in row.blocks.items():
                for position in range(span.start, span.start + span.count):
                    block, offset = table[position // size], position % size
                    assert (group, block, offset) not in written
                    written.add((group, block, offset))
                    self._kv[group][block][offset] = chain[position]
        if (recurrent := self.info.cache_shape.recurrent_group) is not None:
            self._advance_states(plan.spans, self._kv[recurrent])
        result = StepResult()
        for span in plan.spans:
            self._read(span, self._rows[span.row], result)
        return lambda: result

    def _advance_states(self, spans, slots):
        used = [{span.state.source, *span.state.targets.values()} - {NULL_BLOCK} for span in spans]
        users = Counter(slot for each in used for slot in each)
        for span in spans:
            chain, (source, targets) = digests(self._rows[span.row].token_ids), astuple(span.state)
            assert slots[source] == [chain[span.start - 1]] if span.start else source == NULL_BLOCK
            written = [slot for slot in targets.values() if slot != NULL_BLOCK]
            assert len(set(written)) == len(written)
            assert all(users[slot] == 1 for slot in written)  # The spans of a step run side by side.
            for position, slot in targets.items():
                assert span.start < position <= span.start + span.count
                if slot != NULL_BLOCK:
                    slots[slot][:] = [chain[position - 1]]

    def _apply_changes(self, plan):
        changes, kv = plan.blocks, self._kv
        for sequence_id, groups in changes.swap_out.items():
            self.swapped[sequence_id] = {g: [kv[g][b].copy() for b in blocks] for g, blocks in groups.items()}
        for swap in changes.swap_in:
            saved = self.swapped.pop(swap.sequence_id)
            for group, blocks in swap.blocks.items():
                kv[group].update(zip(blocks, saved[group][len(saved[group]) - len(blocks) :], strict=True))
        copies = [(group, target, kv[group][source].copy()) for group, source, target in changes.copies]
        for group, target, content in copies:
            kv[group][target] = content
        self._rows.update({new.row: new for new in plan.new_rows})
        for group, row, index, block in changes.appended:
            self._rows[row].blocks[group][index:] = [block]
        for row, position, token_id in plan.new_tokens:
            self._rows[row].token_ids[position : position + 1] = [token_id]

    def _read(self, span, row, result):
        end, size = span.start + span.count, self.info.block_size
        assert len(row.token_ids) >= end
        chain = digests(row.token_ids[:end])
        for group, table in row.blocks.items():
            first = max(0, span.start + 1 - getattr(self.info.kv_specs[group], "window", end))
            assert [self._kv[group][table[at // size]][at % size] for at in range(first, end)] == chain[
                first:
            ]
        if row.prompt_logprobs_from is not None:
            positions = range(max(span.start, row.prompt_logprobs_from), min(end, row.prompt_length - 1))
            if positions:
                result.prompt_logprobs[span.row] = [TokenLogprobs([at + 1], [0.0], 1) for at in positions]
        if span.samples:
            vocabulary = self.info.vocabulary_size
            if row.params.beam_width:
                result.beam_candidates[len(result.token_ids)] = beam_candidates(
                    row.token_ids[:end], vocabulary
                )
            lengths = range(end - span.num_drafts, end + 1)
            sampled = [next_token(row.token_ids[:length], row.seed, vocabulary) for length in lengths]
            result.token_ids += sampled
            row.token_ids[lengths[0] :] = sampled
