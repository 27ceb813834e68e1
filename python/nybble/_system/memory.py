"""How much more memory of its own this process can take. A mapped file needs none, as its pages can be dropped."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
# For each version of cgroups: where its groups lie in that folder, and a group's files that hold a limit in bytes.
_VERSION_1 = "memory", ("memory.limit_in_bytes",)
_VERSION_2 = "", ("memory.max", "memory.high")
_ANONYMOUS_FIELDS = ("total_rss", "anon")
"""What the two versions call a group's anonymous memory, in memory.stat."""


def spare_bytes() -> int:
    """The least that the machine leaves, and on Linux the cgroups and the resource limits."""
    return min((psutil.virtual_memory().available, *_left_by_cgroups(), *_left_by_limits()))


def resident_bytes() -> int:
    """The memory that the process has now."""
    return psutil.Process().memory_info().rss


def release_freed_memory() -> None:
    """glibc keeps what was freed until it is asked for it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def is_in_memory(folder: str) -> bool:
    """Whether a folder's files take memory, and no disk."""
    devices = set()
    for mount in psutil.disk_partitions(all=True) if sys.platform == "linux" else ():
        if mount.fstype == "tmpfs":
            with suppress(OSError):
                devices.add(os.stat(mount.mountpoint).st_dev)
    return os.stat(folder).st_dev in devices


def _left_by_limits() -> list[int]:
    left: list[int] = []
    if sys.platform == "linux":
        import resource

        used = psutil.Process().memory_info()
        for kind, nbytes in ((resource.RLIMIT_DATA, used.data), (resource.RLIMIT_AS, used.vms)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                left.append(limit - nbytes)
    return left


def _left_by_cgroups() -> Iterator[int]:
    """The limits of the process's group apply, and those of all its ancestors."""
    place, names = _VERSION_2 if (_CGROUPS / "cgroup.controllers").exists() else _VERSION_1
    own = _own_group(top := _CGROUPS / place)
    for group in (top / each for each in (own, *own.parents)):
        usage = (line.partition(" ") for line in _lines(group / "memory.stat"))
        used = sum(int(nbytes) for field, _, nbytes in usage if field in _ANONYMOUS_FIELDS)
        yield from (int(limit) - used for name in names for limit in _lines(group / name) if limit.isdecimal())


def _own_group(top: Path) -> Path:
    """The way from `top` to the group that lists this process. In a container that is usually `top` itself."""
    groups = (Path(folder) for folder, _, _ in os.walk(top))
    return next((each for each in groups if str(os.getpid()) in _lines(each / "cgroup.procs")), top).relative_to(top)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text("ascii").splitlines()
    except OSError:
        return []
