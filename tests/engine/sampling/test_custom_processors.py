import math
import sys
from dataclasses import dataclass

import msgspec
import pytest
import torch

from tailrace.wire.errors import RequestError
from tailrace.wire.messages import StructuredOutputs
from tests.support.engines import Stream, ask, content

PROMPT = [5, 6, 7, 8]


def ban_seen(prompt, output, logits):
    logits[prompt + output] = -math.inf
    return logits


@dataclass
class Count:
    """Forces one more than the last token."""

    start: int

    def __call__(self, output, logits):
        forced = torch.full_like(logits, -math.inf, dtype=torch.float64)
        forced[output[-1] + 1 if output else self.start] = 0
        return forced


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_processor_sees_every_token_and_agrees_with_transformers(rig, reference, run_ahead):
    requests = [
        ask(PROMPT, max_tokens=12, ignore_eos=True, logits_processors=[processor])
        for processor in (ban_seen, Count(20))
    ]
    banned, counted = rig.run(requests, rig.core(run_ahead=run_ahead))
    expected = reference.generate(
        torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False, no_repeat_ngram_size=1, eos_token_id=None
    )
    assert banned.outputs[0].token_ids == expected[0, len(PROMPT) :].tolist()
    assert counted.outputs[0].token_ids == list(range(20, 32))


def test_samples_resume_with_the_same_tokens(rig):
    request = ask(
        PROMPT, n=3, temperature=0.3, seed=1, max_tokens=30, ignore_eos=True, logits_processors=[ban_seen]
    )
    whole, stream = rig.one(request), Stream(request)
    assert [len({*PROMPT, *output.token_ids}) for output in whole.outputs] == [34] * 3
    core = rig.core(run_ahead=True)
    while not stream.finished:
        rig.serve([stream], core, steps=7)
    assert content(stream.merged()) == content(whole)


def test_a_processor_cannot_undo_a_grammar(rig):
    request = ask(
        "Say",
        max_tokens=20,
        structured_outputs=StructuredOutputs(choice=["yes"]),
        logits_processors=[lambda output, logits: torch.zeros_like(logits)],
    )
    assert rig.one(request).text == "yes"


class Unloadable:
    def __call__(self, output, logits):
        return logits

    def __reduce__(self):
        return int, ("no number",)


def raises_half_a_character(output, logits):
    raise ValueError("\ud800")


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (lambda output, logits: logits * (1 / (len(output) - 3)), "ZeroDivisionError"),
        (lambda output, logits: sys.exit(3), "SystemExit: 3"),
        (raises_half_a_character, r"ValueError: \ud800"),
        (lambda output, logits: None, "must return a tensor, not NoneType"),
        (lambda output, logits: logits.resize_(3), "of shape [3]"),
        (lambda output, logits: logits.long(), "torch.int64"),
        (lambda output, logits: logits.to("meta"), "meta"),
        (lambda output, logits: logits.index_fill_(0, torch.tensor([9]), math.nan), "NaN"),
        (lambda output, logits: logits.fill_(-math.inf), "ruled out every token"),
        (lambda logits: logits, "TypeError"),
        (Unloadable(), "no number"),
    ],
)
def test_a_bad_processor_fails_only_its_own_request(rig, processor, cause):
    plain = ask(PROMPT, max_tokens=8, ignore_eos=True)
    bad = ask(PROMPT, max_tokens=8, ignore_eos=True, n=2, logits_processors=[processor])
    core = rig.core(run_ahead=True)
    before, failed, after = rig.run([plain, bad, plain], core)
    assert failed.error.code == "failed"
    assert "sampling.logits_processors[0] failed" in failed.error.message
    assert cause in failed.error.message
    later = rig.run([plain] * 4, core)  # in the same rows
    assert [content(result) for result in (before, after, *later)] == [content(rig.one(plain))] * 6


@pytest.mark.parametrize(
    ("sampling", "problem"),
    [
        ({"logits_processors": ["os.system"]}, "must be a callable"),
        ({"logits_processors": [b"\x80\x05N."]}, "must be a callable"),
        ({"logits_processors": [msgspec.msgpack.Ext(2, b"\x80\x05N.")]}, "must be a callable"),
        ({"logits_processors": [ban_seen] * 17}, "the limit is 16"),
        ({"logits_processors": [ban_seen], "beam_width": 2}, "cannot be used with beam_width"),
    ],
)
def test_what_is_no_trusted_processor_is_refused(rig, sampling, problem):
    with pytest.raises(RequestError, match=problem):
        rig.one(ask(PROMPT, max_tokens=2, **sampling))
