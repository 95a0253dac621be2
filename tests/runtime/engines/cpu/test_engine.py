from dataclasses import replace

import numpy as np
import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.runtime.engines.base import Batch
from specc.runtime.execution.sequence import KvSequence
from support import tiny
from support.bundles import open_target, path_to, random_tree, tree_logits

PREFIX = list(range(40, 70))


def assert_matches_transformers(runner, model):
    tree = random_tree(np.random.default_rng(0), 70, tiny.VOCAB_SIZE)
    for node, logits in enumerate(tree_logits(runner, PREFIX, tree)):
        expected = model(torch.tensor([PREFIX + path_to(tree, node)])).logits[0, -1]
        np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_each_node_matches_transformers_on_its_own_path(bundles, cpu):
    assert_matches_transformers(open_target(bundles("fp32"), cpu), tiny.tiny_model())


def test_so_does_a_tied_bfloat16_model_without_grouped_heads(tmp_path):
    changes = {"tie_word_embeddings": True, "num_key_value_heads": 6, "head_dim": 32}
    model = tiny.tiny_model(**changes)
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    source = tiny.save(tiny.tiny_model(**changes).bfloat16(), tmp_path / "tied")
    compile_bundle(source, tmp_path / "out", weights="fp32")
    assert_matches_transformers(open_target(tmp_path / "out"), model)


@pytest.mark.parametrize("weights", ["int4", "int8", "fp32"])
def test_logits_do_not_depend_on_the_tree_or_the_threads(bundles, cpu, cpus, weights):
    tree = random_tree(np.random.default_rng(1), 40, tiny.VOCAB_SIZE)
    alone = open_target(bundles(weights), cpus(cpu.instruction_set, threads=1))
    crowd = open_target(bundles(weights), cpus(cpu.instruction_set, threads=5))
    for node, logits in enumerate(tree_logits(crowd, PREFIX, tree)):
        sequence = KvSequence(alone.pool)
        alone.prefill(sequence, PREFIX[:-3])
        for token in PREFIX[-3:] + path_to(tree, node):
            scores = alone.prefill(sequence, [token])
        sequence.close()
        assert scores.row(0).tobytes() == logits.tobytes()


@pytest.mark.parametrize("weights", ["int4", "int8", "fp32"])
@pytest.mark.parametrize("newer", ["avx-vnni", "avx512", "avx512-vnni"])
def test_avx2_and_newer_sets_give_the_same_bits(bundles, cpus, weights, newer):
    tree = random_tree(np.random.default_rng(2), 21, tiny.VOCAB_SIZE)
    narrow, wide = (
        np.array(tree_logits(open_target(bundles(weights), cpus(name)), PREFIX, tree))
        for name in ("avx2", newer)
    )
    assert narrow.tobytes() == wide.tobytes()


def test_sequences_and_dead_rows_share_a_call_without_effect(bundle):
    runner = open_target(bundle)
    texts = [PREFIX, [7], list(range(45))]
    alone = [runner.prefill(KvSequence(runner.pool), text).row(0).tobytes() for text in texts]
    batch = Batch.pack([KvSequence(runner.pool).extend_chain(text, 1) for text in texts])
    padded = replace(
        batch,
        input_ids=np.pad(batch.input_ids, (0, 2)),
        positions=np.pad(batch.positions, (0, 2)),
        slots=np.pad(batch.slots, (0, 2), constant_values=-1),
        tree_mask=np.pad(batch.tree_mask, ((0, 2), (0, 0))),
    )
    scores = runner.engine.run(padded)
    assert [scores.row(i).tobytes() for i in range(3)] == alone
