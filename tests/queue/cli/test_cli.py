import io
import json
import os
import signal
import subprocess
import sys

import pytest

from tailrace import Output, Request, Result, Sampling
from tailrace.cli import main
from tailrace.redis_io.keys import QueueKeys
from tailrace.wire.messages import Failure
from tailrace.wire.requests import decode_request
from tests.support.scripted_output import KEYS, entries_of, text_of, write


@pytest.fixture
def tailrace(redis_url, monkeypatch, capsys, patient_last_look):
    monkeypatch.setenv("TAILRACE_REDIS", redis_url)

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = 0
        try:
            main(arguments)
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return call


async def only_entry(redis, keys=KEYS):
    ((_, fields),) = await redis.xrange(keys.requests)
    return fields


async def test_submit_takes_options_from_flags_and_the_environment(tailrace, redis_client, monkeypatch):
    monkeypatch.setenv("TAILRACE_QUEUE", "chat")
    monkeypatch.setenv("TAILRACE_MAX_TOKENS", "7")
    monkeypatch.setenv("TAILRACE_SEED", "1")
    # Kubernetes sets this for a service called tailrace-redis.
    monkeypatch.setenv("TAILRACE_REDIS_PORT", "tcp://127.0.0.1:1")
    status, out, _ = tailrace("submit", "Hi", "--system", "Be brief", "--seed", "2", "--priority", "-1")
    fields = await only_entry(redis_client, QueueKeys(queue="chat"))
    assert (status, out, fields[b"priority"]) == (0, fields[b"id"].decode() + "\n", b"-1")
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    assert decode_request(fields, {}) == Request(messages=messages, sampling=Sampling(max_tokens=7, seed=2))


async def test_submit_can_ask_for_a_long_prompt_to_be_cut(tailrace, redis_client):
    assert tailrace("submit", "Hi", "--truncate")[0] == 0
    assert decode_request(await only_entry(redis_client), {}).sampling == Sampling(truncate_prompt_tokens=-1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("arguments", "text"), [(["--raw", "-"], "é\r\nb"), (["--body", "-"], '{"prompt": "é\\nb"}\r\n')]
)
async def test_submit_reads_standard_input_however_it_was_saved(
    tailrace, redis_client, encoding, arguments, text
):
    assert tailrace("submit", *arguments, stdin=text.encode(encoding))[0] == 0
    assert decode_request(await only_entry(redis_client), {}) == Request(prompt="é\nb")


async def test_model_text_cannot_drive_the_terminal(tailrace, redis_client):
    text = "a\x1b[2J\r\x9b\tb"
    await write(
        redis_client, "r", Result(outputs=[Output(text=text), Output(index=1, text="\x07")], finished=True)
    )
    expected = "a\\x1b[2J\\r\\x9b\tb\n--- output 1 ---\n\\x07\n"
    assert tailrace("result", "r") == tailrace("submit", "Hi", "--id", "r", "--wait") == (0, expected, "")
    out = tailrace("result", "r", "--json")[1]
    assert out.strip().isprintable()
    assert json.loads(out)["outputs"][0]["text"] == text


async def test_a_failed_request_prints_its_output_and_then_its_error(tailrace, redis_client):
    await write(
        redis_client, "r", entries_of([1, 2], 1)[0], Result(finished=True, error=Failure("failed", "a\nb"))
    )
    assert tailrace("result", "r") == (1, text_of([1]) + "\n", "tailrace: failed: a b\n")
    status, out, _ = tailrace("result", "r", "--json")
    assert (status, json.loads(out)["error"]["code"]) == (1, "failed")


def test_status(tailrace):
    tailrace("submit", "Hi")
    assert tailrace("status")[1] == "queue default: 1 waiting, 0 running, 0 dead\nno live worker\n"
    assert json.loads(tailrace("status", "--json")[1])["waiting"] == 1


async def test_cancel(tailrace, redis_client):
    assert tailrace("cancel", "a", "b") == (0, "", "")
    assert await redis_client.exists(KEYS.cancel("a"), KEYS.cancel("b")) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["status", "--redis", "http://:hunter2@host"], "must start with redis://"),
        (["status", "--reids=redis://:hunter2@host"], "--reids"),
        (["status", "redis://:hunter2@host"], "redis://***@host"),
        (["status", "--queue", "a{b"], "queue name"),
        (["result", "\x1b[2J"], "the id"),
        (["result", "r", "--timeout", "nan"], "--timeout"),
        (["submit", "--wiat"], "--wiat"),
        (["submit"], "give a prompt"),
        (["submit", "\udcff"], "not UTF-8"),
        (["submit", "--body", '{"promt": 1}'], "unknown field `promt`"),
        (["submit", "Hi", "--wait", "--timeout", "0"], "no live worker"),
    ],
)
def test_a_mistake_is_one_printable_line_with_no_password(tailrace, arguments, cause):
    status, out, err = tailrace(*arguments)
    assert status
    assert not out
    assert cause in err
    assert err.removesuffix("\n").isprintable()
    assert "hunter2" not in err


def test_a_full_disk_is_one_line(tailrace, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        status, _, err = tailrace("status")
    assert (status, err) == (1, "tailrace: cannot write the output: No space left on device\n")


def test_without_the_worker_extra_help_works_and_worker_says_what_to_install():
    program = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "tokenizers", "uvloop", "huggingface_hub"]))
from tailrace.cli import main
try:
    main(["--help"])
except SystemExit:
    main(["worker", "--model", "any"])
"""
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Serve a queue" in child.stdout
    assert (child.returncode, child.stderr.count("\n")) == (1, 1)
    assert 'pip install ".[worker]"' in child.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGPIPE])
async def test_ctrl_c_and_a_closed_pipe_are_quiet(redis_url, redis_client, ending):
    first, last = entries_of([1, 2], 1)
    await write(redis_client, "r", first)
    command = [sys.executable, "-m", "tailrace", "result", "r", "--redis", redis_url]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A suite that runs in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        assert os.read(child.stdout.fileno(), 99) == text_of([1]).encode()
        if ending == signal.SIGINT:
            child.send_signal(ending)
        else:
            child.stdout.close()
            await write(redis_client, "r", last)
        assert (child.stderr.read(), child.wait()) == (b"", 128 + ending)
