"""How much more memory this process may use."""

import os
from pathlib import Path

# Each has its folder, its files of limit and usage, and the statistic for what the kernel can reclaim.
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def available_bytes(root: Path = Path("/")) -> int:
    """The least of the machine's free memory and the room under each container limit above this process."""
    meminfo = _read_table(root / "proc/meminfo")
    if "MemAvailable:" not in meminfo:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    room = [meminfo["MemAvailable:"] * 1024]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        relative = Path(group.lstrip("/"))
        for folder in (root / mount / part for part in (relative, *relative.parents)):
            limit, usage = _read(folder / limit_file), _read(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                room.append(int(limit) - int(usage) + _read_table(folder / "memory.stat").get(reclaimable, 0))
    return max(0, min(room))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _read_table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}
