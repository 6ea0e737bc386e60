"""No caller can harm another: each option at its limit, and every pair, beside another tenant's stream.

The worker, the gateway and Redis are real. The model is small and random, with a large vocabulary.
"""

import contextlib
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tailrace import Client, RequestFailedError
from tests.support.bystander_core import BYSTANDER_TOKENS, REPORT_VARIABLE, BystanderCore
from tests.support.checkpoints import save_random_llama
from tests.support.gateway import COMPLETIONS, KEY_FLAGS, GatewayProcess, events
from tests.support.redis import RedisServer, wait_until
from tests.support.workers import WorkerProcess, descendants

MIB = 2**20
VOCABULARY, CONTEXT, MOST_LOGPROB_VALUES, MAX_TOKENS = 49_152, 32_768, 200_000, 3
MOST_PROCESS_BYTES, MOST_REDIS_BYTES = 250 * MIB, 24 * MIB

# Each of these options fans a request out into many sequences, and no two of them can be combined.
WIDTHS = {"n": {"n": 128}, "best_of": {"best_of": 128}, "beam_width": {"beam_width": 128}}
OPTIONS = {
    "logprobs": {"logprobs": 20},
    "prompt_logprobs": {"prompt_logprobs": 20, "prompt": [7] * 1000},
    "stop_token_ids": {"stop_token_ids": list(range(1000, 1256)), "min_tokens": MAX_TOKENS},
    "allowed_token_ids": {"allowed_token_ids": list(range(VOCABULARY))},
    "bad_words": {"bad_words": [f"{number:04}" * 7 for number in range(1024)]},
    "regex": {"structured_outputs": {"regex": "[a-z]{20000}"}},
    "stop": {"stop": [f"{number:02}" * 128 for number in range(32)]},
    "logit_bias": {"logit_bias": dict.fromkeys(range(VOCABULARY), 1.0)},
    "penalties": {"repetition_penalty": 1000, "frequency_penalty": 2, "presence_penalty": -2},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 64, "prompt": list(range(1000))},
    "filters": {"temperature": 1000, "top_k": VOCABULARY - 1, "top_p": 1e-30, "min_p": 1e-30},
}
NOT_WITH_BEAMS = "stop", "logit_bias", "penalties", "filters"


def combined(*names):
    return {field: value for name in names for field, value in (WIDTHS | OPTIONS)[name].items()}


def companions(width):
    return [name for name in OPTIONS if width != "beam_width" or name not in NOT_WITH_BEAMS]


# A request with all the options at once holds every pair of them.
CASES = {name: combined(name) for name in WIDTHS | OPTIONS}
CASES |= {f"{width} and all else": combined(width, *companions(width)) for width in WIDTHS}
CASES |= {f"beam_width and {name}": combined("beam_width", name) for name in companions("beam_width")}
CASES["beam_width and many endings"] = combined("beam_width", "stop_token_ids") | {
    "max_tokens": 2,
    "min_tokens": 1,
}
CASES["beam_width that never stops early"] = combined("beam_width") | {"early_stopping": "never"}
CASES["all but a width"] = combined(*OPTIONS)

PAST_A_LIMIT = {
    "n": {"n": 129},
    "beam_width": {"beam_width": 129},
    "logprobs": {"logprobs": 21},
    "logprob values": {"logprobs": 20, "n": 128, "max_tokens": 100},
    "max_tokens": {"max_tokens": CONTEXT},
    "stop": {"stop": ["x" * 257]},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 65},
    "stop_token_ids": {"stop_token_ids": list(range(257))},
    "bad_words": {"bad_words": ["x"] * 1025},
    "grammar": {"structured_outputs": {"regex": "a" * (256 * 1024 + 1)}},
    "prompt": {"prompt": "word " * 1_500_000},
    "no token left": {"allowed_token_ids": [67], "bad_words": ["a"], "prompt": "x" * 20_000},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("isolation")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
    model, missed = (
        str(save_random_llama(folder / "model", vocab_size=VOCABULARY, **sizes)),
        folder / "missed",
    )
    missed.touch()
    options = {"device": "cpu", "kv_cache_tokens": 2 * CONTEXT, "max_logprob_values": MOST_LOGPROB_VALUES}
    core = f"{BystanderCore.__module__}:{BystanderCore.__name__}"
    with (
        RedisServer() as redis,
        WorkerProcess(
            redis.url, model, core_factory=core, env={REPORT_VARIABLE: str(missed)}, **options
        ) as worker,
        GatewayProcess(redis.url, *KEY_FLAGS) as gateway,
        gateway.http("ada") as caller,
        gateway.http("bob") as other,
        Client(redis.url) as client,
    ):
        worker.wait_until_ready()
        wait_until(lambda: caller.get("/v1/models").json()["data"])
        pids = [worker.pid, *descendants(worker.pid), gateway.process.pid]
        yield SimpleNamespace(
            redis=redis, worker=worker, pids=pids, caller=caller, other=other, client=client, missed=missed
        )


def status_bytes(pid, name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def redis_bytes(site):
    memory = site.redis.call("INFO", "memory")
    return memory["used_memory"] - memory["mem_clients_normal"]  # Connections' buffers shrink by themselves.


@contextlib.contextmanager
def beside_a_stream(site, process_bytes=MOST_PROCESS_BYTES, stored_bytes=MOST_REDIS_BYTES):
    """The other tenant gets a token in every step, and no process grows past the bound, even for a moment."""
    body = {"model": "default", "prompt": "a", "max_tokens": BYSTANDER_TOKENS, "ignore_eos": True}
    body |= {"stream": True, "temperature": 0, "logit_bias": {67: 100}}
    with site.other.stream("POST", COMPLETIONS, json=body) as response:
        stream = (data for _, data in events(response))
        assert '"text"' in next(stream)
        for pid in site.pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # This resets the peak.
        before, stored, missed = (
            [status_bytes(pid, "VmRSS") for pid in site.pids],
            redis_bytes(site),
            site.missed.stat().st_size,
        )
        yield
        growth = [status_bytes(pid, "VmHWM") - size for pid, size in zip(site.pids, before, strict=True)]
        assert max(growth) < process_bytes
        # Redis 7.0 counts a connection's buffers up to a second late.
        wait_until(lambda: redis_bytes(site) - stored < stored_bytes, seconds=3)
        assert site.missed.stat().st_size == missed
        assert all('"text"' in data and '"error"' not in data for data in itertools.islice(stream, 2))


def call(site, **fields):
    body = {"model": "default", "prompt": "The fox", "max_tokens": MAX_TOKENS} | fields
    return site.caller.post(COMPLETIONS, json=body)


def as_request(fields, **more):
    sampling = {"max_tokens": MAX_TOKENS} | fields
    prompt = sampling.pop("prompt", "The fox")
    return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, "sampling": sampling, **more}


@pytest.mark.parametrize("name", CASES)
def test_options_at_their_limits(site, name):
    with beside_a_stream(site):
        result = site.client.generate(as_request(CASES[name]), timeout=300)
    assert all(output.token_ids for output in result.outputs)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("stream", [False, True])
def test_the_most_logprobs_through_the_gateway(site, stream):
    with beside_a_stream(site):
        tokens = MOST_LOGPROB_VALUES // (128 * 21)
        response = call(site, n=128, logprobs=20, max_tokens=tokens, ignore_eos=True, stream=stream)
    assert response.status_code == 200
    assert '"error"' not in response.text


def test_one_large_grammar_for_many_prompts(site):
    with beside_a_stream(site):
        response = call(site, prompt=[f"{number}" for number in range(16)], guided_regex="a{240000}")
    assert response.status_code == 200, response.text
    assert len(response.json()["choices"]) == 16


@pytest.mark.slow
def test_cumulative_output_with_logprobs(site):
    fields = {"max_tokens": 2000, "logprobs": 20, "ignore_eos": True}
    with beside_a_stream(site, stored_bytes=4 * MIB):
        result = site.client.generate(as_request(fields, output="cumulative"), timeout=300)
    assert len(result.outputs[0].logprobs) == 2000


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_before_the_costly_work(site, name):
    with (
        beside_a_stream(site, process_bytes=64 * MIB, stored_bytes=MIB),
        pytest.raises(RequestFailedError) as refusal,
    ):
        site.client.generate(as_request(PAST_A_LIMIT[name]), timeout=300)
    assert refusal.value.code in ("too_large", "invalid_request")
    assert not refusal.value.result.metrics.first_scheduled_ms
