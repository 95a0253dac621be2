"""The engine contract, held against transformers on every back end that is present."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from specc.runtime import Model
from specc.runtime.engines.base import Batch
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import open_runners
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import MAX_TREE_NODES
from specc.runtime.options import Hardware, Options
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.scheduling.service import Service
from specc.tools.inspect.check import check_bundle
from specc.tools.prompts.rows import PromptLine
from support import tiny
from support.bundles import open_on, path_to, random_tree, tree_logits
from support.kernels import cuda
from support.kernels.host_gpu import HostGpuBackend

PREFIX = list(range(40, 70))
DRAFTERS = ("perfect", "partly right", "always wrong")
TOLERANCES = {"fp32": 2e-4, "fp16": 0.06, "bf16": 0.5}  # the logits reach about 6
ON_GPU, ON_TENSORRT = pytest.mark.gpu, pytest.mark.gpu("tensorrt", "pycuda")
SETUPS = [
    "onnxruntime fp32 cpu",
    "torch fp32 cpu",
    "torch bf16 cpu",
    "torch fp16 stand-in",
    *(pytest.param(f"torch {weights} cuda", marks=ON_GPU) for weights in TOLERANCES),
    *(pytest.param(f"tensorrt {weights} cuda", marks=ON_TENSORRT) for weights in ("fp16", "bf16")),
]


@pytest.fixture(scope="module", params=SETUPS)
def setup(request, bundles):
    name, weights, device = request.param.split()
    path = bundles(weights, *DRAFTERS, backend=name, head_dim=64)
    bundle, backend = open_bundle(path, Hardware(device=device.replace("stand-in", "cpu")))
    if device == "stand-in":
        backend = HostGpuBackend(cuda.stand_in_library())
    target, *drafters = open_runners(bundle, backend)
    model = tiny.tiny_model(head_dim=64)

    def assert_logits(actual, text):
        expected = model(torch.tensor([text])).logits[0, -1]
        np.testing.assert_allclose(actual, expected, atol=TOLERANCES[weights])

    drafters = dict(zip(DRAFTERS, drafters, strict=True))
    return SimpleNamespace(**locals())


@pytest.fixture
def new_text(setup):
    with ExitStack() as texts:
        yield lambda: texts.enter_context(closing(KvSequence(setup.target.pool)))


@pytest.mark.parametrize("nodes", [1, 70, MAX_TREE_NODES + 1])
def test_each_node_matches_transformers_on_its_own_path(setup, nodes):
    tree = random_tree(np.random.default_rng(0), nodes, tiny.VOCAB_SIZE)
    logits = tree_logits(setup.target, PREFIX, tree)
    for node in range(0, nodes, 1 + nodes // 100):
        setup.assert_logits(logits[node], PREFIX + path_to(tree, node))


def test_sequences_share_calls_and_commit_their_paths(setup, new_text):
    rng = np.random.default_rng(1)
    texts = {new_text(): list(range(length)) for length in (1, 30, 140)}
    for sequence, text in texts.items():
        setup.target.prefill(sequence, text)
    for nodes in (12, 3, 20):
        trees = {sequence: random_tree(rng, nodes, tiny.VOCAB_SIZE) for sequence in texts}
        segments = [
            sequence.extend(tree.tokens, tree.parents, 1) for sequence, tree in trees.items()
        ]
        scores = setup.target.engine.run(Batch.pack(segments))
        for index, (sequence, tree) in enumerate(trees.items()):
            texts[sequence] += path_to(tree, nodes - 1)
            setup.assert_logits(scores.row(index), texts[sequence])
            sequence.commit(tree.path_to(nodes - 1))


def test_dead_rows_have_no_effect(setup, new_text):
    batch = Batch.pack([new_text().extend_chain(PREFIX, 1)])
    padded = replace(
        batch,
        input_ids=np.pad(batch.input_ids, (0, 5)),
        positions=np.pad(batch.positions, (0, 5)),
        slots=np.pad(batch.slots, (0, 5), constant_values=-1),
        tree_mask=np.pad(batch.tree_mask, ((0, 5), (0, 0))),
    )
    setup.assert_logits(setup.target.engine.run(padded).row(0), PREFIX)


def test_a_call_may_score_no_rows(setup, new_text):
    assert setup.target.run(new_text().extend_chain(PREFIX, scored=0)).top_k(1, 9) == []


def test_argmax_and_top_k_agree_with_the_rows(setup, new_text):
    scores = setup.target.run(new_text().extend_chain(PREFIX, scored=3))
    best_of = scores.top_k(5, vocab_size=200)
    assert len(best_of) == 3
    for index, best in enumerate(best_of):
        row = scores.row(index)
        assert scores.argmax(index) == row.argmax()
        assert best.logits.tolist() == row[best.tokens].tolist() == sorted(row[:200])[:-6:-1]
        softmax = np.exp(row[:200]) / np.exp(row[:200]).sum()
        np.testing.assert_allclose(best.probabilities, softmax[best.tokens], rtol=1e-4)


@pytest.mark.parametrize(
    ("drafter", "steps"),
    [("perfect", range(7, 11)), ("partly right", range(9, 24)), ("always wrong", [25])],
)
def test_greedy_tokens_are_those_of_transformers(setup, drafter, steps):
    model = Model(Service(setup.bundle, Scheduler(setup.target, setup.drafters[drafter])))
    with ThreadPoolExecutor(1) as pool:  # not the thread that loaded it
        result = pool.submit(
            model.generate, "Hello", raw=True, max_tokens=25, tree="2,2,1"
        ).result()
    assert len(result.token_ids) == 25
    assert result.stats.target_steps in steps

    prompt = setup.bundle.tokenizer.encode("Hello").ids
    logits = setup.model(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
    shortfall = logits.amax(dim=1) - logits[range(25), result.token_ids]
    assert shortfall.max() <= (0 if setup.weights == "fp32" else TOLERANCES[setup.weights])


def run_check(setup, backend):
    options = Options(max_tokens=10, raw=True)
    return dict(check_bundle(setup.bundle, backend, [PromptLine("Hello")], options))


def test_specc_check_passes(setup):
    verdicts = run_check(setup, setup.backend)
    assert len(verdicts) == 5 and all(verdicts.values()), verdicts


@pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda", marks=ON_GPU)])
def test_specc_check_compares_an_exact_bundle_s_whole_answers(family_bundles, device):
    """The drafter has recurrent layers too, so the host grows its trees."""
    bundle, backend = open_on(family_bundles("lfm2", "torch", "int8"), device=device)
    options = Options(max_tokens=6, raw=True)
    verdicts = dict(check_bundle(bundle, backend, [PromptLine("Hello")], options))
    assert all(verdicts.values()) and "logits of a tree's nodes, to the bit" in verdicts


def test_specc_check_notices_an_engine_that_drops_the_moves(setup):
    def open_broken(*arguments):
        engine = setup.backend.open(*arguments)
        run = engine.run
        engine.run = lambda batch: run(replace(batch, moves=batch.moves[:0]))
        return engine

    broken = SimpleNamespace(open=open_broken, cpu=setup.backend.cpu, plan=setup.backend.plan)
    assert not all(run_check(setup, broken).values())
