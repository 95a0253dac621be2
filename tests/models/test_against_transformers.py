"""Every family passes the same checks, on seeded weights and past its window's length."""

import numpy as np
import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.compiler.export import export
from specc.runtime import SpeccError, load
from specc.runtime.bundle.files import Bundle
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cpu.engine import OnnxRuntimeBackend
from specc.runtime.engines.cpu.library import Cpu
from specc.runtime.engines.loading import open_bundle
from specc.runtime.engines.memory import MemoryPlan
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.runner import open_runners
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.options import Hardware
from specc.runtime.speculation.tree import TokenTree
from support import tiny
from support.bundles import open_target, path_to, random_tree, tree_logits

PREFIX = list(range(40, 40 + 3 * tiny.WINDOW))


def assert_nodes_match(runner, model, tolerance):
    tree = random_tree(np.random.default_rng(0), 24, tiny.VOCAB_SIZE)
    for node, logits in enumerate(tree_logits(runner, PREFIX, tree)):
        expected = model(torch.tensor([PREFIX + path_to(tree, node)])).logits[0, -1]
        np.testing.assert_allclose(logits, expected, atol=tolerance * float(expected.abs().max()))


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_node_matches_on_its_own_path(family_bundles, family, backend):
    runner = open_target(family_bundles(family, backend), device="cpu")
    assert_nodes_match(runner, tiny.family_model(family), 5e-5)


@pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_moe_text", "gemma4_text"])
def test_so_it_does_on_the_cuda_engine_with_the_library_s_matmuls(family_bundles, family, device):
    runner = open_target(family_bundles(family, "torch", "fp16"), device=device)
    assert_nodes_match(runner, tiny.family_model(family), 0.03)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_trees_write_its_greedy_tokens(family_bundles, family):
    prompt = tiny.byte_tokenizer().encode("Hello").ids
    expected = tiny.greedy(tiny.family_model(family), prompt, 40)
    result = load(family_bundles(family)).generate("Hello", raw=True, max_tokens=40, tree="2,2,1")
    assert result.token_ids == expected
    assert result.stats.target_steps < 30


@pytest.mark.parametrize(
    "family",
    [
        "mistral",
        "qwen3",
        "gemma2",
        "gpt2",
        "granitemoehybrid",
        "granitemoehybrid mamba",
        "lfm2_moe",
        "lfm3",
        "nemotron_h moe",
        "qwen4_moe_text",
        "gemma4_text moe",
    ],
)
def test_int8_output_does_not_depend_on_the_tree_or_the_threads(family_bundles, family):
    def answer(threads, tree):
        model = load(family_bundles(family, weights="int8"), threads=threads)
        return model.generate("Hello", max_tokens=60, tree=tree, logprobs=0).logprobs

    assert answer(1, "off") == answer(3, "2,2,1") == answer(2, ",".join("1" * 20))


@pytest.mark.parametrize(
    "family",
    [
        "olmo2",
        "gemma2",
        "gemma3_text",
        "qwen3_moe",
        "granitemoehybrid",
        "nemotron_h moe",
        "gpt_oss",
        "lfm3",
        "qwen4_text",
        "qwen3_5_moe_text",
        "gemma4_text moe",
    ],
)
def test_new_arithmetic_works_in_stages_streamed_and_with_a_cut_head(tmp_path, family):
    model = tiny.family_model(family)
    source, settings = tiny.save(model, tmp_path / "source"), {"weights": "fp32", "draft_vocab": 99}
    compile_bundle(source, tmp_path / "whole", drafts=[source], **settings)
    bundle, backend = open_bundle(tmp_path / "whole", Hardware(memory_budget="20GB"))
    backend.plan = MemoryPlan(streamed={bundle.manifest.target.weights: [0, 1]})
    target, drafter = open_runners(bundle, backend)
    assert_nodes_match(target, model, 5e-5)
    assert len(tree_logits(drafter, PREFIX, TokenTree(1))[0]) == 99

    compile_bundle(source, tmp_path / "staged", weights="fp32", stages=2)
    bundle = Bundle(tmp_path / "staged")
    stages = (*bundle.manifest.other_ranks, bundle.manifest.target)
    first, last = (
        OnnxRuntimeBackend(Cpu(), MemoryPlan()).open(bundle, stage, 2) for stage in stages
    )
    batch = Batch.pack([KvSequence(PagePool(2, recurrent=True)).extend_chain(PREFIX, 1)])
    first.run(batch)
    last.hidden["hidden_in"][:] = first.hidden["hidden_out"]
    expected = model(torch.tensor([PREFIX])).logits[0, -1]
    np.testing.assert_allclose(last.run(batch).row(0), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "reason"),
    [("mixtral", "experts"), ("olmo2", "norms that span"), ("lfm2", "recurrent layers")],
)
def test_what_tensor_parallelism_lacks_is_refused_with_the_reason(tmp_path, family, reason):
    source = tiny.save(tiny.family_model(family), tmp_path / "source")
    with pytest.raises(SpeccError, match=f"cannot divide the {reason}"):
        compile_bundle(source, tmp_path / "out", backend="torch", tensor_parallel=2)


def test_so_are_stages_of_layers_that_share_caches(tmp_path):
    source = tiny.save(tiny.family_model("gemma4_text"), tmp_path / "source")
    with pytest.raises(SpeccError, match="share embeddings or KV caches"):
        compile_bundle(source, tmp_path / "out", stages=2)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gemma4_text", "gemma2"])
def test_plain_torch_runs_half_precision_on_the_cpu(family_bundles, family):
    runner = open_target(family_bundles(family, "torch", "fp16"), device="cpu")
    assert_nodes_match(runner, tiny.family_model(family), 0.03)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "nemotron_h", "gpt_oss"])
def test_an_export_in_int8_stays_near_with_its_layers_streamed(tmp_path, family):
    model = tiny.family_model(family)
    export(tiny.save(model, tmp_path / "source"), tmp_path / "model.onnx")
    compile_bundle(str(tmp_path / "model.onnx"), tmp_path / "bundle")
    bundle, backend = open_bundle(tmp_path / "bundle", Hardware(memory_budget="20GB"))
    target = bundle.manifest.target
    backend.plan = MemoryPlan(streamed={target.weights: range(target.layers)})
    assert_nodes_match(*open_runners(bundle, backend), model, 0.15)
