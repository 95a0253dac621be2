"""Sampling under a real grammar, against its distribution as worked out by hand."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare
from tokenizers import Tokenizer, decoders, models

from specc.runtime.options import Options
from specc.runtime.speculation import guide, verifiers
from specc.runtime.speculation.shapes import growth
from specc.runtime.text.grammar.compiling import GrammarCompiler
from specc.runtime.text.grammar.matcher import Grammar
from specc.runtime.text.grammar.writing import answer_grammar
from specc.runtime.text.parsing.formats import CALL_FORMATS
from specc.runtime.text.vocabulary import Vocabulary
from support.exactness.tables import enumerate_outcomes, steps_of, table_scheduler

LETTERS, END = "abc", 3
# By the token before. The drafter likes what the grammar forbids.
P = np.array([[0.2, 0.3, 0.4, 0.1], [0.5, 0.1, 0.2, 0.2], [0.2, 0.4, 0.1, 0.3], [0.25] * 4])
Q = np.array([[0.6, 0.2, 0.1, 0.1], [0.1, 0.5, 0.0, 0.4], [0.3, 0.1, 0.5, 0.1], [0.25] * 4])
PROMPT = [0, 1, 1, 0, 2, 2, 1]
ANSWERS = ["ab", "aba", "abc", "acab", "acb", "acbb"]


def expected():
    """At each token, p is cut to what could still become an answer."""
    shares = {}
    for answer in ANSWERS:
        shares[answer], before = 1.0, PROMPT[-1]
        for place, token in enumerate([*map(LETTERS.index, answer), END]):
            rests = [other[place:] for other in ANSWERS if other.startswith(answer[:place])]
            allowed = {LETTERS.index(rest[0]) if rest else END for rest in rests}
            shares[answer] *= P[before, token] / P[before, [*allowed]].sum()
            before = token
    return shares


@pytest.fixture(scope="module")
def sample():
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["</s>"])
    grammars = GrammarCompiler(Vocabulary(tokenizer), END + 1, [END])
    grammar = Grammar(answer_grammar(Options(choice=ANSWERS), CALL_FORMATS["hermes"], None))
    grammars.compile([grammar]).result()

    def run(lengths, **settings):
        scheduler = table_scheduler(lambda token, _: P[token], [lambda token, _: Q[token]])
        bound = guide.Guide(END + 1, [END], 0, grammars.matcher(grammar))
        options = Options(choice=ANSWERS, **{"temperature": 1} | settings)
        tokens = []
        for _, step in steps_of(scheduler, [scheduler.request(PROMPT, options, bound)]):
            tokens += step.tokens
            lengths.add(len(step.tokens))
            if tokens[-1] == END:
                return tokenizer.decode(tokens)
        raise AssertionError("it did not end")

    return run


@pytest.fixture(autouse=True)
def countable(monkeypatch):
    monkeypatch.setattr(growth, "_CHILDREN", 2)
    monkeypatch.setattr(guide, "MASK_SECONDS", float("inf"))


@pytest.mark.parametrize("verify", ["mss", "naive"])
@pytest.mark.parametrize("tree", ["1,1,1", "2,1", "2,2", "auto"])
def test_every_outcome_has_its_exact_share(sample, monkeypatch, tree, verify):
    lengths = set()

    def run(rng):
        monkeypatch.setattr(verifiers, "Rng", lambda seed: rng)
        return sample(lengths, tree=tree, verify=verify)

    assert dict(enumerate_outcomes(run)) == pytest.approx(expected(), abs=1e-6)
    assert max(lengths) >= 3


def test_coupled_samples_fit_and_no_tree_changes_them(sample):
    """Its noise is continuous, so its outcomes cannot be listed."""
    answers = [sample(set(), tree="2,2", seed=seed) for seed in range(1500)]
    assert answers[:100] == [sample(set(), tree="off", seed=seed) for seed in range(100)]
    seen, shares = Counter(answers), expected()
    assert chisquare([seen[a] for a in ANSWERS], [1500 * shares[a] for a in ANSWERS]).pvalue > 0.01


@pytest.mark.parametrize("tree", ["off", "2,2", "auto"])
def test_greedy_takes_the_best_token_that_is_allowed(sample, tree):
    assert sample(set(), tree=tree, temperature=0) == "acb"
