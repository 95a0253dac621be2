import os
import subprocess
import sys

import pytest

from specc.runtime import system
from specc.runtime.system import usable_cores


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/pod/a:b", {"pod/cpu.max": "100000 50000\n", "pod/a:b/cpu.max": "400000 50000\n"}, 2),
        ("0::/pod/app", {"pod/other/cpu.max": "100000 100000\n"}, 16),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/7f\n0::/", version_1("cpu", 400000), 4),
        ("1:cpu:/job", version_1("cpu", -1) | version_1("cpu/job", 200000), 2),
        ("1:cpu:/", version_1("cpu", -1), 16),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership + "\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


def test_without_control_groups_every_allowed_core_counts(tmp_path):
    assert usable_cores(tmp_path) == len(os.sched_getaffinity(0))


def test_the_default_thread_count_follows_the_affinity():
    program = """
import os
from specc.runtime.engines.cpu.library import Cpu
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(Cpu().threads)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"


def test_no_thread_of_an_idle_model_wakes(bundle):
    program = """
import os, sys, time
from pathlib import Path
from specc.runtime import load

def activity():
    others = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
    wanted = ("State", "voluntary_ctxt_switches", "nonvoluntary_ctxt_switches")
    lines = (line for task in others for line in (task / "status").read_text().splitlines())
    return [line for line in lines if line.startswith(wanted)]

model = load(sys.argv[1], threads=3)
model.generate("Hello", max_tokens=8)
while True:
    before = activity()
    time.sleep(1)
    if before == activity() and not any("running" in line for line in before):
        break
assert len(before) >= 2 * 3
"""
    subprocess.run([sys.executable, "-c", program, bundle], check=True, timeout=60)


def test_a_process_is_not_charged_with_its_parent_s_memory():
    held = b"x" * 200_000_000
    program = "from specc.runtime.system import peak_memory; print(peak_memory())"
    peak = int(subprocess.check_output([sys.executable, "-c", program]))
    assert 1e6 < peak < len(held)


def test_a_peak_is_found_where_the_status_file_has_none(monkeypatch):
    held = b"x" * 50_000_000
    monkeypatch.setattr(system.Path, "read_text", lambda path: "Name:\tpython\nVmRSS:\t4 kB\n")
    assert system.peak_memory() > len(held)


def test_the_cache_stays_where_it_was_on_linux(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("SPECC_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    assert system.cache_folder() == tmp_path / ".cache/specc"
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert str(system.cache_folder()) == "/xdg/specc"
    monkeypatch.setenv("SPECC_CACHE", "/mine")
    assert str(system.cache_folder()) == "/mine"
