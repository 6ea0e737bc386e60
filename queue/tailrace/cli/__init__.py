"""The `tailrace` command: which subcommands exist, and how any of them fails."""

import errno
import os
import re
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError
from cyclopts.config import Env

from tailrace import __version__
from tailrace.redis_io.url import redact
from tailrace.safe_text import for_terminal
from tailrace.wire.errors import TailraceError

# A command is imported only when it is called, so that a producer needs none of the worker's packages.
_COMMANDS = {
    "run": ("tailrace_worker.cli.run:run", "Answer a prompt with a private Redis and a worker."),
    "worker": ("tailrace_worker.cli.worker:worker", "Serve a queue with a model."),
    "gateway": ("tailrace.cli.gateway:gateway", "Serve OpenAI's HTTP API from the queues."),
    "submit": ("tailrace.cli.requests:submit", "Add a request to a queue and print its id."),
    "result": ("tailrace.cli.requests:result", "Print a request's output as it is generated."),
    "cancel": ("tailrace.cli.requests:cancel", "End waiting or running requests."),
    "batch": ("tailrace.cli.batch:batch", "Run a file of requests, resumably."),
    "status": ("tailrace.cli.status:status", "Show a queue's backlog and workers."),
    "top": ("tailrace.cli.top:top", "Watch queues and their workers."),
    "call": ("tailrace.cli.call:call", "Run a method, such as stats or drain, on workers."),
    "weight": ("tailrace.cli.routing:weight", "Show or set tenants' weights in the fair share."),
    "alias": ("tailrace.cli.routing:alias", "Point a name at a queue; list, show and remove aliases."),
    "shards": ("tailrace.cli.routing:shards", "Spread a queue over shards, or name those it has."),
    "inspect": ("tailrace.cli.inspection:inspect", "Say where a request is."),
    "dead": ("tailrace.cli.inspection:dead", "List, show, retry and purge what could not be served."),
}
_USAGE_STATUS = 2


def build_app() -> App:
    app = App(
        name="tailrace",
        help="Language-model inference behind Redis streams.",
        version=__version__,
        config=Env("TAILRACE_", command=False),
    )
    for order, (name, (import_path, summary)) in enumerate(_COMMANDS.items()):
        app.command(import_path, name=name, help=summary, sort_key=order)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        try:
            build_app()(arguments, print_error=False, exit_on_error=False)
        finally:
            sys.stdout.flush()
    except CycloptsError as error:
        message = re.sub(r"[\w+]+://\S+[^\s\"'.]", lambda url: redact(url[0]), str(error))
        _exit_with(f"{message} See --help.", _USAGE_STATUS)
    except TailraceError as error:
        _exit_with(str(error))
    except ImportError as error:
        missing = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        if not isinstance(missing, ModuleNotFoundError) or (missing.name or "").startswith("tailrace"):
            raise
        extra = "gateway" if "gateway" in (sys.argv[1:] if arguments is None else arguments)[:1] else "worker"
        _exit_with(
            f"this command needs Tailrace's {extra} extra (no module '{missing.name}'): install Tailrace "
            f'again with [{extra}] added, as pip install ".[{extra}]" does in a clone'
        )
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        # Otherwise Python would report the error again when it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:
            sys.exit(128 + signal.SIGPIPE)
        _exit_with(f"cannot write {error.filename or 'the output'}: {error.strerror}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _exit_with(message: str, status: int = 1) -> None:
    print("tailrace:", for_terminal(" ".join(message.split())), file=sys.stderr)
    sys.exit(status)
