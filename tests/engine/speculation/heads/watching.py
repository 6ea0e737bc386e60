"""Cores that draft with a head, and what that head computes."""

from typing import NamedTuple

import torch

from tailrace_engine import EngineConfig
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.startup import start_core

# With so few tokens and so much noise, even a random head has many drafts accepted, and many rejected.
FEW_TOKENS = {"temperature": 2.0, "allowed_token_ids": [12, 30, 99, 300], "ignore_eos": True}
OPTIONS = {
    "device": "cpu",
    "threads": 1,
    "max_seqs": 8,
    "kv_cache_tokens": 2048,
    "draft_kv_cache_tokens": 2048,
    "speculative_tokens": 3,
    "speculation_backoff": False,
}


class Proposal(NamedTuple):
    token_ids: list[int]
    drafts: list[int]
    logits: torch.Tensor  # a row for each draft


def head_core(model, head=None, **options):
    choice = {"draft_model": head} if head else {"mtp_speculation": True}
    return start_core(resolve(str(model)), EngineConfig(**OPTIONS | choice | options))


def watch(core):
    """A list that gets each of the core's proposals."""
    proposer, proposals, steps = core.plugins[0].proposer, [], []
    sampler, propose = proposer._runner._sampler, proposer.propose
    sample = sampler.sample

    def note_logits(rows, positions, logits, masks):
        steps.append(dict(zip(rows.tolist(), logits.clone(), strict=True)))
        sample(rows, positions, logits, masks)

    def note_proposal(wanted):
        steps.clear()
        drafts = propose(wanted)
        for sequence, draft in drafts.items():
            logits = torch.stack([step[sequence.row] for step in steps if sequence.row in step])
            proposals.append(Proposal(sequence.token_ids.copy(), draft.token_ids, logits))
        return drafts

    sampler.sample, proposer.propose = note_logits, note_proposal
    return proposals
