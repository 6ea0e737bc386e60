"""What a benchmark sends: a named shape filled with seeded tokens, or the lines of a JSONL file."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tailrace import Request, Sampling, TailraceError
from tailrace_engine import EngineConfig

_FIRST_ORDINARY_TOKEN = 256  # most vocabularies keep their special tokens at one end or the other
_LAST_ORDINARY_TOKEN = 30_000


class Job(msgspec.Struct, frozen=True):
    """One request, and one line of a workload file."""

    prompt_token_ids: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=1)]
    max_tokens: Annotated[int, msgspec.Meta(ge=1)]

    def options(self, sampling: dict[str, Any]) -> dict[str, Any]:
        return {"temperature": 0, **sampling, "ignore_eos": True, "max_tokens": self.max_tokens}

    def request(self, sampling: dict[str, Any]) -> Request:
        try:
            options = msgspec.convert(self.options(sampling), Sampling, str_keys=True)
        except msgspec.ValidationError as error:
            raise TailraceError(f"--sampling: {error}") from error
        return Request(prompt_token_ids=self.prompt_token_ids, sampling=options)


@dataclass(frozen=True)
class Shape:
    """Each range gives the fewest and the most tokens."""

    requests: int
    prompt: tuple[int, int]
    output: tuple[int, int]
    shared: int = 0  # tokens that come before every prompt


SHAPES = {
    "single": Shape(1, prompt=(64, 64), output=(128, 128)),
    "mixed": Shape(64, prompt=(32, 256), output=(32, 192)),
    "shared-prefix": Shape(32, prompt=(16, 48), output=(64, 64), shared=1024),
    "long-prompt": Shape(4, prompt=(2048, 2048), output=(16, 16)),
}
WARM_UP = Shape(8, prompt=(16, 128), output=(4, 16))


def without_default_drafts(config: EngineConfig) -> EngineConfig:
    """A model often loops after random tokens, and n-gram drafts would then flatter its speed."""
    return replace(config, ngram_speculation=bool(config.ngram_speculation))


def ordinary_tokens(vocabulary_size: int) -> range:
    return range(min(_FIRST_ORDINARY_TOKEN, vocabulary_size // 8), min(_LAST_ORDINARY_TOKEN, vocabulary_size))


def generate(shape: Shape, tokens: range, seed: int) -> list[Job]:
    """The seed picks the tokens. Lengths depend on the shape alone, so every run does the same work."""
    order, words = random.Random(0), random.Random(f"{shape} {seed}")

    def spread(fewest: int, most: int) -> list[int]:
        last = max(1, shape.requests - 1)
        lengths = [fewest + round((most - fewest) * place / last) for place in range(shape.requests)]
        order.shuffle(lengths)
        return lengths

    prefix = words.choices(tokens, k=shape.shared)
    return [
        Job(prefix + words.choices(tokens, k=prompt_length), output_length)
        for prompt_length, output_length in zip(spread(*shape.prompt), spread(*shape.output), strict=True)
    ]


def read_jobs(path: Path) -> list[Job]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise TailraceError(
            f"workload {str(path)!r} is not one of {', '.join(SHAPES)}, nor a file to read: {error.strerror}"
        ) from error
    jobs = []
    for number, line in enumerate(lines, 1):
        try:
            jobs += [msgspec.json.decode(line, type=Job)] if line.strip() else []
        except msgspec.DecodeError as error:
            raise TailraceError(f"{path}, line {number}: {error}") from error
    if not jobs:
        raise TailraceError(f"{path} holds no request")
    return jobs


def with_new_first_tokens(jobs: list[Job], tokens: range, seed: int) -> list[Job]:
    """New first tokens make the jobs miss the prefix cache, yet share prefixes among themselves as before."""
    return [
        Job(
            [tokens[(job.prompt_token_ids[0] + seed) % len(tokens)], *job.prompt_token_ids[1:]],
            job.max_tokens,
        )
        for job in jobs
    ]


def rounds(workload: str, tokens: range, seeds: range) -> list[list[Job]]:
    """The same work once for each seed, in prompts that no other round has cached."""
    if workload in SHAPES:
        return [generate(SHAPES[workload], tokens, seed) for seed in seeds]
    jobs = read_jobs(Path(workload))
    return [with_new_first_tokens(jobs, tokens, seed) for seed in seeds]
