import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.generation import logits_process as processors

from specc.runtime import load
from specc.runtime.options import Options
from specc.runtime.speculation.sampling import Rng, distribution, penalise
from support import tiny
from support.exactness import traps
from support.exactness.distributions import SAMPLING, fit

PROMPT = "abcabcab"


@given(
    seed=st.integers(0, 99),
    temperature=st.floats(0.05, 3),
    top_k=st.integers(0, 600),
    top_p=st.sampled_from([0.01, 0.5, 0.9, 0.99, 1]),
    min_p=st.sampled_from([0, 0.001, 0.1]),
    repetition_penalty=st.sampled_from([0.5, 1.0, 1.7]),
)
def test_the_distribution_matches_transformers(seed, **fields):
    options, rng = Options(**fields), np.random.default_rng(seed)
    logits, text = rng.normal(0, 3, 500).astype(np.float32), rng.integers(500, size=99).tolist()
    steps = [
        processors.RepetitionPenaltyLogitsProcessor(options.repetition_penalty),
        processors.TemperatureLogitsWarper(options.temperature),
        processors.TopKLogitsWarper(options.top_k or 500),
        processors.TopPLogitsWarper(options.top_p),
        processors.MinPLogitsWarper(options.min_p),
    ]
    expected = processors.LogitsProcessorList(steps)(
        torch.tensor([text]), torch.tensor(logits[None])
    )
    actual = distribution(penalise(logits, np.arange(500), text, 50, options), options)
    np.testing.assert_allclose(actual, expected[0].softmax(-1), atol=2e-5)


def test_presence_and_frequency_count_only_the_answer():
    options = Options(presence_penalty=0.5, frequency_penalty=0.25)
    tokens = np.array([9, 7, 8, 1])
    penalised = penalise(np.zeros(4, np.float32), tokens, [9, 9, 7, 8, 7], 2, options)
    assert penalised.tolist() == [0, -1, -0.75, 0]


def test_a_tiny_temperature_is_greedy():
    logits = np.array([1, 30, 29.999], np.float32)
    assert distribution(logits, Options(temperature=1e-300)).tolist() == [0, 1, 0]


def test_noise_depends_only_on_seed_position_and_token():
    noise = Rng(5).gumbel_factors(7, 101)
    assert Rng(5).gumbel_factors(7, 10).tolist() == noise[:10].tolist()
    assert not np.isin(Rng(5).gumbel_factors(8, 101), noise).any()
    assert not np.isin(Rng(6).gumbel_factors(7, 101), noise).any()


def p_value(model, **options):
    options |= {"raw": True, "max_tokens": 4, **SAMPLING}
    answers = [model.generate(PROMPT, seed=n, **options).token_ids for n in range(2000)]
    return fit(tiny.byte_tokenizer().encode(PROMPT).ids, answers)


@pytest.mark.parametrize("verify", ["mss", "coupled", "naive"])
@pytest.mark.parametrize(
    "drafters", [("overconfident",), ("partly right", "overconfident")], ids=len
)
def test_samples_from_a_real_graph_follow_the_target(bundles, drafters, verify):
    model = load(bundles("fp32", *drafters), threads=1)
    assert p_value(model, tree="3,2", verify=verify) > 0.001


@pytest.mark.parametrize("make_trials", traps.WRONG)
def test_that_test_fails_for_each_known_fault(bundles, monkeypatch, make_trials):
    traps.install(monkeypatch, make_trials)
    model = load(bundles("fp32", "overconfident"), threads=1)
    assert p_value(model, tree="3,2", verify="mss") < 0.001


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.8, "seed": 1},
        {"temperature": 1.3, "seed": -2, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3},
        {"presence_penalty": 0.5, "frequency_penalty": 1.0},
    ],
)
def test_a_seed_gives_the_same_tokens_with_any_tree_and_drafter(bundles, bundle, options):
    def answer(path, tree, threads):
        return load(path, threads=threads).generate(PROMPT, max_tokens=120, tree=tree, **options)

    expected = answer(bundles("int8"), "off", 1).token_ids
    assert expected != load(bundle).generate(PROMPT, max_tokens=120).token_ids
    for tree in ("auto", "1,1,1,1", "3,3,3"):
        assert answer(bundle, tree, 2).token_ids == expected
    assert answer(bundle, "2,2,1", 3).stats.target_steps < 110


def test_the_same_seed_gives_the_same_tokens_among_other_requests(bundle):
    alone = load(bundle).generate(PROMPT, temperature=1, seed=3, max_tokens=40).text
    model = load(bundle)  # one that knew the answer would write it in a step or two
    streams = [
        model.stream(PROMPT, temperature=1, seed=seed, max_tokens=40) for seed in (3, 4, None)
    ]
    for _ in range(5):
        for stream in streams:
            next(stream)
    assert [stream.result().text == alone for stream in streams] == [True, False, False]


def test_without_a_seed_samples_differ(bundle):
    model = load(bundle)
    assert len({model.generate(PROMPT, temperature=1, max_tokens=30).text for _ in range(5)}) == 5


@pytest.mark.parametrize("verify", ["mss", "coupled"])
def test_a_perfect_drafter_is_always_accepted(bundles, verify):
    model = load(bundles("fp32", "perfect"))
    result = model.generate(PROMPT, max_tokens=41, tree="1,1,1", verify=verify, seed=0, **SAMPLING)
    assert result.stats.target_steps == 11
