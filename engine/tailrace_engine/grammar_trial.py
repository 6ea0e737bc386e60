"""Compiles a grammar in a process of its own, before the core risks it.

llguidance recurses over a grammar's rules, so a long chain of them overflows the stack and kills the process,
and a thread that compiles for minutes cannot be stopped. This file is also the program that is run.
"""

import json
import re
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

CPU_SECONDS = 10
_MEMORY_BYTES = 2 << 30
_COPIES = 7
_STACK_BYTES = 2 << 20  # less than the core's threads have, so what passes here fits there


def load_tokenizer(file: str, vocabulary_size: int, eos_token_ids: frozenset[int]) -> LLTokenizer:
    """Some tokenizers add tokens that their model lacks, and llguidance would refuse those."""
    parts = msgspec.json.decode(Path(file).read_bytes(), type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(parts.get("added_tokens", b"[]"))
    known = {"added_tokens": [token for token in added if token["id"] < vocabulary_size]}
    return LLTokenizer(msgspec.json.encode(parts | known).decode(), vocabulary_size, sorted(eos_token_ids))


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def to_llguidance(text: str, is_source: bool) -> str:
    """A source is in Lark or GBNF syntax. Anything else is in Lark's already."""
    lark = grammar_from("grammar", text) if is_source else text
    return f'{lark}\n%llguidance {{"no_forcing": true}}'  # The last setting wins.


def explain(error: str, grammar: str) -> str:
    """llguidance quotes the lines around a fault. This names the rule that has it in their place."""
    located = re.match(r"at (\d+)\(\d+\): (.*?)(\n +\d+ \| |\Z)", error, re.DOTALL)
    if located is None:
        return error
    line = "".join(grammar.split("\n")[int(located[1]) - 1 :][:1])
    rule = re.match(r"([\w-]+) *:", line)
    return f"line {located[1]}{f', in {rule[1]}' if rule else ''}: {located[2]}"


def try_grammar(
    text: str, is_source: bool, file: str, vocabulary_size: int, eos_token_ids: frozenset[int]
) -> tuple[str, int]:
    """The grammar in llguidance's form, and the bytes that a copy of its matcher takes."""
    job = json.dumps([CPU_SECONDS, text, is_source, file, vocabulary_size, sorted(eos_token_ids)])
    # In its own session, a Ctrl-C that drains the worker does not reach it.
    trial = subprocess.run(
        [sys.executable, "-P", __file__], input=job.encode(), capture_output=True, start_new_session=True
    )
    if trial.returncode < 0:
        raise ValueError(
            f"it is too complex: it nests too deeply, or compiling it takes over {CPU_SECONDS} seconds or "
            f"{_MEMORY_BYTES >> 30} GiB"
        )
    if trial.returncode:
        raise ValueError(trial.stderr.decode(errors="replace"))
    grammar, size = json.loads(trial.stdout)
    return grammar, size


def _measure(text: str, is_source: bool, tokenizer: LLTokenizer) -> str:
    before = psutil.Process().memory_info().rss
    grammar = to_llguidance(text, is_source)
    matcher = compile_grammar(tokenizer, grammar)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(explain(matcher.get_error(), grammar))
    # The first copies fill what compiling has freed, so only the mean of several tells their size.
    copies = [matcher, *(matcher.deep_copy() for _ in range(_COPIES))]
    return json.dumps([grammar, (psutil.Process().memory_info().rss - before) // len(copies)])


def _main() -> None:
    seconds, text, is_source, file, vocabulary_size, eos_token_ids = json.load(sys.stdin.buffer)
    for kind, limit in (
        (resource.RLIMIT_CPU, seconds),
        (resource.RLIMIT_DATA, _MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        _, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
    threading.stack_size(_STACK_BYTES)
    tokenizer = load_tokenizer(file, vocabulary_size, frozenset(eos_token_ids))
    future = ThreadPoolExecutor(1).submit(_measure, text, is_source, tokenizer)
    if (error := future.exception()) is not None:
        sys.exit(str(error) or type(error).__name__)
    sys.stdout.buffer.write(future.result().encode())


if __name__ == "__main__":
    _main()
