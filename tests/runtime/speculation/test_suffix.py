"""What requests learn from earlier ones, and from whom they may."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specc.runtime import SpeccError, load
from specc.runtime.options import CacheOptions, Options
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.suffix import SuffixDrafter, SuffixIndex
from support.exactness.tables import steps_of, table_scheduler

sequences = st.lists(st.integers(0, 2), min_size=1, max_size=60)
VOCAB = 200
ANSWER = np.random.default_rng(0).permutation(VOCAB)


@given(st.lists(sequences, max_size=5), sequences, st.sampled_from([2, 40, 1000]))
def test_the_longest_and_latest_matches_are_found_within_the_bound(earlier, tokens, capacity):
    index = SuffixIndex(capacity)
    for sequence in earlier:
        index.add(sequence)
    kept = [None, *(token for sequence in earlier for token in (*sequence, None))][-capacity:]
    kept[0] = None
    lengths = {
        end: length
        for end in range(len(kept))
        for length in range(1, min(end, len(tokens), 32) + 1)
        if kept[end - length : end] == tokens[-length:]
    }
    expected = sorted(((length, end) for end, length in lengths.items()), reverse=True)
    assert index.matches(tokens) == expected[:32]
    assert len(index.tokens) <= capacity


def test_chances_are_counted_and_grow_along_a_run():
    index = SuffixIndex()
    for ending in ([4, 5], [4, 5], [6, 7], []):
        index.add([1, 2, 3, *ending])
    drafter, draft = SuffixDrafter(index), Draft([9, 1, 2, 3])
    (first,) = drafter.guess(draft, [0], 4)
    assert [(guess.token, guess.chance) for guess in first] == [(4, 2 / 5), (6, 1 / 5)]
    index.add([8] * 99)  # as another request that ends during the step
    (second,), (other,) = drafter.guess(draft, draft.add(0, "suffix", first), 4)
    assert (second.token, other.token) == (5, 7) and second.chance > other.chance > 0.5


def answer_twice(cache, salts):
    """Who won the second answer's tokens, and its steps. No request repeats itself."""
    scheduler = table_scheduler(lambda _, at: np.eye(VOCAB)[ANSWER[at]], [], cache=cache)
    for salt in salts:
        request = scheduler.request([0], Options(max_tokens=60, cache_salt=salt))
        steps = [step for _, step in steps_of(scheduler, [request])]
    assert request.tokens[1:] == ANSWER[:60].tolist()
    return {winner for step in steps for winner in step.winners}, len(steps)


@pytest.mark.parametrize("salts", [(None, None), ("a", "a"), ("a", "b", "a")], ids=str)
def test_a_repeated_answer_comes_in_long_runs(salts):
    winners, steps = answer_twice(CacheOptions(), salts)
    assert "suffix" in winners and steps < 12


@pytest.mark.parametrize(
    ("sharing", "salts"),
    [(False, (None, None)), (False, "aa"), (True, "ab"), (True, (None, "a")), (True, ("a", None))],
    ids=str,
)
def test_nothing_is_learnt_from_another_tenant_or_without_sharing(sharing, salts):
    cache = CacheOptions(prefix_sharing=sharing)
    assert answer_twice(cache, salts) == answer_twice(cache, salts[1:])


def test_pages_are_shared_only_within_a_salt_and_the_tokens_stay_the_same(bundle):
    model, prompt = (
        load(bundle),
        "A prompt that is long enough to fill two pages of the cache, and more.",
    )
    salts = [None, "a", "\ud800", "a", None]
    results = [model.generate(prompt, max_tokens=40, cache_salt=salt) for salt in salts]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 0, 64, 64]
    expected = load(bundle).generate(prompt, max_tokens=40, tree="off").token_ids
    assert all(result.token_ids == expected for result in results)


@pytest.mark.parametrize("salt", ["", "x" * 1025, 7, b"a"])
def test_a_bad_salt_is_refused(salt):
    with pytest.raises(SpeccError, match="cache_salt must be a string of 1 to 1,024 characters"):
        Options(cache_salt=salt)
