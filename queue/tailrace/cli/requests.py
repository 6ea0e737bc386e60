"""`tailrace submit`, `result` and `cancel`."""

import math
import sys
from typing import Annotated

from tailrace.cli.options import DEFAULT_QUEUE_OPTIONS, QueueOptions, Switch
from tailrace.cli.terminal import DEFAULT_PROMPT_OPTIONS, TEXT_OR_DASH, Echo, PromptOptions, write, write_json
from tailrace.client.read import NO_WORKER
from tailrace.client.sync_client import Client
from tailrace.wire.errors import TailraceError, WaitTimeoutError
from tailrace.wire.results import Merger, encode_result

TextOrDash = Annotated[str | None, TEXT_OR_DASH]


def submit(
    prompt: TextOrDash = None,
    *,
    prompt_options: PromptOptions = DEFAULT_PROMPT_OPTIONS,
    body: TextOrDash = None,
    id: str | None = None,
    priority: int | None = None,
    deadline: int | None = None,
    result_ttl: int | None = None,
    tenant: str | None = None,
    affinity: str | None = None,
    wait: Switch = False,
    json: Switch = False,
    timeout: float | None = None,
    options: QueueOptions = DEFAULT_QUEUE_OPTIONS,
) -> None:
    """Add a request to a queue and print its id.

    Parameters
    ----------
    prompt
        The user's chat message, or - to read it from standard input.
    body
        A whole request as JSON in place of a prompt, or - to read it from standard input.
    id
        The request's id. The default is a random one.
    priority
        Lower runs first.
    deadline
        When to give the request up, in Unix milliseconds.
    result_ttl
        Seconds to keep the result.
    tenant
        Whose share of the fleet it uses.
    affinity
        Requests with the same value prefer the same worker. Unset comes from the prompt; empty is none.
    wait
        Print the output as it is generated, in place of the id.
    json
        With --wait, print the whole result as JSON.
    timeout
        With --wait, the most seconds to wait for the next output.
    """
    request = prompt_options.request(prompt, body)
    _check_timeout(timeout)
    with _client(options) as client:
        id = client.submit(
            request,
            id=id,
            priority=priority,
            deadline=deadline,
            result_ttl=result_ttl,
            tenant=tenant,
            affinity=affinity,
        )
        if wait:
            _print_output(client, id, json, timeout)
        else:
            print(id)


def result(
    id: str,
    *,
    json: Switch = False,
    timeout: float | None = None,
    options: QueueOptions = DEFAULT_QUEUE_OPTIONS,
) -> None:
    """Print a request's output as it is generated.

    Parameters
    ----------
    id
        The request's id.
    json
        Print the whole result as JSON when it has ended.
    timeout
        The most seconds to wait for the next output.
    """
    _check_timeout(timeout)
    with _client(options) as client:
        _print_output(client, id, json, timeout)


def cancel(id: str, /, *more_ids: str, options: QueueOptions = DEFAULT_QUEUE_OPTIONS) -> None:
    """End waiting or running requests.

    Parameters
    ----------
    id
        The request's id.
    more_ids
        The ids of further requests.
    """
    with _client(options) as client:
        for request_id in (id, *more_ids):
            client.cancel(request_id)


def _client(options: QueueOptions) -> Client:
    return Client(options.redis, queue=options.queue, namespace=options.namespace)


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None and not 0 <= timeout < math.inf:
        raise TailraceError(f"--timeout must be a number of seconds from 0 up, not {timeout}")


def _print_output(client: Client, request_id: str, as_json: bool, timeout: float | None) -> None:
    if timeout is None and _lacks_worker(client, request_id):
        print(f"tailrace: waiting for request {request_id}; the queue has no live worker", file=sys.stderr)
    stream = client.follow(request_id, timeout=timeout)
    merger = Merger()
    with Echo() as terminal:
        for delta in stream:
            merger.add(delta)
            if not as_json:
                terminal.add(delta)
            if delta.finished:
                break
    whole = merger.snapshot()
    if as_json:
        write_json(bytes(encode_result(whole, as_json=True)[b"json"]))
    else:
        write("".join(f"--- output {one.index} ---\n{one.text}\n" for one in whole.outputs if one.index))
    next(stream, None)  # This raises if the request failed.


def _lacks_worker(client: Client, request_id: str) -> bool:
    try:
        next(client.follow(request_id, timeout=0), None)
    except WaitTimeoutError as error:
        return NO_WORKER in str(error)
    return False
