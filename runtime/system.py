"""Every call that differs between operating systems. docs/what-has-run.md says which have run."""

import ctypes
import errno
import mmap
import os
import platform
import re
import socket
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from math import ceil
from pathlib import Path
from typing import cast

import numpy as np
import platformdirs
import psutil
from numpy.typing import NDArray

from specc.runtime.errors import damaged

if sys.platform != "win32":
    import fcntl
    import resource

Bytes = NDArray[np.uint8]
CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
BLOCK = 4096  # Direct reads need offsets, sizes and addresses that are multiples of this.
_CHUNK = 8 << 20
_MACOS_OPEN_MAX = 10_240


def cache_folder() -> Path:
    chosen = os.environ.get("SPECC_CACHE")
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("specc", False)


def write_atomically(path: Path, content: bytes) -> None:
    """Makes the folder if need be. A reader sees the old file or the whole new one.

    What a killed process leaves behind is hidden, so the folder still counts as empty.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        (Path(scratch) / path.name).write_bytes(content)
        (Path(scratch) / path.name).replace(path)


def make_private_folder(path: Path) -> None:
    """Makes sure that only this user can enter the folder, and that nobody else has made it."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if sys.platform != "win32":
        if (found := path.lstat()).st_uid != os.getuid():
            raise PermissionError(errno.EACCES, f"{path.name} there belongs to another user")
        if found.st_mode & 0o077:
            path.chmod(0o700)


def child_environment() -> dict[str, str]:
    """Returns the environment in which a child Python imports exactly what this one does."""
    paths = os.pathsep.join(filter(None, sys.path))
    return {**os.environ, "PYTHONPATH": paths, "PYTHONSAFEPATH": "1"}


def after_fork(in_child: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=in_child)


class ForkSafeLock:
    """A lock that is free again in a forked child, which lacks the thread that held it."""

    def __init__(self) -> None:
        self._renew()
        after_fork(self._renew)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _renew(self) -> None:
        self._lock = threading.Lock()


def unix_socket() -> socket.socket:
    if sys.platform == "win32":
        raise OSError("Python has no Unix sockets on Windows")
    return socket.socket(socket.AF_UNIX)


def raise_descriptor_limit(wanted: int) -> int:
    """Raises the limit of open files towards `wanted`, and returns how much of it is allowed."""
    if sys.platform == "darwin":
        wanted = min(wanted, _MACOS_OPEN_MAX)
    if sys.platform != "win32":  # Windows does not count sockets as descriptors.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted


@cache
def cpu_has_bf16() -> bool:
    flags = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else []
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)


def processor_name(root: Path = Path("/")) -> str:
    """Names the CPU with x86's family and model, since a virtual machine may show little else."""
    with suppress(OSError, KeyError):  # Only Linux on x86 has these fields.
        lines = (root / "proc/cpuinfo").read_text()
        facts = dict(re.findall(r"^(.+?)\s*: (.*)", lines, re.MULTILINE))
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the cores that the process may run on, or fewer under a container's CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *map(ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """Yields the CPU quotas, in cores, of the process's cgroups and of their ancestors."""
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
            with suppress(OSError, ValueError):  # The group is missing, or its quota is "max".
                text = " ".join((root / mount / level / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


def available_memory() -> int:
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # There is no container, or it has no limit.
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


def resident_memory(process: int | None = None) -> int:
    return psutil.Process(process).memory_info().rss


def peak_memory(process: int | None = None) -> int:
    """Returns the peak resident bytes, or 0 if unknown. psutil does not track them on Linux."""
    if sys.platform == "win32":
        with suppress(psutil.Error):
            return int(psutil.Process(process).memory_info().peak_wset)
        return 0
    if sys.platform == "darwin":  # macOS counts bytes, and tells only a process's own peak.
        own = _own_usage("ru_maxrss")
        with suppress(psutil.Error):
            return resident_memory(process) if process else own
        return 0
    status = Path(f"/proc/{process or 'self'}/status").read_text()
    if words := status.partition("\nVmHWM:")[2].split():
        return int(words[0]) * 1024
    # Some sandboxes lack that line. This is only a fallback, since it counts the parent's peak too.
    return 0 if process else _own_usage("ru_maxrss") * 1024


def reset_peak_memory(process: int) -> None:
    if sys.platform == "linux":
        Path(f"/proc/{process}/clear_refs").write_text("5")


def disk_bytes_read() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().io_counters().read_bytes)
    return 512 * _own_usage("ru_inblock")


def _own_usage(field: str) -> int:
    if sys.platform != "win32":
        return int(getattr(resource.getrusage(resource.RUSAGE_SELF), field))
    return 0


def kill_with_children(pid: int) -> None:
    parent = psutil.Process(pid)
    for process in (*parent.children(recursive=True), parent):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    parent.wait()


def wait_for_exit(pid: int) -> None:
    """Waits until any process ends, even if its parent has yet to collect its status."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)


def allocate(size: int, huge_pages: bool = True) -> Bytes:
    """Returns zeros in whole blocks, which take memory only where they have been written."""
    size = size + -size % BLOCK or BLOCK
    if sys.platform == "win32":
        return _as_bytes(mmap.mmap(-1, size), huge_pages)
    return _as_bytes(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), huge_pages)


def release(memory: Bytes, extent: range) -> None:
    """Gives back the whole pages within this part of what `allocate` returned."""
    start, stop = (
        extent.start + -extent.start % mmap.PAGESIZE,
        extent.stop - extent.stop % mmap.PAGESIZE,
    )
    if start >= stop:
        return
    if sys.platform == "win32":  # Unlocking pages that were not locked takes them out of memory.
        address = ctypes.c_void_p(memory.ctypes.data + start)
        ctypes.windll.kernel32.VirtualUnlock(address, ctypes.c_size_t(stop - start))
    else:
        advice = mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED
        cast(mmap.mmap, cast(memoryview, memory.base).obj).madvise(advice, start, stop - start)


def map_file(path: Path) -> Bytes:
    """Maps a file read-only. It stays mapped for as long as any view of it lives."""
    if not path.stat().st_size:
        return np.empty(0, np.uint8)
    with path.open("rb") as file:
        return _as_bytes(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), huge_pages=True)


def _as_bytes(memory: mmap.mmap, huge_pages: bool) -> Bytes:
    if sys.platform == "linux" and huge_pages:
        with suppress(AttributeError, OSError):  # It is only a hint, which some kernels lack.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class DirectFile:
    """Reads a file straight from the disk, bypassing the page cache, except on Windows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor, self._evicts = _open_uncached(path)
        self._seeking = threading.Lock()
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._size = os.fstat(self._descriptor).st_size

    def read(self, extent: range, buffer: Bytes | None = None) -> Bytes:
        """Reads into the start of a buffer from `allocate`, and may fill it to a whole block."""
        size = len(extent)
        buffer = allocate(size) if buffer is None else buffer
        blocks, done = buffer.data[: size + -size % BLOCK], 0
        while done < size:
            if not (count := self._read_at(extent.start + done, blocks[done:])):
                raise damaged(self._path, "was cut short while in use")
            done += count
        if sys.platform == "linux" and self._evicts:
            os.posix_fadvise(self._descriptor, extent.start, done, os.POSIX_FADV_DONTNEED)
        return buffer[:size]

    def chunks(self) -> Iterator[Bytes]:
        """Yields the whole file. Each chunk is valid only until the next."""
        buffer = allocate(_CHUNK)
        for start in range(0, self._size, _CHUNK):
            yield self.read(range(start, min(start + _CHUNK, self._size)), buffer)

    def _read_at(self, offset: int, buffer: memoryview) -> int:
        if sys.platform != "win32":
            return os.preadv(self._descriptor, [buffer], offset)
        with self._seeking, open(self._descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)


def write_uncached(path: Path, blocks: Bytes) -> None:
    """Writes whole blocks from `allocate` past the page cache, to a file that only we can read."""
    descriptor, _ = _open_uncached(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    try:
        while len(blocks):
            blocks = blocks[os.write(descriptor, blocks.data) :]
    finally:
        os.close(descriptor)


def _open_uncached(path: Path, flags: int = os.O_RDONLY) -> tuple[int, bool]:
    """Returns a descriptor, and whether each read must be evicted from the page cache by hand."""
    if sys.platform == "win32":
        return os.open(path, flags | os.O_BINARY), False
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor := os.open(path, flags, 0o600), fcntl.F_NOCACHE, 1)
        return descriptor, False
    with suppress(OSError):  # The file system may lack O_DIRECT.
        return os.open(path, flags | os.O_DIRECT, 0o600), False
    descriptor = os.open(path, flags, 0o600)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # This turns off read-ahead.
    return descriptor, True
