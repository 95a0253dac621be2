"""Tree against incremental decoding on a GPU, with the shapes of Llama-7B and 68M."""

import tempfile
from pathlib import Path

import pytest

from specc.runtime import load
from specc.runtime.engines.loading import open_bundle
from specc.runtime.options import Options
from specc.tools.bench.gpu.random_models import (
    LLAMA_7B,
    LLAMA_68M,
    random_prompts,
    write_random_bundle,
)
from specc.tools.inspect.check import check_bundle
from specc.tools.prompts.rows import PromptLine

BACKENDS = [
    pytest.param("torch", marks=pytest.mark.gpu),
    pytest.param("tensorrt", marks=pytest.mark.gpu("tensorrt", "pycuda")),
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("target", "weights"), [(LLAMA_68M, "bf16"), (LLAMA_7B, "fp16")], ids=["68M", "7B"]
)
def test_trees_write_what_incremental_decoding_would(backend, target, weights):
    prompts = [*random_prompts(1, tokens=20), *random_prompts(1, tokens=2000)]
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep these 14 GB
        write_random_bundle(Path(folder), backend, weights, target)
        bundle, gpu = open_bundle(folder)
        lines = list(map(PromptLine, prompts))
        verdicts = dict(check_bundle(bundle, gpu, lines, Options(max_tokens=48)))
        del bundle, gpu
        stats = load(folder).generate(prompts[0], max_tokens=64, tree="2,2,1").stats
    print(*verdicts, stats, sep="\n")
    assert all(verdicts.values()), verdicts
    assert (
        64 / 4 + 1 < stats.target_steps < 48
    )  # some nodes were accepted, and some paths cut short
