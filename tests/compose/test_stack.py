"""compose.yaml under Docker or Podman, with real weights. The tests share one stack."""

import stat

import httpx2
import openai
import pytest
import redis

from tailrace import Client, Request, Sampling
from tests.compose.stack import poll
from tests.support.batch_api import jsonl, rows_of, start_batch, wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CHAT = {"model": "default", "messages": QUESTION, "max_tokens": 12, "temperature": 0}


def test_the_first_start_is_healthy_and_admits_only_holders_of_its_private_secrets(stack):
    assert stat.S_IMODE((stack.folder / ".env").stat().st_mode) == 0o600
    for service in ("redis", "worker", "gateway"):
        for container in poll(lambda service=service: stack.containers(service)):
            assert stack.inspect(container)["State"]["Health"]["Status"] == "healthy"
            command_lines = stack.engine("exec", container, "sh", "-c", "cat /proc/[0-9]*/cmdline || true")
            assert ("redis-server" if service == "redis" else service) in command_lines
            seen = command_lines + stack.compose("logs", service)
            assert not any(secret in seen for secret in stack.secrets().values())
    with stack.client() as client:
        assert "Paris" in client.chat.completions.create(**CHAT).choices[0].message.content
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
    stranger = redis.Redis("127.0.0.1", stack.ports["REDIS_PORT"], protocol=2, retry=None)
    with stranger, pytest.raises(redis.AuthenticationError):
        stranger.ping()
    assert "SmolLM2" in stack.compose("exec", "-T", "gateway", "tailrace", "status", "--json")


def test_a_killed_container_changes_no_byte(stack, workers, checked_load):
    with checked_load() as load:
        id, victim = load.wait_for_stream(workers)
        stack.engine("kill", victim)
        assert load.wait_for_answer(id) in workers - {victim}


def test_a_worker_that_is_cut_off_changes_no_byte_and_serves_again(stack, workers, checked_load):
    with checked_load() as load:
        id, victim = load.wait_for_stream(workers)
        started = stack.inspect(victim)["State"]["StartedAt"]
        stack.engine("network", "disconnect", stack.network, victim)
        try:
            assert load.wait_for_answer(id) in workers - {victim}
        finally:
            stack.engine("network", "connect", "--alias=workers", stack.network, victim)
        load.wait_for_stream({victim})
    assert stack.inspect(victim)["State"]["StartedAt"] == started


@pytest.mark.parametrize("stop", ["stop", "kill"])
def test_a_restart_of_redis_changes_no_byte(stack, workers, checked_load, stop):
    [server] = stack.containers("redis")
    with checked_load() as load:
        id, _ = load.wait_for_stream(workers)
        stack.engine(stop, server)
        assert id not in [answer.id for answer in load.answers]
        stack.engine("start", server)
        assert load.wait_for_answer(id) in workers
        for worker in workers:
            load.wait_for_stream({worker})


def test_scaling_changes_no_byte_and_prometheus_follows_it(stack, workers, checked_load):
    def scraped_workers():
        url = f"http://127.0.0.1:{stack.ports['PROMETHEUS_PORT']}/api/v1/query"
        query = {"query": "tailrace_worker_info and on (instance) up == 1"}
        series = httpx2.get(url, params=query, trust_env=False, timeout=60).json()["data"]["result"]
        return {one["metric"]["worker"].partition("-")[0] for one in series}

    stack.compose("up", "--wait", "--no-build", "prometheus")
    poll(lambda: scraped_workers() == workers)
    with checked_load() as load:
        for worker in workers:
            load.wait_for_stream({worker})
        stack.scale(2)
        remaining = stack.containers("worker")
        assert len(remaining & workers) == len(remaining) == 2
        poll(lambda: scraped_workers() == remaining)
        stack.scale(3)
        [newcomer] = stack.containers("worker") - remaining
        load.wait_for_stream({newcomer})
    poll(lambda: scraped_workers() == remaining | {newcomer})


def test_secrets_results_and_batches_outlast_the_containers(stack):
    stack.scale(1)
    secrets = stack.secrets()
    with Client(stack.redis_url()) as producer:
        id = producer.submit(Request(messages=QUESTION, sampling=Sampling(max_tokens=12, temperature=0)))
        text = producer.result(id, timeout=300).text
    with stack.client() as client:
        route = "/v1/chat/completions"
        batch = wait_for(client, start_batch(client, jsonl([CHAT] * 3, route), route))
        rows = rows_of(client, batch.output_file_id)
    assert [row["response"]["body"]["choices"][0]["message"]["content"] for row in rows] == [text] * 3

    stack.down()
    stack.scale(0)
    assert stack.secrets() == secrets
    with Client(stack.redis_url()) as producer, stack.client() as client:
        assert producer.result(id, timeout=0).text == text
        assert client.batches.retrieve(batch.id).status == "completed"
        assert rows_of(client, batch.output_file_id) == rows


def test_a_model_in_two_containers_gives_the_same_bytes_through_the_loss_of_a_stage(stack, checked_load):
    stack.compose("--profile=split", "up", "--wait", "--no-build", "--no-recreate", "--scale=worker=0")
    try:
        [first], [second] = stack.containers("stage0"), stack.containers("stage1")
        with checked_load() as load:
            id, _ = load.wait_for_stream({first})
            started = stack.inspect(first)["State"]["StartedAt"]
            stack.engine("restart", "-t", "0", second)
            assert load.wait_for_answer(id) == first
        assert stack.inspect(first)["State"]["StartedAt"] != started
    finally:
        stack.compose("stop", "stage0", "stage1")
