"""Perplexity under each quantization, beside llama.cpp's on the same tokens and scored positions."""

import math
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import get_args, get_type_hints

import msgspec

from benchmarks.command_line import Positive, run_command
from benchmarks.report import write_json
from benchmarks.targets.spec import TargetSpec, parse_targets
from tailrace import Request, Sampling, TailraceError
from tailrace.safe_text import for_terminal
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.checkpoint.files import resolve
from tailrace_worker.cli.worker import DEFAULT_ENGINE_OPTIONS, EngineOptions

QUANTIZATIONS = get_args(get_args(get_type_hints(EngineConfig)["quantization"])[0])
DEFAULT_TARGETS = ("engine", *(f"engine --quantization {name}" for name in QUANTIZATIONS))
_CHAPTERS = ("execmodel", "objects", "exceptions", "formatstrings", "import", "comparisons")


def python_manual() -> str:
    """Every Python carries this text, though its releases differ a little. Lines are joined as prose is."""
    return "\n".join(" ".join(topics[name][:8000].split()) for name in _CHAPTERS)


def cut_windows(tokens: list[int], size: int, count: int, first_token: list[int]) -> list[list[int]]:
    """As in llama.cpp, a tokenizer's BOS takes the place of each window's first token."""
    if len(tokens) < size * count:
        raise TailraceError(f"the text has {len(tokens)} tokens, too few for {count} windows of {size}")
    starts = range(0, size * count, size)
    return [first_token + tokens[start + len(first_token) : start + size] for start in starts]


def engine_perplexity(config: EngineConfig, windows: list[list[int]]) -> float:
    """As in llama.cpp, only the predictions made in a window's second half count."""
    scoring = Sampling(max_tokens=0, prompt_logprobs=0)
    results = Engine(config).generate([Request(prompt_token_ids=ids, sampling=scoring) for ids in windows])
    logprobs: list[float] = []
    for window, result in zip(windows, results, strict=True):
        if result.error:
            raise TailraceError(f"a request failed: {result.error.message}")
        assert result.prompt_logprobs
        scored = list(zip(window, result.prompt_logprobs, strict=True))[len(window) // 2 + 1 :]
        logprobs += [position[token].logprob for token, position in scored]
    return math.exp(-fmean(logprobs))


def gguf_perplexity(
    spec: TargetSpec, programs: Path | None, text: str, tokens: list[int], size: int, count: int
) -> float:
    """`llama-perplexity` takes text, so `llama-tokenize` must first show that it reads the same `tokens`."""

    def run(program: str, pattern: str, *options: str) -> str:
        command = [str(programs / program) if programs else program, "-m", spec.arguments[0], *options]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            raise TailraceError(f"cannot run {command[0]!r}: {error.strerror}; see --llama-cpp") from error
        if done.returncode or not (found := re.search(pattern, done.stdout + done.stderr, re.MULTILINE)):
            raise TailraceError(f"{program} gave no result:\n{for_terminal(done.stderr[-1000:])}")
        return found[1]

    with TemporaryDirectory() as folder:
        path = Path(folder, "text")
        path.write_text(text, encoding="utf-8")
        source = "-f", str(path), "--no-escape"
        theirs = run("llama-tokenize", r"^(\[[\d, ]+\])$", *source, "--ids", "--no-parse-special")
        if msgspec.json.decode(theirs)[: size * count] != tokens[: size * count]:
            raise TailraceError(f"{spec.arguments[0]} reads other tokens from the text than the model does")
        options = *source, "-c", str(size), "-b", str(size), "--chunks", str(count), *spec.arguments[1:]
        return float(run("llama-perplexity", r"Final estimate: PPL = ([\d.]+)", *options))


def benchmark(
    *,
    target: tuple[str, ...] = DEFAULT_TARGETS,
    text: Path | None = None,
    window: Positive = 512,
    windows: Positive = 8,
    llama_cpp: Path | None = None,
    output: Path | None = None,
    engine: EngineOptions = DEFAULT_ENGINE_OPTIONS,
) -> None:
    """Score the start of one text with each target.

    Parameters
    ----------
    target
        `[NAME=]engine [OPTIONS]` with engine options of its own, or `NAME=gguf FILE [OPTIONS]` for
        `llama-perplexity`. Repeatable.
    text
        A UTF-8 file. Unset is some chapters of Python's manual.
    window
        Tokens in a window. Its first half is context, and its second half is scored.
    llama_cpp
        The folder of `llama-perplexity` and `llama-tokenize`. Unset looks on PATH.
    output
        Where to write the results as JSON.
    """
    from transformers import AutoTokenizer

    specs = parse_targets(target, ("engine", "gguf"), "'engine [OPTIONS]' or 'NAME=gguf FILE'")
    configs = {spec.name: spec.engine_config(engine) for spec in specs if spec.kind == "engine"}
    if window < 3:
        raise TailraceError(f"--window must be at least 3, so that a token is scored, not {window}")
    try:
        words = text.read_text(encoding="utf-8") if text else python_manual()
    except (OSError, UnicodeError) as error:
        raise TailraceError(f"cannot read {text}: {error}") from error
    checkpoint = resolve(engine.model, engine.revision)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
    tokens = tokenizer(words, verbose=False).input_ids
    prompts = cut_windows(tokens, window, windows, tokenizer("").input_ids[:1])
    figures: dict[str, float] = {}
    report = {"model": checkpoint.name, "window": window, "windows": windows, "perplexity": figures}
    write_json(output, report)
    for spec in specs:
        if spec.kind == "engine":
            figures[spec.name] = engine_perplexity(configs[spec.name], prompts)
        else:
            figures[spec.name] = gguf_perplexity(spec, llama_cpp, words, tokens, window, windows)
        print(f"{spec.name}: {figures[spec.name]:.4f}", file=sys.stderr)
        write_json(output, report)
    scored = windows * (window - window // 2 - 1)
    print(f"{checkpoint.name}, {scored} tokens scored in {windows} windows of {window}\n")
    print("| Target | Perplexity | Against the first |\n| --- | --- | --- |")
    for name, value in figures.items():
        print(f"| {name} | {value:.4f} | {value / figures[specs[0].name] - 1:+.2%} |")


if __name__ == "__main__":
    run_command(benchmark)
