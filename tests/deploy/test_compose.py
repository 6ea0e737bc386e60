"""compose.yaml without Docker: its services run as plain processes, on a small random model."""

import itertools
import json
import re

import pytest
import redis
import yaml
from openai import OpenAI

from tests.deploy.host import API_KEY, GATEWAY_PORT, PASSWORD, STORAGE, WORKER_PORT, Host
from tests.support.batch_api import jsonl, prompts, start_batch, wait_for
from tests.support.redis import TORN_WRITE, mend_append_only_file, wait_until
from tests.support.scraping import families
from tests.support.workers import REPOSITORY

SECRETS = {"REDIS_PASSWORD": PASSWORD, "GATEWAY_API_KEY": API_KEY}
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", (REPOSITORY / "Dockerfile").read_text(), re.M)[1])


def read_services(variables):
    """Raises `KeyError` for a variable that has no default."""

    def value_of(match):
        name, default = match.groups()
        return variables[name] if default is None else variables.get(name, default)

    text = re.sub(r"\$\{(\w+)(?::-([^}]*)|:\?[^}]*)?\}", value_of, (REPOSITORY / "compose.yaml").read_text())
    services = yaml.safe_load(text)["services"]
    for service in services.values():
        given = {k: variables.get(k) if v is None else v for k, v in service.get("environment", {}).items()}
        service["environment"] = {name: str(value) for name, value in given.items() if value is not None}
    return services


def is_healthy(host, service):
    kind, *check = service["healthcheck"]["test"]
    return host.passes(check if kind == "CMD" else ["sh", "-c", *check], service["environment"])


@pytest.fixture(scope="module")
def stack(tiny_model, tmp_path_factory):
    services = read_services(SECRETS | {"TAILRACE_MODEL": tiny_model, "WORKER_THREADS": "1"})
    services = {name: service for name, service in services.items() if "profiles" not in service}
    with Host(tmp_path_factory.mktemp("compose")) as host:
        assert not any(is_healthy(host, service) for service in services.values())
        host.start(services["redis"]["command"], services["redis"]["environment"])
        wait_until(lambda: is_healthy(host, services["redis"]))
        ours = {
            port: host.start(ENTRYPOINT + services[name]["command"], services[name]["environment"])
            for name, port in (("worker", WORKER_PORT), ("gateway", GATEWAY_PORT))
        }
        for port, process in ours.items():
            host.wait_until_ready(process, port)
        assert all(is_healthy(host, service) for service in services.values())
        yield host
        for process in ours.values():
            process.terminate()
        assert [process.wait(60) for process in ours.values()] == [0, 0]


@pytest.mark.slow
def test_the_services_answer_a_call_and_let_no_one_in_without_the_secrets(stack):
    body = {"model": "default", "prompt": "Paris is", "max_tokens": 5, "ignore_eos": True}
    with stack.http() as http:
        assert http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 5
        assert http.post("/v1/completions", json=body, headers={"Authorization": ""}).status_code == 401
    with stack.redis() as admin:
        settings = admin.config_get("appendonly", "maxmemory-policy")
        assert settings == {"appendonly": "yes", "maxmemory-policy": "noeviction"}
    with stack.redis(password=None) as stranger, pytest.raises(redis.AuthenticationError):
        stranger.ping()


def test_redis_never_applies_the_half_of_a_transaction_that_a_power_loss_left(tmp_path):
    """By default it would start, and then apply that half at its next start."""
    service = read_services(SECRETS)["redis"]

    def serve_once():
        server = host.start(service["command"], service["environment"])
        wait_until(lambda: is_healthy(host, service) or server.poll() is not None)
        if server.poll() is not None:
            return "refused"
        with host.redis() as admin:
            admin.eval("redis.call('INCR', 'starts') redis.call('SET', 'other', 1)", 0)
            found = admin.mget("starts", "torn")
        server.terminate()
        server.wait()
        return found

    with Host(tmp_path) as host:
        assert serve_once() == [b"1", None]
        [file] = tmp_path.glob("appendonlydir/*.incr.aof")
        file.write_bytes(file.read_bytes() + TORN_WRITE)
        assert serve_once() == "refused"
        mend_append_only_file(file)
        assert [serve_once(), serve_once()] == [[b"2", None], [b"3", None]]


def test_the_gateway_runs_a_batch_in_storage_that_is_a_volume(stack):
    gateway = read_services(SECRETS)["gateway"]
    assert (gateway["environment"]["TAILRACE_STORAGE"], gateway["volumes"]) == (
        STORAGE,
        [f"storage:{STORAGE}"],
    )
    with OpenAI(
        base_url=f"{stack.url(GATEWAY_PORT)}/v1", api_key=API_KEY, http_client=stack.http()
    ) as client:
        batch = wait_for(client, start_batch(client, jsonl(prompts(2, "default"))))
    assert batch.request_counts.completed == 2


def test_every_metric_and_label_in_the_dashboard_exists(stack):
    served = {s.name: set(s.labels) for family in families(stack.url(WORKER_PORT)) for s in family.samples}
    dashboard = json.loads((REPOSITORY / "deploy/grafana/dashboards/tailrace.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    assert set(re.findall(r"tailrace_\w+", json.dumps(dashboard))) <= set(served)
    assert len(targets) >= len(dashboard["panels"]) > 0
    for target in targets:
        labels = re.findall(r"(?:by \(|\{+|, (?=\w+\)))(\w+)", target["expr"] + target["legendFormat"])
        names = re.findall(r"(\w+)\{", target["expr"])
        assert names
        assert all(set(labels) <= served[name] | {"instance"} for name in names), target


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    assert f"${{{missing}:?" in (REPOSITORY / "compose.yaml").read_text()
    with pytest.raises(KeyError, match=missing):
        read_services({name: value for name, value in SECRETS.items() if name != missing})


def test_ports_are_on_loopback_and_stop_periods_outlast_the_drains():
    for service in read_services(SECRETS).values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        if "build" in service:
            drain_seconds = int(service["environment"]["TAILRACE_DRAIN_SECONDS"])
            assert int(service["stop_grace_period"].removesuffix("s")) >= drain_seconds + 10


def test_each_gpu_worker_is_the_worker_on_a_gpu_of_its_own_and_prometheus_finds_them_all():
    services = read_services(SECRETS)
    workers = [service for service in services.values() if service.get("command") == ["worker"]]
    [job] = yaml.safe_load((REPOSITORY / "deploy/prometheus/prometheus.yml").read_text())["scrape_configs"]
    [lookup] = job["dns_sd_configs"]
    for worker in workers:
        assert worker["networks"]["default"]["aliases"] == lookup["names"]
        assert worker["environment"]["TAILRACE_HTTP_PORT"] == str(lookup["port"])
    on_cpu, *on_gpus = workers
    for number, worker in enumerate(on_gpus):
        [device] = worker["deploy"]["resources"]["reservations"]["devices"]
        assert device["device_ids"] == [str(number)]
        differences = set(worker["environment"].items()) ^ set(on_cpu["environment"].items())
        assert differences == {("TAILRACE_DEVICE", "cuda"), ("TAILRACE_THREADS", "2")}
    assert len(on_gpus) == 2


def test_every_worker_gets_the_settings_that_the_docs_say_it_gets():
    lines = (REPOSITORY / "docs/deployment.md").read_text().splitlines()
    rows = [line.split("|")[1] for line in lines if "Passed to every worker" in line]
    given = dict.fromkeys(re.findall(r"`(\w+)`", " ".join(rows)), "given")
    assert "TAILRACE_DETERMINISTIC" in given
    for service in read_services(SECRETS | given).values():
        if service.get("command") == ["worker"]:
            assert given.items() <= service["environment"].items()


def test_only_the_gpu_image_insists_on_a_gpu():
    stages = re.split(r"^FROM .* AS (\w+)$", (REPOSITORY / "Dockerfile").read_text(), flags=re.M)
    insisting = [name for name, body in itertools.pairwise(stages) if "ENV TAILRACE_EXPECT_GPU=1" in body]
    assert insisting == ["gpu"]
