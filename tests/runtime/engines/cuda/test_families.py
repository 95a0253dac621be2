"""Every family on the CUDA operators: near transformers, and the same to the bit in every call.

Each runs in one of the three widths. With SPECC_ALL_WIDTHS=1, each runs in all of them.
"""

import os
from functools import cache

import numpy as np
import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.runtime.bundle.manifest import Manifest
from support import tiny
from support.bundles import last_logits, open_target
from support.exactness.engines import logits_by_text, on_stand_in
from support.kernels import cuda
from support.kernels.host_tensorrt import HostTensorRtBackend

WIDTHS = ("fp16", "int8", "int4")
CASES = [
    (family, weights)
    for place, family in enumerate(tiny.FAMILIES)
    for weights in WIDTHS
    if "SPECC_ALL_WIDTHS" in os.environ or weights == WIDTHS[place % 3]
] + [("qwen3_5_moe_text", "bf16")]
# Each bounds a row's error, as a share of its logits' length.
ROUNDING = {"fp16": 0.005, "bf16": 0.04}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    @cache
    def build(family, weights, backend="torch", **settings):
        folder = tmp_path_factory.mktemp("exact")
        source = tiny.save(tiny.gpu_model(family), folder / "source")
        settings |= {"backend": backend, "weights": weights, "exact": True}
        compile_bundle(source, folder / "bundle", **settings)
        return folder / "bundle"

    return build


@pytest.fixture(scope="module")
def sanitised():
    with cuda.sanitised_process() as run:
        yield lambda path: run(on_stand_in, cuda.sanitised_library(), path)


def errors(found, expected):
    found, expected = np.array([*found]), np.array([*expected])
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def their_logits(family, texts, bits=None):
    """With `bits`, each 32 weights of the model are first rounded to the nearest level."""
    model = tiny.gpu_model(family)
    for weight in model.parameters() if bits else ():
        if weight.ndim > 1 and weight.shape[-1] % 32 == 0:
            blocks = weight.view(-1, 32)
            scales = blocks.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
            blocks.copy_((blocks / scales).round() * scales)
    return [model(torch.tensor([text])).logits[0, -1].numpy() for text in texts]


def assert_near(found, family, weights, path):
    """The median must be near, since rounding may send a few tokens to other experts."""
    exact, bits = their_logits(family, found), {"int8": 8, "int4": 4}.get(weights)
    if bits:
        plainly_rounded = errors(their_logits(family, found, bits), exact)
        assert np.median(errors(found.values(), exact)) < 1.5 * np.median(plainly_rounded)
        plain = open_target(path, device="cpu")  # The same integers leave only fp16's rounding.
        plain.engine._decoder.float()
        exact, weights = [last_logits(plain, text) for text in found], "fp16"
    own = errors(found.values(), exact)
    assert np.median(own) < ROUNDING[weights]
    assert (
        Manifest.read(path).target.architecture.experts.count or own.max() < 4 * ROUNDING[weights]
    )


@pytest.mark.parametrize(("family", "weights"), CASES)
def test_on_the_stand_in_under_address_sanitizer(compiled, sanitised, family, weights):
    path = compiled(family, weights)
    assert_near(sanitised(path), family, weights, path)


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("opt", "fp16"),
        ("gemma4_text", "int8"),
        ("qwen3_5_moe_text", "int4"),
        ("lfm3", "fp16"),
        ("gpt_oss", "fp16"),
    ],
)
def test_tensorrt_s_graph_gives_the_bits_of_the_torch_back_end(compiled, family, weights):
    library, path = cuda.stand_in_library(), compiled(family, weights, "tensorrt", kv="int8")
    found = on_stand_in(library, path, HostTensorRtBackend)
    expected = on_stand_in(library, compiled(family, weights, kv="int8"))
    assert all(found[text].tobytes() == logits.tobytes() for text, logits in expected.items())
    plain = open_target(compiled(family, weights, kv="int8"), device="cpu")
    assert np.median(errors(found.values(), [last_logits(plain, text) for text in found])) < 0.01


def test_its_standard_nodes_around_several_streams_only_round_otherwise(compiled):
    path = compiled("qwen4_text", "fp16", "tensorrt")
    found = on_stand_in(cuda.stand_in_library(), path, HostTensorRtBackend)
    assert_near(found, "qwen4_text", "fp16", path)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("torch", marks=pytest.mark.gpu),
        pytest.param("tensorrt", marks=pytest.mark.gpu("tensorrt", "pycuda")),
    ],
)
@pytest.mark.parametrize(("family", "weights"), CASES)
def test_on_a_gpu(compiled, family, weights, backend):
    found = logits_by_text(open_target(compiled(family, weights, backend), device="cuda"))
    assert_near(found, family, weights, compiled(family, weights))
