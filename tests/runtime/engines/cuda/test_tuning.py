"""The choice of tiles at the first load. A made-up clock says which tile is fastest."""

import json
import shutil
from unittest.mock import Mock

import pytest

from specc.runtime.bundle.files import Bundle
from specc.runtime.engines.cuda import engine
from specc.runtime.engines.cuda.buckets import Capacity
from specc.runtime.engines.cuda.tuning import TileTuner
from specc.runtime.execution.runner import Runner
from support.bundles import last_logits
from support.kernels import cuda
from support.kernels.host_gpu import HostGpuBackend


@pytest.fixture
def load(bundles, tmp_path, monkeypatch):
    """load(gpu) returns some logits, the tuner and its number of timings, as in a new process."""
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(engine, "PREFILL_CHUNK", 1)
    sizes = {"hidden_size": 96, "intermediate_size": 32, "num_hidden_layers": 1}
    bundle = Bundle(bundles("int8", backend="torch", **sizes))

    def run(gpu, seconds=(2, 1)):
        library = shutil.copy(
            cuda.stand_in_library(), tmp_path / f"{len([*tmp_path.iterdir()])}.so"
        )
        backend, model = HostGpuBackend(library), bundle.manifest.target
        tuner = TileTuner(backend.device, backend.kernels, gpu)
        tuner._seconds = Mock(side_effect=seconds * 99)
        parts = model, Capacity.of(bundle, model, 8, backend.plan), backend.forward(bundle, model)
        opened = engine.GraphEngine(backend.device, backend.kernels, *parts, tuner)
        logits = last_logits(Runner(model, opened), [3, 4, 5]).tobytes()
        return logits, tuner, tuner._seconds.call_count

    return run


def tiles(tuner):
    return [row[-1] for row in json.loads(tuner.path.read_bytes())]


def test_the_fastest_tiles_are_kept_for_each_gpu_and_change_no_bit(load):
    logits, first, timings = load("GPU A")
    assert tiles(first) == [1] * 5 and timings
    assert load("GPU A")[::2] == (logits, 0)
    others, second, _ = load("GPU B", seconds=(1, 2))
    assert (others, tiles(second), tiles(first)) == (logits, [0] * 5, [1] * 5)


@pytest.mark.parametrize("content", ["", "[[1]]", "[7]", '{"a": null}', "[[8, 160, 96, 0, 8, 99]]"])
def test_a_damaged_file_costs_only_the_tuning(load, content):
    logits, tuner, timings = load("GPU")
    tuner.path.write_text(content)
    assert load("GPU")[::2] == (logits, timings)
