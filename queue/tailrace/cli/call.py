"""`tailrace call`."""

import json as json_format
import runpy
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np

from tailrace.cli.options import DEFAULT_QUEUE_OPTIONS, QueueOptions, Switch
from tailrace.client.sync_client import Client
from tailrace.control.caller import AnyMethod, Reply
from tailrace.control.methods import DEFAULT_TIMEOUT_SECONDS
from tailrace.safe_text import excerpt, for_terminal
from tailrace.wire.codec import encode_json
from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.pickles import summary
from tailrace.wire.signing import key_source


def call(
    method: str,
    /,
    *arguments: str,
    worker: str | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    json: Switch = False,
    signing_key: str | None = None,
    signing_key_file: Path | None = None,
    options: QueueOptions = DEFAULT_QUEUE_OPTIONS,
) -> None:
    """Run a method on a queue's workers, and print each one's result or error.

    Parameters
    ----------
    method
        stats, pause, resume, drain, reset-prefix-cache, load-adapter, unload-adapter, list-adapters, profile,
        tokenize, detokenize or tokenizer-info. Or FILE.py:FUNCTION, with a signing key.
    arguments
        Each is NAME=VALUE. A value is JSON, or else text.
    worker
        The name of the one worker to call. The default is all.
    timeout
        The most seconds to wait. No worker starts the method after that.
    json
        Print one JSON object for each worker.
    signing_key
        The workers' signing key. Give it in the environment, since other users can read command lines.
    signing_key_file
        A file that holds it.
    """
    function: AnyMethod = _load_function(method) if ":" in method else method
    key = key_source(signing_key, signing_key_file) if callable(function) else None
    with Client(options.redis, queue=options.queue, namespace=options.namespace, signing_key=key) as client:
        replies = client.call(function, dict(map(_read_argument, arguments)), worker=worker, timeout=timeout)
    for reply in replies:
        text = _as_json(reply) if json else for_terminal(_as_text(reply, callable(function)))
        print(text.encode("ascii", "backslashreplace").decode())
    if failed := sum(reply.error is not None for reply in replies):
        raise TailraceError(f"the call failed on {failed} of {len(replies)} workers")


def _load_function(name: str) -> AnyMethod:
    """The file is run as a script, so that its functions are pickled by value and workers need no copy."""
    path, _, function_name = name.rpartition(":")
    try:
        function = runpy.run_path(path).get(function_name)
    except Exception as error:
        raise TailraceError(f"cannot load '{excerpt(path, 200)}': {summary(error)}") from None
    if not callable(function):
        raise TailraceError(f"'{excerpt(path, 200)}' has no function '{excerpt(function_name)}'")
    return cast(AnyMethod, function)


def _read_argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise TailraceError(f"an argument must be NAME=VALUE, not '{excerpt(text)}'")
    try:
        return name, msgspec.json.decode(value)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return name, value


def _as_json(reply: Reply) -> str:
    try:
        document = encode_json(reply)
    except RequestError:  # A function may return any object.
        document = encode_json(Reply(worker=reply.worker, result=ascii(reply.result)))
    return json_format.dumps(msgspec.json.decode(document))


def _as_text(reply: Reply, from_function: bool) -> str:
    name = excerpt(reply.worker, 200)
    if reply.error:
        return f"{name}: {reply.error.code}: {reply.error.message}"
    if from_function or not isinstance(reply.result, msgspec.Struct):
        return f"{name}: {reply.result!r}"
    fields = msgspec.structs.asdict(reply.result)
    return "\n".join([f"{name}:", *(f"  {field}:{_shown(value)}" for field, value in fields.items())])


def _shown(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f" {value.dtype} {list(value.shape)}; see --json"
    if isinstance(value, bytes):
        return f" {len(value)} bytes; see --json"
    if isinstance(value, list):
        return "".join(f"\n    {json_format.dumps(msgspec.to_builtins(item))}" for item in value)
    return f" {value}"
