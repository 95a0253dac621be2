"""Every family passes the same checks, on seeded weights and past its window's length."""

import numpy as np
import pytest
import torch

from specc.runtime import load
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


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "gemma", "gpt2", "opt"])
def test_so_it_does_through_the_cuda_kernel(family_bundles, family):
    sizes = tiny.gpu_sizes(family)
    runner = open_target(family_bundles(family, "torch", "fp16", **sizes), device="cuda")
    assert_nodes_match(runner, tiny.family_model(family, **sizes), 0.03)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_trees_write_its_greedy_tokens(family_bundles, family):
    prompt = tiny.byte_tokenizer().encode("Hello").ids
    expected = tiny.greedy(tiny.family_model(family), prompt, 40)
    result = load(family_bundles(family)).generate("Hello", raw=True, max_tokens=40, tree="2,2,1")
    assert result.token_ids == expected
    assert result.stats.target_steps < 30


@pytest.mark.parametrize("family", ["mistral", "qwen3", "gemma", "gpt2"])
def test_int8_output_does_not_depend_on_the_tree_or_the_threads(family_bundles, family):
    def answer(threads, tree):
        model = load(family_bundles(family, weights="int8"), threads=threads)
        return model.generate("Hello", max_tokens=60, tree=tree, logprobs=0).logprobs

    assert answer(1, "off") == answer(3, "2,2,1") == answer(2, ",".join("1" * 20))
