"""The most memory that a process has held, as Linux counts it."""

import resource
from pathlib import Path


def peak_memory(process: int | None = None) -> int:
    """Resident bytes, mapped weights included; 0 for another process if the system does not say."""
    status = Path(f"/proc/{process or 'self'}/status").read_text()
    if words := status.partition("\nVmHWM:")[2].split():
        return int(words[0]) * 1024
    # For sandboxes without that line. Elsewhere this would count the parent's peak too.
    return 0 if process else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
