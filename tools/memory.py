"""What a process has held, as Linux counts it."""

import os
from pathlib import Path


def peak_memory(process: int | None = None) -> int:
    """Resident bytes, mapped weights included. `getrusage` would count the parent's peak too."""
    return _status_bytes(process or os.getpid(), "VmHWM")


def resident_memory(process: int) -> int:
    return _status_bytes(process, "VmRSS")


def _status_bytes(process: int, field: str) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition(f"\n{field}:")[2].split()[0]) * 1024
