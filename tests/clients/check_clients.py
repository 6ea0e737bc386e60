"""Other projects' clients, with their default settings. Only `scripts/check-clients` runs this file."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support.gateway import KEY_FLAGS, KEYS, GatewayProcess
from tests.support.redis import RedisServer
from tests.support.workers import WorkerProcess

MODEL, KEY = "HuggingFaceTB/SmolLM2-135M-Instruct", KEYS["ada"]
NOTHING_ELSE_IS_CALLED = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
}
LANGCHAIN = """
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel
from typing import Literal

class Capital(BaseModel):
    "Names the capital."
    city: Literal["Paris", "Rome"]

chat = ChatOpenAI(model=model, base_url=url, api_key=key, temperature=0, max_tokens=40)
whole = chat.invoke(question)
assert "Paris" in whole.content and whole.usage_metadata["output_tokens"], whole
assert "".join(chunk.content for chunk in chat.stream(question)) == whole.content
assert isinstance(chat.with_structured_output(Capital).invoke(question), Capital)
[call] = chat.bind_tools([Capital], tool_choice="Capital").invoke(question).tool_calls
Capital(**call["args"])
text = OpenAI(model=model, base_url=url, api_key=key, temperature=0, max_tokens=4)
assert "Paris" in text.invoke("The capital of France is")
"""
LITELLM = """
import litellm

litellm.telemetry = False
for provider in ("hosted_vllm", "openai"):
    call = dict(model=f"{provider}/{model}", api_base=url, api_key=key, temperature=0, max_tokens=12)
    messages = [{"role": "user", "content": question}]
    whole = litellm.completion(messages=messages, **call).choices[0].message.content
    chunks = litellm.completion(messages=messages, stream=True, **call)
    assert "Paris" in whole == "".join(chunk.choices[0].delta.content or "" for chunk in chunks), whole
assert "Paris" in litellm.text_completion(prompt="The capital of France is", **call).choices[0].text
"""


@pytest.fixture(scope="module")
def gateway():
    with (
        RedisServer() as redis,
        WorkerProcess(redis.url, MODEL, device="cpu", kv_cache_tokens=8192) as worker,
        GatewayProcess(redis.url, *KEY_FLAGS) as gateway,
    ):
        worker.wait_until_ready()
        yield gateway
        assert not gateway.logged("refused")
        assert {line["status"] for line in gateway.logged("call")} <= {200}


@pytest.fixture
def run(tmp_path):
    def run(program, *arguments):
        env = {name: os.environ[name] for name in ("HOME", "PATH", "HF_HOME") if name in os.environ}
        env |= NOTHING_ELSE_IS_CALLED | {"OPENAI_API_KEY": KEY, "HF_DATASETS_CACHE": str(tmp_path)}
        command = [Path(os.environ["CLIENTS_ENVIRONMENT"], "bin", program), *arguments]
        subprocess.run(command, env=env, cwd=tmp_path, check=True)

    return run


@pytest.mark.parametrize("program", [LANGCHAIN, LITELLM], ids=["langchain", "litellm"])
def test_a_library(gateway, run, program):
    given = MODEL, f"{gateway.url}/v1", KEY, "What is the capital of France?"
    run("python", "-c", f"model, url, key, question = {given!r}\n{program}")


def test_lm_eval_with_its_remote_tokenizer(gateway, run, tmp_path):
    cities = ["Paris", "Rome", "Berlin"]
    rows = [
        {"text": f"The capital of {country} is", "cities": cities, "label": label, "city": cities[label]}
        for label, country in enumerate(["France", "Italy"])
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    common |= {"test_split": "test", "doc_to_text": "text"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "cities", "doc_to_target": "label"},
        "write": {"doc_to_target": "city", "generation_kwargs": {"until": [".", ","], "max_gen_toks": 4}},
    }
    (folder := tmp_path / "tasks").mkdir()
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    settings = f"model={MODEL},base_url={gateway.url}/v1/completions,auth_token={KEY}"
    options = "--tasks=choose,write", "--include_path=tasks", "--output_path=out", "--log_samples"
    run("lm_eval", "--model=local-completions", f"--model_args={settings}", *options)

    (results,) = tmp_path.glob("out/*/results_*.json")
    assert json.loads(results.read_text())["results"]["choose"]["acc,none"] == 1
    (samples,) = tmp_path.glob("out/*/samples_write_*.jsonl")
    assert "Paris" in json.loads(samples.read_text().splitlines()[0])["filtered_resps"][0]
    with gateway.http() as http:
        assert 'route="/tokenize",status="200"' in http.get("/metrics").text


def test_guidellm(gateway, run, tmp_path):
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path / "tokenizer")
    assert gateway.url
    earlier = len(gateway.logged("call"))
    run(
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target={gateway.url},api_key={KEY}",
        "--tokenizer=kind=huggingface_auto,model=tokenizer",
        "--profile=kind=synchronous",
        "--constraint=kind=max_requests,count=3",
        "--data=kind=synthetic_text,prompt_tokens=16,output_tokens=4",
        "--output=kind=json,path=report.json",
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert [line["status"] for line in gateway.logged("call")[earlier:]] == [200] * 3
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [4, 4, 4]


def test_the_description_is_valid_openapi(gateway, run, tmp_path):
    with gateway.http() as http:
        (tmp_path / "openapi.json").write_bytes(http.get("/openapi.json").content)
    run("openapi-spec-validator", "openapi.json")
