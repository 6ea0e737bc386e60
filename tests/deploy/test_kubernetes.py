"""The manifests without a cluster: the test reads the stream as KEDA does. The model is the stand-in."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
import yaml

from tailrace.cli import build_app
from tests.deploy.host import API_KEY, GATEWAY_PORT, PASSWORD, WORKER_PORT, Host
from tests.support.redis import wait_until
from tests.support.scraping import get
from tests.support.workers import REPOSITORY, WorkerProcess

FOLDER = REPOSITORY / "deploy/kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
OBJECTS = {
    (found["kind"], found["metadata"]["name"]): found["spec"]
    for name in KUSTOMIZATION["resources"]
    for found in yaml.safe_load_all((FOLDER / name).read_text())
}
SECRETS = {("tailrace", "redis-password"): PASSWORD, ("tailrace", "api-key"): API_KEY}


def container_of(kind, name):
    """With its arguments and environment as the kubelet expands them."""
    [container] = OBJECTS[kind, name]["template"]["spec"]["containers"]
    environment = {}

    def expanded(text):
        return re.sub(r"\$\((\w+)\)", lambda reference: environment[reference[1]], text)

    for variable in container["env"]:
        if "value" in variable:
            environment[variable["name"]] = expanded(variable["value"])
        elif not (secret := variable["valueFrom"]["secretKeyRef"]).get("optional"):
            environment[variable["name"]] = SECRETS[secret["name"], secret["key"]]
    return container | {"args": list(map(expanded, container["args"])), "env": environment}


@pytest.mark.slow
def test_what_keda_watches_goes_from_no_stream_to_one_call_and_back_to_zero(
    tmp_path, tiny_model, monkeypatch
):
    scaled = OBJECTS["ScaledObject", "worker"]
    [trigger] = scaled["triggers"]
    [secret] = OBJECTS["TriggerAuthentication", trigger["authenticationRef"]["name"]]["secretTargetRef"]
    [redis_port] = OBJECTS["Service", "redis"]["ports"]
    assert (scaled["minReplicaCount"], trigger["type"], secret["parameter"]) == (
        0,
        "redis-streams",
        "password",
    )
    assert set(trigger["metadata"]) == {"address", "stream", "streamLength"}
    assert trigger["metadata"]["address"] == f"redis.{KUSTOMIZATION['namespace']}.svc:{redis_port['port']}"
    stream = trigger["metadata"]["stream"]
    server, gateway = container_of("StatefulSet", "redis"), container_of("Deployment", "gateway")
    worker = container_of("Deployment", scaled["scaleTargetRef"]["name"])

    with ThreadPoolExecutor() as threads, Host(tmp_path) as host:
        host.start(server["args"], server["env"])
        wait_until(lambda: host.passes(server["readinessProbe"]["exec"]["command"], server["env"]))
        host.wait_until_ready(host.start(["tailrace", *gateway["args"]], gateway["env"]), GATEWAY_PORT)
        keda = host.enter_context(host.redis(SECRETS[secret["name"], secret["key"]]))
        assert (keda.exists(stream), keda.xlen(stream)) == (0, 0)

        body = {"model": "default", "prompt": "Paris is", "max_tokens": 5}
        call = threads.submit(host.enter_context(host.http()).post, "/v1/completions", json=body)
        wait_until(lambda: keda.xlen(stream) == 1)

        for name, value in worker["env"].items():
            monkeypatch.setenv(name, host.moved(value))
        given = build_app().parse_args(worker["args"])[1].arguments
        options = asdict(given["queue"]) | asdict(given["options"])
        host.enter_context(WorkerProcess(options["redis"], tiny_model, stand_in_step_seconds=0, **options))
        assert call.result().json()["usage"]["completion_tokens"] == 5
        assert keda.xlen(stream) == 0

        for container, port in ((worker, WORKER_PORT), (gateway, GATEWAY_PORT)):
            ports = {exposed["name"]: str(exposed["containerPort"]) for exposed in container["ports"]}
            for probe in (container[kind]["httpGet"] for kind in ("readinessProbe", "livenessProbe")):
                assert (ports[probe["port"]], get(host.url(port), probe["path"])[0]) == (port, 200)


def test_a_pod_may_take_longer_to_stop_than_its_drain():
    for name in ("worker", "gateway"):
        drain_seconds = int(container_of("Deployment", name)["env"]["TAILRACE_DRAIN_SECONDS"])
        pod = OBJECTS["Deployment", name]["template"]["spec"]
        assert pod["terminationGracePeriodSeconds"] >= drain_seconds + 10


def test_the_gateways_storage_is_a_claim_that_all_of_them_can_mount():
    gateway, pod = container_of("Deployment", "gateway"), OBJECTS["Deployment", "gateway"]["template"]
    mounts = {mount["mountPath"]: mount["name"] for mount in gateway["volumeMounts"]}
    [volume] = [v for v in pod["spec"]["volumes"] if v["name"] == mounts[gateway["env"]["TAILRACE_STORAGE"]]]
    claim = OBJECTS["PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]]
    [together] = pod["spec"]["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert (claim["accessModes"], together["topologyKey"]) == (["ReadWriteOnce"], "kubernetes.io/hostname")
    assert together["labelSelector"]["matchLabels"] == pod["metadata"]["labels"]
