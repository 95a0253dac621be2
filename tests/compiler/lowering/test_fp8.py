"""TensorRT's fp8 graphs, whose standard nodes ONNX Runtime runs."""

import numpy as np
import pytest
import torch

from specc.runtime import SpeccError
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.cuda.requirements import require_kernels_fit
from specc.tools.bench.perplexity import logits_of
from support import tiny
from support.bundles import open_target

TEXT = list(range(40, 60))


@pytest.mark.parametrize(
    "device",
    ["graph on the stand-in", pytest.param("cuda", marks=pytest.mark.gpu("tensorrt", "pycuda"))],
)
def test_the_logits_stay_near_those_of_transformers(unbuilt_bundles, device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("optional: fp8 needs compute capability 8.9")
    logits = logits_of(open_target(unbuilt_bundles("fp8"), device=device), TEXT)
    expected = tiny.tiny_model(**tiny.QUANTISABLE)(torch.tensor([TEXT])).logits[0].numpy()
    # fp16's error is a thousandth.
    assert 0.01 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.15


def test_fp8_is_refused_before_ada(unbuilt_bundles):
    models = Manifest.read(unbuilt_bundles("fp8")).models
    require_kernels_fit(models, "L4", (8, 9))
    with pytest.raises(SpeccError, match=r"Orin has compute capability 8\.7, and fp8 needs 8\.9"):
        require_kernels_fit(models, "Orin", (8, 7))
