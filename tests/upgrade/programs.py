"""Programs that run under either release. `Release.run` calls a function here in a process of its own.

`python -m tests.upgrade.programs worker ...` is `tailrace worker` with a core that can stall.
"""

import dataclasses
import inspect
import pickle
import sys
from functools import partial
from importlib import import_module

import msgspec
import numpy as np

import tailrace
from tailrace import Client, Request, Sampling, WireLimits
from tailrace.cli import build_app, main
from tests.support.stalling_core import STALLING_CORE

SECONDS = 240
SIGNING_KEY = "a key for the upgrade's tests"


def package_folders():
    names = "tailrace", "tailrace_engine", "tailrace_kernels", "tailrace_worker"
    return [import_module(name).__path__[0] for name in names]


def submit(url, queue, requests, **options):
    """`requests` is a dict by id. Any large tensor goes into a blob."""
    limits = WireLimits(max_entry_bytes=2**17)
    with Client(url, queue=queue, signing_key=SIGNING_KEY, limits=limits) as client:
        client.submit_many(map(_with_processors, requests.values()), ids=list(requests), **options)


def results(url, queue, ids):
    with Client(url, queue=queue) as client:
        return {id: _plain(client.result(id, timeout=SECONDS)) for id in ids}


def read_tokens(url, queue, id, count=None, position=None):
    """Reads a stream until it has `count` tokens, or to its end. Returns them, and the stream's position."""
    with Client(url, queue=queue) as client:
        stream, token_ids = client.follow(id, position=position, timeout=SECONDS), []
        for delta in stream:
            token_ids += [token_id for output in delta.outputs for token_id in output.token_ids]
            if count and len(token_ids) >= count:
                break
        return token_ids, stream.position


def call(url, queue, *calls):
    """Each of `calls` is a method and its arguments, and gives a list of the workers' results."""
    with Client(url, queue=queue, signing_key=SIGNING_KEY) as client:
        replies = [client.call(method, arguments, timeout=60) for method, arguments in calls]
    assert all(reply.error is None for group in replies for reply in group), replies
    return [[_plain(reply.result) for reply in group] for group in replies]


def interface():
    """Each public name, field, parameter and option, with its default if it has one."""
    from tailrace.wire import codec
    from tailrace_engine import Engine, EngineConfig

    found = {}
    public = {name: getattr(tailrace, name) for name in tailrace.__all__}
    public |= {kind.__name__: kind for kind in (codec.Encoder, codec.Decoder, Engine, EngineConfig)}
    for name, kind in public.items():
        found |= _members(name, kind) if inspect.isclass(kind) else {name: None}
    return found | _options("tailrace", build_app())


def _members(name, kind):
    found = {name: None} | {
        f"{name} is a {base.__name__}": None for base in kind.__mro__ if issubclass(base, Exception)
    }
    if issubclass(kind, msgspec.Struct):
        found |= {f"{name}.{field.name}": repr(field.default) for field in msgspec.structs.fields(kind)}
    elif dataclasses.is_dataclass(kind):
        found |= {f"{name}.{field.name}": _default(field.default) for field in dataclasses.fields(kind)}
    for member, value in inspect.getmembers(kind):
        if member.startswith("_") and (
            member != "__init__" or name.endswith("Stream")
        ):  # A client makes those.
            continue
        found.setdefault(f"{name}.{member}", None)
        if inspect.isfunction(value) and not dataclasses.is_dataclass(kind):
            for place, parameter in enumerate(inspect.signature(value).parameters.values()):
                where = f"{place}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
                found[f"{name}.{member}({where}{parameter.name})"] = _default(parameter.default)
    return found


def _options(command, app):
    """A variable is `TAILRACE_` and its option's name, so the options stand for those too."""
    found = {command: None}
    if app.default_command:
        for option in app.assemble_argument_collection():
            for name in option.names if option.show and option.name.startswith("-") else ():
                found[f"{command} {name}"] = _default(option.field_info.default)
                found |= {f"{command} {name}={choice}": None for choice in option.get_choices() or ()}
    for name in app:
        if not name.startswith("-"):
            found |= _options(f"{command} {name}", app[name])
    return found


def _default(value):
    return repr(value) if isinstance(value, int | float | str | tuple | None) else "other"


def _plain(value):
    return msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=np.ndarray.tolist)


def _with_processors(request):
    """A request with a `script` makes the model write those tokens, through a pickled function."""
    if not (script := request.get("script")):
        return request

    def follow_script(output_token_ids, logits):
        logits[script[len(output_token_ids)]] += 1000
        return logits

    sampling = Sampling(temperature=0, max_tokens=len(script), logits_processors=[follow_script])
    return Request(**{name: value for name, value in request.items() if name != "script"}, sampling=sampling)


if __name__ == "__main__":
    if sys.argv[1] == "worker":
        from tailrace_worker import startup

        startup.serve = partial(startup.serve, core_factory=STALLING_CORE)
        main()
    else:
        arguments, options = pickle.load(sys.stdin.buffer)
        pickle.dump(globals()[sys.argv[1]](*arguments, **options), sys.stdout.buffer)
