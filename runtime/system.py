"""How many cores this process can keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Those that it may run on, or fewer if a container's quota would not pay for them all."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *map(ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """In cores: of the process's control groups, and of those above them."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in memberships:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        # A container may see its own group at the mount point, and nothing at the full path.
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such group, or a quota of "max"
                text = " ".join((root / mount / level / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period
