"""The stand-in must catch the faults that CUDA would punish, or its other tests prove little."""

from contextlib import suppress

import numpy as np
import pytest
import torch

from specc.runtime import SpeccError
from specc.runtime.bundle.files import Bundle
from specc.runtime.engines.cuda.engine import GraphEngine
from specc.runtime.engines.torch.graphed import Launcher
from specc.runtime.execution.runner import open_runner
from specc.runtime.execution.sequence import KvSequence
from support import tiny
from support.kernels import cuda
from support.kernels.host_gpu import CaptureError, HostDevice, HostGpuBackend, Launch

TEXT = [5, 6, 7, 8, 9, 10]


@pytest.fixture
def backend():
    return HostGpuBackend(cuda.stand_in_library())


def target(path, backend):
    return open_runner(bundle := Bundle(path), bundle.manifest.target, backend)


def writes_their_tokens(runner):
    expected, text = tiny.greedy(tiny.tiny_model(), TEXT[:1], 5), TEXT[:1]
    sequence = KvSequence(runner.pool)
    with suppress(SpeccError):  # Memory that nothing has written holds NaN.
        for _ in expected:
            text.append(runner.prefill(sequence, text[-1:]).argmax(0))
    return text[1:] == expected


def test_the_engine_passes_without_a_fault(bundles, backend):
    assert writes_their_tokens(target(bundles("fp16", backend="torch"), backend))


def test_a_missing_wait_is_caught(bundles, backend, monkeypatch):
    runner, run = target(bundles("fp16", backend="torch"), backend), GraphEngine.run

    def hasty(engine, batch):
        with engine.device.current():
            engine.pass_of(engine.capacity.bucket_for(batch))
        with monkeypatch.context() as patch:
            patch.setattr(backend.device, "wait", lambda: None)
            return run(engine, batch)

    monkeypatch.setattr(GraphEngine, "run", hasty)
    assert not writes_their_tokens(runner)


@pytest.mark.parametrize("captures", [True, False])
def test_a_stale_argument_is_caught(bundles, backend, monkeypatch, captures):
    """The position becomes an argument, in place of a tensor. Only a graph makes that wrong."""
    runner, run = target(bundles("fp16", backend="torch"), backend), Launcher.run

    def with_an_argument(launcher, decoder):
        passes = runner.engine._passes.values()
        position = next((int(own.staged.views["positions"][0]) for own in passes), 0)
        launcher.tensors["positions"] = torch.full([1], position)
        run(launcher, decoder)

    monkeypatch.setattr(Launcher, "run", with_an_argument)
    runner.engine._captures = captures
    assert writes_their_tokens(runner) != captures


def test_copies_read_their_source_late():
    device = HostDevice()
    address, pinned = device.zeros(4), device.pinned(4)
    device.upload(address, pinned)
    pinned[:] = 7
    device.download(result := device.pinned(4), address)
    assert (result != 7).all()
    device.wait()
    assert (result == 7).all()


@pytest.mark.parametrize(
    "forbidden",
    [
        HostDevice.wait,
        lambda device: device.zeros(8),
        lambda device: device.pinned(8),
        lambda device: device.capture(int),
        lambda device: torch.ones(1).item(),
        lambda device: torch.ones(1).nonzero(),
    ],
)
def test_what_cuda_forbids_during_a_capture_is_refused(forbidden):
    device = HostDevice()
    with device.current(), pytest.raises(CaptureError):
        device.capture(lambda: forbidden(device))


def test_a_dense_layer_takes_seven_launches(bundles, backend):
    """Nothing but our own kernels is added, and a row's prompt takes no more than its decoding."""
    for rows in (1, 130):
        launches = []
        for layers in (1, 2):
            sizes = {"hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": layers}
            runner = target(bundles("int4", backend="torch", **sizes), backend)
            runner.run(KvSequence(runner.pool).extend([0] * rows, range(-1, rows - 1), 1))
            graph = backend.device.graphs[-1]
            others = [own for own in graph if getattr(own, "func", None) is not id]
            launches.append([sum(isinstance(own, Launch) for own in graph), len(others)])
        assert np.diff(launches, axis=0).tolist() == [[7, 7]]
