"""How much more memory of its own this process can take. A mapped file needs none, as its pages can be dropped."""

import resource
from collections.abc import Iterator
from pathlib import Path

# For each version of cgroups: where the groups are mounted, and a group's files that hold a limit in bytes.
_VERSION_1 = "sys/fs/cgroup/memory", ("memory.limit_in_bytes",)
_VERSION_2 = "sys/fs/cgroup", ("memory.max", "memory.high")
_ANONYMOUS_FIELDS = ("total_rss", "anon")
"""What the two versions call a group's anonymous memory, in memory.stat."""


def spare_bytes(root: Path = Path("/")) -> int | None:
    """The least that the machine, the cgroups and the resource limits leave, or None if none of them tells.

    Args:
        root: Where /proc and /sys are found.
    """
    return min((*_left_by_machine(root), *_left_by_cgroups(root), *_left_by_limits(root)), default=None)


def resident_bytes() -> int:
    """The memory that the process has now."""
    return 1024 * _numbers(Path("/proc/self/status")).get("VmRSS:", 0)


def _left_by_machine(root: Path) -> Iterator[int]:
    if (kibibytes := _numbers(root / "proc/meminfo").get("MemAvailable:")) is not None:
        yield kibibytes * 1024


def _left_by_limits(root: Path) -> Iterator[int]:
    status = _numbers(root / "proc/self/status")
    for kind, field in ((resource.RLIMIT_DATA, "VmData:"), (resource.RLIMIT_AS, "VmSize:")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - 1024 * status.get(field, 0)


def _left_by_cgroups(root: Path) -> Iterator[int]:
    """Every ancestor's limit applies. A container sees its own group at the mount point, whatever its path says."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, names = _VERSION_1 if controllers else _VERSION_2
        own = Path(path.lstrip("/"))
        for group in (root / mount / each for each in (own, *own.parents)):
            usage = _numbers(group / "memory.stat")
            used = sum(usage.get(field, 0) for field in _ANONYMOUS_FIELDS)
            limits = (_text(group / name).strip() for name in names)
            yield from (int(limit) - used for limit in limits if limit.isdecimal())


def _numbers(path: Path) -> dict[str, int]:
    """Reads the lines that start with a name and a number."""
    lines = map(str.split, _text(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdecimal()}


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
