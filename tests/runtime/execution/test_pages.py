"""Prefix sharing, on a cache that stores in each slot the whole text that it stands for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specc.runtime import SpeccError
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import ExtraKey, KvSequence
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import CacheOptions

# Runs of one token, so that texts often share whole pages, and equal pages follow unequal ones.
texts = st.lists(
    st.tuples(st.integers(0, 1), st.sampled_from([1, 31, 32, 64])), min_size=1, max_size=4
).map(lambda runs: [token for token, length in runs for _ in range(length)])


def write(pool, text, memory=None, keys=()):
    sequence = KvSequence(pool, extra_keys=[ExtraKey(*key) for key in keys])
    sequence.match_prefix(text)
    found = sequence.prefix_len
    if not sequence.reserve(len(text)):
        sequence.close()
        return None
    segment = sequence.extend_chain(text[found:], 0)
    if memory is not None:
        memory |= {s: text[: p + 1] for s, p in zip(segment.slots, segment.positions, strict=True)}
    sequence.cache_full_pages(text)
    return sequence, segment.pages, found


@given(st.lists(st.tuples(st.integers(0, 3), texts), max_size=16), st.sampled_from([0, 3, 14]))
def test_every_text_sees_its_own_tokens_and_no_page_is_lost(turns, max_cached):
    pool, memory, live = PagePool(14, max_cached), {}, {}
    for place, text in turns:
        if place in live:
            live.pop(place)[1].close()
        if written := write(pool, text, memory):
            live[place] = (text, *written[:2])
        for own, _, pages in live.values():
            slots = [pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(len(own))]
            assert [memory[slot] for slot in slots] == [own[: i + 1] for i in range(len(own))]
        assert pool.in_use == len({page for _, _, pages in live.values() for page in pages})
        assert pool.in_use + pool.cached + pool.free == pool.pages
        assert pool.cached <= max_cached


@pytest.mark.parametrize(("length", "found"), [(32, 0), (33, 32), (96, 64), (97, 96), (200, 96)])
def test_full_pages_are_shared_but_never_the_last_token(length, found):
    pool = PagePool(20, max_cached=20)
    write(pool, list(range(100)))
    assert write(pool, list(range(length)))[2] == found


@pytest.mark.parametrize(
    ("keys", "found"),
    [
        ([(40, b"ab"), (96, b"c")], 128),
        ([(40, b"ab"), (96, b"d")], 96),
        ([(40, b"ab")], 96),
        ([(41, b"ab"), (96, b"c")], 32),
        ([(40, b"a"), (40, b"b"), (96, b"c")], 32),
        ([(31, b""), (40, b"ab"), (96, b"c")], 0),
        ([], 32),
    ],
)
def test_pages_are_shared_up_to_the_first_extra_key_that_differs(keys, found):
    pool = PagePool(20, max_cached=20)
    write(pool, [0] * 130, keys=[(40, b"ab"), (96, b"c")])
    assert write(pool, [0] * 130, keys=keys)[2] == found


def test_the_longest_unused_text_is_evicted_first_and_from_its_end():
    pool, old, new = PagePool(8, max_cached=8), [0] * 97, [1] * 97
    for text in (old, new, [2] * 97):
        write(pool, text)[0].close()
    assert write(pool, old[:65])[2] == 32


@pytest.mark.parametrize("tokens", [0, 31, -1, 2**40, 64.0, "64", True])
def test_a_bad_cache_size_is_refused(tokens):
    with pytest.raises(SpeccError, match="cache_tokens must be from 32"):
        CacheOptions(tokens)
