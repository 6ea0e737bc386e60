"""T5 and BART behind real workers: after a SIGKILL, through the gateway, and in a batch."""

import json
import signal
from functools import partial

import pytest

from tailrace import AsyncClient, Request
from tailrace.cli import main
from tests.support.batch_files import read_output
from tests.support.engines import content
from tests.support.gateway import CHAT, COMPLETIONS, GatewayProcess, events
from tests.support.seq2seq import request_for, sources
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

PROMPT = "The quick brown fox jumps over the lazy dog."


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kind", ["bart", "flan"])
async def test_after_a_kill_another_worker_goes_on_with_the_same_bits(served, queue, redis_url, kind):
    rig, _ = served(kind)
    long = {"min_tokens": 80, "max_tokens": 90, "logprobs": 1}
    options = [{}, {"beam_width": 3, "repetition_penalty": 1.2}, {"temperature": 1.0, "seed": 5, "n": 2}]
    requests = [request_for(s, **long, **each) for s, each in zip(sources(70, 33, 9), options, strict=True)]
    names, model = ["default", "beams", "samples"], rig.checkpoint.folder
    with (
        StepGate() as gate,
        WorkerProcess(redis_url, model, lease_seconds=600, gate=gate) as killed,
        WorkerProcess(redis_url, model, name="survivor", max_step_tokens=32) as survivor,
    ):
        undisturbed = [rig.one(request) for request in requests]
        await killed.ready()
        await survivor.ready()
        survivor.send_signal(signal.SIGSTOP)
        async with AsyncClient(redis_url) as client:
            await client.submit_many(requests, ids=names)
            for name in names:
                await gate.allow_until(partial(queue.has_progress, name))
            await gate.allow(5)
            killed.kill()
            await queue.lapse_all()
            survivor.send_signal(signal.SIGCONT)
            results = [await client.result(name, timeout=120) for name in names]
        assert {line["request"] for line in survivor.logged("resuming")} == set(names)
    assert list(map(content, results)) == list(map(content, undisturbed))
    assert {(result.metrics.worker, result.metrics.attempts) for result in results} == {("survivor", 2)}


@pytest.mark.slow
def test_the_gateway_and_a_batch_give_the_models_own_summary(served, redis_url, tmp_path):
    rig, _ = served("bart")
    expected, chat = rig.one(Request(prompt=PROMPT)), {"messages": [{"role": "user", "content": PROMPT}]}
    assert len(expected.outputs[0].token_ids) > 16  # That is the default of completions for other models.
    with (
        WorkerProcess(redis_url, rig.checkpoint.folder) as worker,
        GatewayProcess(redis_url) as gateway,
        gateway.http(None) as http,
    ):
        worker.wait_until_ready()

        def post(path=COMPLETIONS, **body):
            return http.post(path, json={"model": "default"} | body)

        whole = post(prompt=PROMPT, logprobs=1).json()
        assert whole["choices"][0]["text"] == expected.text
        tokens = len(whole["choices"][0]["logprobs"]["tokens"])
        assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (
            expected.usage.prompt_tokens,
            tokens,
        )
        assert post(prompt=PROMPT, echo=True).json()["choices"][0]["text"] == PROMPT + expected.text
        assert post(CHAT, **chat).json()["choices"][0]["message"]["content"] == expected.text
        chunks = [
            json.loads(data) for _, data in events(post(prompt=PROMPT, stream=True)) if data != "[DONE]"
        ]
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected.text
        options = {"early_stopping": "never", "no_repeat_ngram_size": 1, "truncate_prompt_tokens": -1, "n": 2}
        direct = rig.one(request_for(PROMPT * 50, **options))
        choices = post(prompt=PROMPT * 50, **options).json()["choices"]
        assert [choice["text"] for choice in choices] == [output.text for output in direct.outputs]
        for body, named in (
            ({"prompt": PROMPT * 50}, "truncate"),
            ({"prompt": "a", "echo": True, "logprobs": 0}, "echo"),
        ):
            refusal = post(**body)
            assert refusal.status_code in (400, 413)
            assert named in refusal.json()["error"]["message"]

        rows = [
            {"prompt": PROMPT},
            {"url": COMPLETIONS, "body": {"prompt": PROMPT}},
            {"url": CHAT, "body": chat},
        ]
        lines = [json.dumps({"custom_id": str(number)} | row) for number, row in enumerate(rows)]
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        with pytest.raises(SystemExit, match="0"):
            main(
                ["batch", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl"), "--redis", redis_url]
            )

        (tmp_path / "in.csv").write_text(f"prompt\n{PROMPT * 50}\n")
        table = ["batch", str(tmp_path / "in.csv"), "-o", str(tmp_path / "long.jsonl"), "--redis", redis_url]
        cut = rig.one(request_for(PROMPT * 50, truncate_prompt_tokens=-1)).text
        for flags, status, text in ([], "1", "--truncate"), (["--retry-failed", "--truncate"], "0", cut):
            with pytest.raises(SystemExit, match=status):
                main(table + flags)
            [row] = read_output(tmp_path / "long.jsonl")
            assert json.dumps(text)[1:-1] in json.dumps(row)
    written = read_output(tmp_path / "out.jsonl")
    assert len(written) == len(rows)
    assert all(json.dumps(expected.text) in json.dumps(row) for row in written)
