"""Compiles each new grammar in a child process with limits, before the core compiles it itself.

llguidance recurses over a grammar's rules, so a long chain of them overflows the stack and kills the process,
and a thread that compiles for minutes cannot be stopped. Its own limits miss some short grammars, such as a
large `multipleOf`, so every grammar is checked. This file is also the sandbox's program, a fork server: it
loads the tokenizer once and forks for each grammar, so that an ordinary one costs milliseconds.
"""

import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

CPU_SECONDS = 10
_MEMORY_BYTES = 2 << 30
_COPIES = 7
_STACK_BYTES = 2 << 20  # The core's threads have more, so a grammar that passes here fits there.


class TooComplexError(ValueError):
    """Compiling a grammar ran out of time, memory or stack."""


def load_tokenizer(file: str, vocabulary_size: int, eos_token_ids: frozenset[int]) -> LLTokenizer:
    """Some tokenizers add tokens that their model lacks, and llguidance would refuse those."""
    parts = msgspec.json.decode(Path(file).read_bytes(), type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(parts.get("added_tokens", b"[]"))
    known: dict[str, object] = {"added_tokens": [token for token in added if token["id"] < vocabulary_size]}
    decoder = msgspec.json.decode(parts.get("decoder", b"null"))
    if decoder and decoder["type"] == "Metaspace":  # llguidance knows this decoder only in Llama's form.
        space = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        known["decoder"] = {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}]}
    return LLTokenizer(msgspec.json.encode(parts | known).decode(), vocabulary_size, sorted(eos_token_ids))


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def to_llguidance(text: str, is_source: bool) -> str:
    """Convert a caller's Lark or GBNF source, and turn forcing off, as `grammar_matcher` explains."""
    lark = grammar_from("grammar", text) if is_source else text
    return f'{lark}\n%llguidance {{"no_forcing": true}}'  # The last setting wins.


def explain(error: str, grammar: str) -> str:
    """Replace the lines that llguidance quotes around an error with the name of the faulty rule."""
    located = re.match(r"at (\d+)\(\d+\): (.*?)(\n +\d+ \| |\Z)", error, re.DOTALL)
    if located is None:
        return error
    line = "".join(grammar.split("\n")[int(located[1]) - 1 :][:1])
    rule = re.match(r"([\w-]+) *:", line)
    return f"line {located[1]}{f', in {rule[1]}' if rule else ''}: {located[2]}"


class Sandbox:
    """Checks grammars for one tokenizer, from any number of threads. Its process ends when it is dropped."""

    def __init__(self, file: str, vocabulary_size: int, eos_token_ids: frozenset[int]) -> None:
        self._arguments = json.dumps([file, vocabulary_size, sorted(eos_token_ids)])
        self._lock = threading.Lock()
        self._start()

    def check(self, text: str, is_source: bool, seconds: float | None = None) -> tuple[str, int]:
        """The grammar in llguidance's form, and the bytes that a copy of its matcher takes."""
        seconds = seconds or CPU_SECONDS
        answer = b""
        with self._fork() as child, child.makefile("rb") as reader, suppress(ConnectionError):
            child.sendall(json.dumps([seconds, text, is_source]).encode() + b"\n")
            answer = reader.readline()
        if not answer.endswith(b"\n"):
            raise TooComplexError(
                f"it is too complex: it nests too deeply, or compiling it takes over {seconds} seconds or "
                f"{_MEMORY_BYTES >> 30} GiB"
            )
        error, grammar, size = json.loads(answer)
        if error:
            raise ValueError(error)
        return grammar, size

    def _fork(self) -> socket.socket:
        """A connection to a newly forked child. If the fork server has died, it is restarted."""
        with self._lock:
            for _ in range(2):
                ours, theirs = socket.socketpair()
                with suppress(ConnectionError):
                    with theirs:
                        socket.send_fds(self._control, [b"."], [theirs.fileno()])
                    if ours.recv(1):
                        return ours
                ours.close()
                self._stop()
                self._start()
        raise ChildProcessError("the process that checks grammars does not start")

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", __file__, self._arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false"},  # Threads do not survive a fork.
                start_new_session=True,  # A Ctrl-C that drains the worker must not reach it.
            )
        self._stop = weakref.finalize(self, _end, process, self._control)


def _end(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


def _private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _measure(text: str, is_source: bool, tokenizer: LLTokenizer) -> tuple[str, int]:
    before = _private_bytes()
    grammar = to_llguidance(text, is_source)
    matcher = compile_grammar(tokenizer, grammar)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(explain(matcher.get_error(), grammar))
    # The first copies fill what compiling has freed, so only the mean of several tells their size.
    copies = [matcher, *(matcher.deep_copy() for _ in range(_COPIES))]
    return grammar, max(0, _private_bytes() - before) // len(copies)


def _serve_one(connection: socket.socket, tokenizer: LLTokenizer) -> None:
    connection.sendall(b".")
    seconds, text, is_source = json.loads(connection.makefile("rb").readline())
    for kind, limit in (resource.RLIMIT_DATA, _MEMORY_BYTES), (resource.RLIMIT_CORE, 0):
        _, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
    signal.setitimer(signal.ITIMER_PROF, seconds)  # This counts CPU time, and its signal ends the process.
    threading.stack_size(_STACK_BYTES)
    future = ThreadPoolExecutor(1).submit(_measure, text, is_source, tokenizer)
    error = future.exception()
    answer = [None, *future.result()] if error is None else [str(error) or type(error).__name__, "", 0]
    connection.sendall(json.dumps(answer).encode() + b"\n")


def _main() -> None:
    """Fork for each connection that arrives on standard input, until the core closes that."""
    file, vocabulary_size, eos_token_ids = json.loads(sys.argv[1])
    tokenizer = load_tokenizer(file, vocabulary_size, frozenset(eos_token_ids))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the children.
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _serve_one(connection, tokenizer)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    _main()
