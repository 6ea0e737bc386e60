"""Judges result streams by the wire protocol alone. It uses neither the client nor the message types."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

Entry = dict[str, Any]
Position = list[tuple[Any, ...]]  # token ID, logprob, rank and text of each candidate


class Violation(Exception):
    """A stream breaks the wire protocol, regardless of what it should contain."""


@dataclass
class Sample:
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[Position] = field(default_factory=list)
    cumulative_logprob: float | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass
class Answer:
    """The parts of a result stream that must not depend on faults."""

    samples: dict[int, Sample] = field(default_factory=dict)
    prompt_logprobs: list[Position] | None = None
    usage: tuple[int, int] = (0, 0)


def read_entry(fields: Mapping[bytes, bytes]) -> Entry:
    entry: Entry = (
        json.loads(fields[b"json"]) if b"json" in fields else msgspec.msgpack.decode(fields[b"body"])
    )
    return entry


def assemble(entries: Sequence[Entry], output_kind: str) -> Answer:
    """Raises `Violation` at a gap, a repeat, an error, or anything but one last entry."""
    last_entries = [place for place, entry in enumerate(entries) if entry.get("finished")]
    if not last_entries:
        raise Violation(f"lost: none of its {len(entries)} entries is a last one")
    if last_entries != [len(entries) - 1]:
        raise Violation(f"entries {last_entries} of {len(entries)} say that they are the last")
    if error := entries[-1].get("error"):
        raise Violation(f"ended with {error['code']}: {error['message']}")
    if output_kind == "final" and len(entries) > 1:
        raise Violation(f"a final output has {len(entries)} entries")

    usage = entries[-1]["usage"]
    answer = Answer(usage=(usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)))
    for entry in entries:
        if entry.get("prompt_logprobs"):
            if answer.prompt_logprobs is not None and output_kind == "delta":
                raise Violation("the prompt's logprobs are repeated")
            answer.prompt_logprobs = _positions(entry["prompt_logprobs"])
        for output in entry.get("outputs", []):
            index = output.get("index", 0)
            earlier = answer.samples.setdefault(index, Sample())
            if output_kind == "delta":
                _extend(earlier, output)
            else:
                answer.samples[index] = _replacement(earlier, output)
    if not answer.samples or not all(sample.finish_reason for sample in answer.samples.values()):
        raise Violation("an output never finished")
    return answer


def differences(answer: Answer, expected: Answer) -> Iterator[str]:
    """The names of the parts that differ. Logprobs must be equal, not merely close."""
    if answer.samples.keys() != expected.samples.keys():
        yield "the number of outputs"
        return
    for index, sample in answer.samples.items():
        for name, value in vars(sample).items():
            if value != getattr(expected.samples[index], name):
                yield f"{name} of output {index}"
    for name in ("prompt_logprobs", "usage"):
        if getattr(answer, name) != getattr(expected, name):
            yield name


def _extend(sample: Sample, output: Entry) -> None:
    name = f"output {output.get('index', 0)}"
    if sample.finish_reason:
        raise Violation(f"{name} goes on after it finished")
    for unit, offset, length in (
        ("tokens", output.get("offset", 0), len(sample.tokens)),
        ("bytes", output.get("text_offset", 0), len(sample.text.encode())),
    ):
        if offset != length:
            fault = "repeats" if offset < length else "skips"
            raise Violation(f"{name} {fault} {unit}: an entry starts at {offset}, after {length}")
    sample.tokens += output.get("token_ids", [])
    sample.text += output.get("text", "")
    sample.logprobs += _positions(output.get("logprobs") or {})
    sample.cumulative_logprob = output.get("cumulative_logprob", sample.cumulative_logprob)
    sample.finish_reason, sample.stop_reason = output.get("finish_reason"), output.get("stop_reason")


def _replacement(earlier: Sample, output: Entry) -> Sample:
    sample = Sample()
    _extend(sample, output)
    if not (
        sample.tokens[: len(earlier.tokens)] == earlier.tokens
        and sample.text.startswith(earlier.text)
        and sample.logprobs[: len(earlier.logprobs)] == earlier.logprobs
    ):
        raise Violation(f"output {output.get('index', 0)} takes back what an earlier entry said")
    return sample


def _positions(flat: Entry) -> list[Position]:
    columns = (flat.get(name, []) for name in ("token_ids", "logprobs", "ranks", "decoded_tokens"))
    candidates = list(zip(*columns, strict=True))
    spans = zip(flat.get("start_indices", []), flat.get("end_indices", []), strict=True)
    return [candidates[start:end] for start, end in spans]
