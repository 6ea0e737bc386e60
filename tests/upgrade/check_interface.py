"""Every name, field, parameter and option of release 0.1.0 is still there, and its ACLs are enough."""

import re
from pathlib import Path

from tests.support.gateway import KEY_FLAGS, GatewayProcess
from tests.support.redis import RedisServer
from tests.upgrade import programs
from tests.upgrade.releases import NEW, OLD
from tests.upgrade.workload import calls, read_stream, requests, said

# The changelog names the first two defaults as changed. The last is now unset, which for a draft model means
# the same number as before.
CHANGED = "usage.length|ngram.speculation|draft.kv.cache.tokens"


def test_each_release_runs_its_own_code():
    for release in OLD, NEW:
        assert {Path(folder).parents[1] for folder in release.run(programs.package_folders)} == {
            release.folder
        }


def test_nothing_public_is_gone_or_has_another_default():
    old, new = OLD.run(programs.interface), programs.interface()
    assert {"Client.generate(timeout)", "Sampling.top_k", "tailrace dead retry --new-id"} <= old.keys()
    changes = {name: (old[name], new.get(name, "gone")) for name in old if new.get(name, "gone") != old[name]}
    unexplained = [name for name in changes if not (name in new and re.search(CHANGED, name))]
    assert not unexplained, "\n".join(f"{name}: {changes[name]}" for name in unexplained)


def test_the_documented_rights_are_enough(model, tmp_path):
    """The changelog's one step is to add `+info` for workers and gateways."""
    page = (OLD.folder / "docs/security.md").read_text()
    producer, worker = (rule.split() for rule in re.findall(r">PASSWORD (~tailrace:\{[^`]+)```", page))
    more = dict(re.findall(r"\| `tailrace (\w+)`.*producer's rights \| `(.+)` \|", page))
    more |= {"gateway": "+get +info", "batch": "+hset +hdel +hkeys +xdel +xrevrange", "producer": ""}
    users = {name: [*producer, *rights.split()] for name, rights in more.items()} | {
        "worker": [*worker, "+info"]
    }
    (table := tmp_path / "in.csv").write_text("prompt\nHello\n")
    work = {name: requests(model.tokenizer)[name] for name in ("plain", "blob")}
    with RedisServer() as server:
        for name, rights in users.items():
            server.call("ACL", "SETUSER", name, "on", ">secret", *rights)
        urls = {name: server.url.replace("//", f"//{name}:secret@") for name in users}
        with (
            NEW.worker(urls["worker"], model.folder),
            GatewayProcess(urls["gateway"], *KEY_FLAGS, "--queue=default") as gateway,
        ):
            programs.submit(urls["producer"], "default", work)
            assert all(
                result["finished"] for result in programs.results(urls["producer"], "default", work).values()
            )
            call = calls("default")["chat"]
            first, *rest = read_stream(gateway, *call)
            assert said(read_stream(gateway, *call, after=first["event_id"])) == said(rest)
            NEW.tailrace("batch", table, "-o", tmp_path / "out.jsonl", "--max-tokens=2", redis=urls["batch"])
            for user, line in [
                *[("producer", line) for line in ("status", "call stats", "cancel plain")],
                *[("inspect", line) for line in ("inspect plain", "inspect unknown", "dead list")],
                ("alias", "alias list"),
                ("top", "top --once"),
                ("weight", "weight acme 2"),
            ]:
                NEW.tailrace(*line.split(), redis=urls[user])
