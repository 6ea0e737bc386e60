"""Reads a `--target`, which has the form `[NAME=]KIND [ARGUMENTS]` in every benchmark that takes one."""

import re
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields, replace
from typing import Self

from cyclopts import App, CycloptsError, Parameter

from tailrace import TailraceError
from tailrace_engine import EngineConfig
from tailrace_worker.cli.worker import DEFAULT_ENGINE_OPTIONS, EngineOptions

OUR_KINDS = ("redis", "gateway", "engine")  # Their arguments are engine options, and they need no NAME.


@dataclass(frozen=True)
class TargetSpec:
    name: str
    kind: str
    arguments: list[str]

    @classmethod
    def parse(cls, text: str, kinds: Collection[str], usage: str) -> Self:
        """The kind `URL` in `kinds` stands for any HTTP address. `usage` goes into the error."""
        named = re.fullmatch(r"(?![^=]* --)([^=]+)=(.*)", text, re.DOTALL)  # An option's `=` ends no name.
        try:
            kind, *arguments = shlex.split(named[2] if named else text) or [""]
        except ValueError as error:
            raise TailraceError(f"--target {text!r}: {error}") from error
        is_known = "URL" in kinds if kind.startswith(("http://", "https://")) else kind in {*kinds} - {"URL"}
        lacks_arguments = kind in ("script", "gguf") and not arguments
        if not is_known or lacks_arguments or not (named or kind in OUR_KINDS):
            raise TailraceError(f"--target must be {usage}, not {text!r}")
        return cls(named[1] if named else " ".join([f"tailrace-{kind}", *arguments]), kind, arguments)

    def engine_config(self, base: EngineConfig) -> EngineConfig:
        """`base`, except for the options that the arguments give."""
        app = App(default_command=_engine, default_parameter=Parameter(negative_iterable=()))
        try:
            _, bound, _ = app.parse_args(self.arguments, print_error=False, exit_on_error=False)
        except CycloptsError as error:
            raise TailraceError(f"--target {self.name!r}: {error}") from error
        given = _engine(**bound.kwargs)
        flags = {word.partition("=")[0].replace("-", "_") for word in self.arguments}
        names = (field.name for field in fields(base) if flags & {f"__{field.name}", f"__no_{field.name}"})
        return replace(base, **{name: getattr(given, name) for name in names})


def parse_targets(texts: Iterable[str], kinds: Collection[str], usage: str) -> list[TargetSpec]:
    """For a benchmark that keeps its results by name, so that no two targets may share one."""
    specs = [TargetSpec.parse(text, kinds, usage) for text in texts]
    names = [spec.name for spec in specs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise TailraceError(f"two targets are named {repeated[0]!r}: give each a NAME= of its own")
    return specs


def _engine(*, engine: EngineOptions = DEFAULT_ENGINE_OPTIONS) -> EngineConfig:
    return engine
