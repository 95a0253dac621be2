"""What a process has held, as Linux counts it."""

import resource
from pathlib import Path


def peak_memory(process: int | None = None) -> int:
    """Resident bytes, mapped weights included; 0 for another process if the system does not say."""
    peak = _status_bytes(process, "VmHWM")
    if peak or process:
        return peak
    # For sandboxes without that line. Elsewhere this would count the parent's peak too.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def resident_memory(process: int) -> int:
    return _status_bytes(process, "VmRSS")


def _status_bytes(process: int | None, field: str) -> int:
    status = Path(f"/proc/{process or 'self'}/status").read_text()
    words = status.partition(f"\n{field}:")[2].split()
    return int(words[0]) * 1024 if words else 0
