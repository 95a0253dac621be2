"""The benchmark of passes runs on the stand-in, so that it is ready when a GPU comes."""

import pytest
import torch

from specc.models.architecture import Architecture
from specc.models.layer_specs import AttentionSpec, DeltaSpec, ExpertsSpec, MlpSpec
from specc.tools.gpu import passes
from support.kernels import cuda
from support.kernels.host_gpu import HostGpuBackend, LazyEngine

ATTENTION = AttentionSpec(2, 1, 16)
MODEL = (
    Architecture.uniform(
        *(2, ATTENTION, MlpSpec(32)),
        **{"family": "", "vocab_size": 16, "context_length": 99, "hidden_size": 32},
        **{"norm_epsilon": 0.01, "tied_embeddings": False, "recurrent": True},
    )
    .with_each("mixer", [DeltaSpec(1, 2, 16, 16, 0.01, 4), ATTENTION])
    .with_experts(ExpertsSpec(4, 2, 32), [False, True], shared=False)
)


@pytest.mark.parametrize("weights", ["fp16", "int4"])
def test_it_reports_every_operator_and_compares_16_bits_with_cublas(weights, monkeypatch):
    monkeypatch.setattr(passes, "GraphEngine", LazyEngine)
    gpu, sizes = HostGpuBackend(cuda.stand_in_library()), (3, 2, 4, 1, 64)
    setting = passes.Setting(gpu.device, gpu.kernels, torch.device("cpu"), None, *sizes)
    report = passes.model_report(setting, "tiny", MODEL, weights, passes.read_bandwidth(setting))
    rows = [line.split() for line in report.splitlines()]
    for operator in ("Linear", "Experts", "TreeAttention", "CausalConv", "DeltaRule"):
        assert [row[1] for row in rows if row[0] == operator] == ["1", "2", "4"]
    assert {len(row) for row in rows if row[0] == "Linear"} == {4 + (weights == "fp16")}
