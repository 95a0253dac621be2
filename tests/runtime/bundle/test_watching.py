"""A bundle's weights are written over while a model runs on them."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from specc.runtime import SpeccError, load
from support.bundles import open_with_scheduler

WEIGHTS = "target/weights.bin"


def tokens(model):
    return model.generate("Hello", max_tokens=9, tree="2,2").token_ids


def overwrite(path):
    path.write_bytes(bytes(path.stat().st_size))


def overwrite_and_restore_the_time(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("budget", [None, "20GB"])
@pytest.mark.parametrize(
    ("spoil", "how"),
    [
        (overwrite, "overwritten"),
        (overwrite_and_restore_the_time, "overwritten"),
        (lambda path: os.truncate(path, 0), "cut short"),
    ],
)
def test_a_write_between_requests_is_named(bundle_copy, spoil, how, budget):
    model = load(bundle_copy, memory_budget=budget)
    tokens(model)
    spoil(bundle_copy / WEIGHTS)
    with pytest.raises(SpeccError, match=f"{WEIGHTS} was {how} while in use"):
        tokens(model)


def test_a_pass_during_a_write_gives_no_result(bundle_copy):
    model, scheduler = open_with_scheduler(bundle_copy)
    session = scheduler.target.engine._session
    run = session.run_with_iobinding
    session.run_with_iobinding = lambda binding: (overwrite(bundle_copy / WEIGHTS), run(binding))
    with pytest.raises(SpeccError, match="was overwritten while in use"):
        model.generate("Hello", max_tokens=1, tree="off")


def test_linking_moving_and_removing_do_no_harm(bundle_copy, tmp_path):
    model = load(bundle_copy)
    expected = tokens(model)
    (tmp_path / "link").hardlink_to(bundle_copy / WEIGHTS)
    assert tokens(model) == expected
    shutil.rmtree(bundle_copy.rename(tmp_path / "moved"))
    assert tokens(model) == expected


PROGRAM = """
import mmap, os, sys
from specc.runtime import load
from onnxruntime import InferenceSession

def run_after_a_cut(*arguments, run=InferenceSession.run_with_iobinding):
    os.truncate(sys.argv[2], 0)
    run(*arguments)
    other[0]

with open(sys.argv[2], "rb") as file:
    other = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
load(sys.argv[1]).close()
model = load(sys.argv[1], threads=3)
InferenceSession.run_with_iobinding = run_after_a_cut
model.generate("Hello", tree="off")
"""


def test_a_cut_during_a_pass_is_one_line_and_other_bus_errors_stay_as_they_are(bundle_copy):
    def cut(name):
        command = [sys.executable, "-c", PROGRAM, bundle_copy, bundle_copy / name]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=bundle_copy)

    (bundle_copy / "unrelated").write_bytes(b"x")
    assert cut("unrelated").returncode == -signal.SIGBUS
    done = cut(WEIGHTS)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith(f"specc: {bundle_copy / WEIGHTS} was cut short")
