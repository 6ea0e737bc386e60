"""`tailrace status`."""

import msgspec

from tailrace.cli.options import DEFAULT_QUEUE_OPTIONS, JsonSwitch, QueueOptions, connected
from tailrace.cli.terminal import write, write_json
from tailrace.control.status import QueueStatus, WorkerInfo, shard_statuses, total_status
from tailrace.routing.routes import read_route
from tailrace.safe_text import excerpt


async def status(*, json: JsonSwitch = False, options: QueueOptions = DEFAULT_QUEUE_OPTIONS) -> None:
    """Show a queue's backlog and workers."""

    async with connected(options.redis) as redis:
        route = await read_route(redis, options.keys)
        statuses = await shard_statuses(redis, route.everywhere)
    queue = total_status(statuses.values())
    # An alias's earlier queues are listed only while they have requests or workers.
    parts = {
        shard.queue: part
        for shard, part in statuses.items()
        if len(statuses) > 1 and (shard in route.shards or part != total_status([]))
    }
    if json:
        document = {"queue": options.queue, **msgspec.structs.asdict(queue)}
        if route.is_alias:
            document["alias_of"] = route.queues[0].name
        write_json(msgspec.json.encode(document | {"shards": parts} if parts else document))
        return
    target = f" -> {route.queues[0].name}" if route.is_alias else ""
    write(f"queue {options.queue}{target}: {_counts(queue)}\n")
    for name, part in parts.items():
        workers = f"{len(part.workers)} worker(s)" if part.workers else "no live worker"
        write(f"  {name}: {_counts(part)}, {workers}\n")
    for worker in queue.workers:
        name, model, device = (excerpt(text, 200) for text in (worker.name, worker.model, worker.device))
        state = ", draining" if worker.draining else ", paused" if worker.paused else ""
        url = f", {excerpt(worker.url, 300)}" if worker.url else ""
        write(f"worker {name}: {model} on {device}, {worker.running} running{state}{url}{_path(worker)}\n")
    if not queue.workers:
        write("no live worker\n")


def _counts(queue: QueueStatus) -> str:
    return f"{queue.waiting} waiting, {queue.running} running, {queue.dead} dead"


def _path(worker: WorkerInfo) -> str:
    if not worker.implementation:
        return ""
    layers = (
        "Tailrace's layers" if worker.implementation == "tailrace" else excerpt(worker.implementation, 40)
    )
    return f" (runs on {layers}, {'promises' if worker.same_bytes else 'does not promise'} the same bytes)"
