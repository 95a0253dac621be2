import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specc.runtime import SpeccError
from specc.runtime.engines.base import Batch
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import Options
from specc.runtime.speculation.tree import ROOT, TokenTree
from support.bundles import path_to

paths = st.lists(st.lists(st.integers(0, 3), max_size=8), max_size=20)


def tree_of(paths, root=9):
    tree = TokenTree(root)
    for path in paths:
        node = ROOT
        for token in path:
            node = tree.add(node, token)
    return tree


def all_paths(tree):
    return [tuple(path_to(tree, node)) for node in range(len(tree))]


@given(paths)
def test_equal_prefixes_share_a_node(paths):
    prefixes = {(9, *path[:n]) for path in paths for n in range(len(path) + 1)} | {(9,)}
    assert sorted(all_paths(tree_of(paths))) == sorted(prefixes)


@given(paths, st.sets(st.integers(0, 40)))
def test_depth_first_keeps_each_subtree_together(paths, dropped):
    tree = tree_of(paths)
    cut = [path for node, path in enumerate(all_paths(tree)) if node in dropped - {ROOT}]
    ordered = [tuple(path_to(tree, n)) for n in tree.depth_first(set(range(len(tree))) - dropped)]
    assert set(ordered) == {p for p in all_paths(tree) if not any(p[: len(c)] == c for c in cut)}
    for node, path in enumerate(ordered):
        subtree = [other for other in ordered if other[: len(path)] == path]
        assert ordered[node : node + len(subtree)] == subtree


@given(st.lists(st.tuples(st.integers(0, 1), paths, st.integers(0, 999)), max_size=12))
def test_each_row_sees_exactly_its_own_text(steps):
    """Two sequences share a pool. The "cache" here stores each row's token in its slot."""
    pool, memory = PagePool(24), {}
    caches, texts = [KvSequence(pool), KvSequence(pool)], [[], []]
    for number, (which, paths, choice) in enumerate(steps):
        tree = tree_of(paths, root=100 + number)
        batch = Batch.pack([caches[which].extend(tree.tokens, tree.parents, 0)])
        for source, destination in batch.moves:
            memory[destination] = memory[source]
        memory |= dict(zip(batch.slots, batch.input_ids, strict=True))
        for node in range(len(tree)):
            prefix = batch.prefix_lens[0]
            bits = np.unpackbits(batch.tree_mask[node].view(np.uint8), bitorder="little")
            entries = [*range(prefix), *(prefix + np.flatnonzero(bits))]
            slots = [
                batch.page_table[0, e // PAGE_SIZE] * PAGE_SIZE + e % PAGE_SIZE for e in entries
            ]
            assert [memory[slot] for slot in slots] == texts[which] + path_to(tree, node)
            assert batch.positions[node] == len(entries) - 1
        accepted = path_to(tree, choice % len(tree))
        caches[which].commit(tree.follow(accepted[1:]))
        texts[which] += accepted
    for sequence in caches:
        sequence.close()
    assert pool.in_use == 0


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_a_tree_option_is_read_or_refused_by_its_size(widths):
    spelled = ", ".join(map(str, widths))
    if np.cumprod(widths).sum() <= 512:
        assert Options(tree=spelled).widths == tuple(widths)
    else:
        with pytest.raises(SpeccError, match="more than 512 nodes"):
            Options(tree=spelled)


@pytest.mark.parametrize(
    "tree", ["", "2,,1", "2,", "0", "-1", "1.5", "2x2", "²", "9" * 5000, 3, None]
)
def test_a_malformed_tree_option_is_refused(tree):
    with pytest.raises(SpeccError, match=r"is malformed|more than 4,096 characters"):
        Options(tree=tree)
