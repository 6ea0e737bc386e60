"""Runs a benchmark's function as a command."""

import inspect
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import uvloop
from cyclopts import App, Parameter, validators

from tailrace import TailraceError

Positive = Annotated[int, Parameter(validator=validators.Number(gte=1))]


def run_command(function: Callable[..., Any]) -> None:
    """Any stop signal unwinds `function`, so that its child processes end. Expected errors print one line."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores SIGINT.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    app = App(default_command=function, default_parameter=Parameter(negative_iterable=()), version_flags=())
    command, arguments, _ = app.parse_args(print_error=True, exit_on_error=True)
    try:
        outcome = command(*arguments.args, **arguments.kwargs)
        if inspect.iscoroutine(outcome):
            uvloop.run(outcome)
    except TailraceError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
