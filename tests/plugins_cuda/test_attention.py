"""Tree attention against its NumPy reference, and against itself in other trees and batches."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from specc.runtime import SpeccError
from specc.runtime.bundle.contract import ATTENTION_INDICES
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cuda.buckets import padded
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import PAGE_SIZE
from support.bundles import random_tree, scattered_pool
from support.kernels import cuda, reference

PAGES = 40
TOLERANCES = {np.float16: 4e-3, bfloat16: 3e-2}
# With one multiprocessor a block merges its own splits. With many, they go through memory.
both_ways = pytest.mark.parametrize(
    "machine",
    ["host, whole", "host, split", pytest.param("gpu", marks=pytest.mark.gpu)],
    indirect=True,
)


class Layer:
    """The kernel and the reference, side by side. Nothing unwritten may reach an output."""

    def __init__(
        self,
        machine,
        heads=2,
        kv_heads=1,
        head_size=64,
        dtype=np.float16,
        rotary=64,
        window=0,
        softcap=0,
        int8=False,
        pages=PAGES,
        sinks=None,
    ):
        self.machine, self.dtype, self.int8 = machine, dtype, int8
        self.sinks = sinks
        self.rng = np.random.default_rng(heads)
        self.pool = scattered_pool(self.rng, pages)
        self.widths = (heads + 2 * kv_heads) * head_size, rotary
        shape = (pages, kv_heads, 2, PAGE_SIZE, head_size + 4 * int8)
        self.kv_pages = np.full(shape, -1, np.int8) if int8 else np.full(shape, np.nan, dtype)
        self.attributes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size}
        self.attributes |= {"window": window, "softcap": softcap, "scale": head_size**-0.5}
        self.attributes["outputs"] = heads * head_size
        self.reference = reference.TreeAttention(
            heads,
            kv_heads,
            head_size,
            PAGE_SIZE,
            np.int8 if int8 else dtype,
            window,
            softcap,
            sinks,
        )

    def text(self, length):
        """A sequence whose prefix is written straight into both caches."""
        text = KvSequence(self.pool)
        _, kv_heads, _, _, head_size = self.kv_pages.shape
        for slot in text.extend_chain([0] * length, 0).slots:
            entry = self.rng.standard_normal((2, kv_heads, head_size)).astype(self.dtype)
            self.reference.cache[slot] = entry.astype(np.float64)
            self.kv_pages[slot // PAGE_SIZE, :, :, slot % PAGE_SIZE] = entry.swapaxes(0, 1)
        return text

    def attend(self, batch, qkv, rotary, name="TreeAttention"):
        indices = [np.array(getattr(batch, name), np.int32) for name in ATTENTION_INDICES]
        inputs = [qkv, rotary, self.kv_pages, *indices, self.sinks]
        output, self.kv_pages = self.machine(cuda.run_node, name, inputs, self.attributes, [2])
        return output

    def run(self, batch):
        qkv = self.rng.standard_normal((len(batch.slots), self.widths[0])).astype(self.dtype)
        rotary = self.rng.uniform(-1, 1, (len(qkv), self.widths[1])).astype(np.float32)
        return self.attend(batch, qkv, rotary).astype(np.float64), qkv.astype(np.float64), rotary

    def compare(self, batch):
        output, qkv, rotary = self.run(batch)
        moves = [move for move in batch.moves if move[0] >= 0]
        expected = self.reference(qkv, rotary, replace(batch, moves=moves))
        # A value halfway between two of int8's levels may fall either way.
        tolerance = TOLERANCES[self.dtype] + 0.03 * self.int8
        np.testing.assert_allclose(output, expected, atol=tolerance, equal_nan=False)
        if self.int8:
            assert np.abs(output - expected).mean() < TOLERANCES[self.dtype] / 8
            return
        by_slot = self.kv_pages.transpose(0, 3, 2, 1, 4).reshape(self.pool.pages * PAGE_SIZE, -1)
        expected_cache = np.full(by_slot.shape, np.nan)
        for slot, entry in self.reference.cache.items():
            expected_cache[slot] = entry.ravel()
        np.testing.assert_allclose(
            by_slot.astype(np.float64), expected_cache, rtol=TOLERANCES[self.dtype], atol=1e-6
        )

    def step(self, texts, sizes, arrange=lambda batch: batch):
        trees = [random_tree(self.rng, nodes, 99) for nodes in sizes]
        pairs = list(zip(texts, trees, strict=True))
        self.compare(arrange(Batch.pack([t.extend(n.tokens, n.parents, 0) for t, n in pairs])))
        for text, tree in pairs:
            text.commit(tree.path_to(len(tree) - 1))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "dtype", "rotary"),
    [
        (1, 1, 128, np.float16, 128),
        (6, 2, 64, bfloat16, 64),
        (2, 1, 128, bfloat16, 32),
        (2, 2, 64, np.float16, 0),
        (1, 1, 96, np.float16, 96),
        (1, 1, 256, bfloat16, 256),
        (1, 1, 16, np.float16, 6),
    ],
)
def test_matches_the_reference_over_several_steps(
    machine, heads, kv_heads, head_size, dtype, rotary
):
    """The trees' sizes reach each shape of block, and go past the largest."""
    layer = Layer(machine, heads, kv_heads, head_size, dtype, rotary)
    texts = [layer.text(length) for length in (0, PAGE_SIZE, 2 * PAGE_SIZE + 7)]
    for sizes in ((1, 1, 1), (9, 20, 3), (45, 2, 70)):
        layer.step(texts, sizes)
    for nodes in (20, 70, 5):
        layer.step(texts[2:], [nodes])


@both_ways
@pytest.mark.parametrize("prefix", [31, 32, 33, 64, 191, 253, 256, 700, 766])
def test_a_prefix_may_end_anywhere_in_a_page(machine, prefix):
    layer = Layer(machine)
    text = layer.text(prefix)
    layer.step([text], [6])
    layer.step([text], [1])


@both_ways
@pytest.mark.parametrize("window", [1, 3, 40, 64, 150, 2**31 - 1])
def test_a_window_counts_positions_on_each_node_s_own_path(machine, window):
    layer = Layer(machine, window=window)
    texts = [layer.text(length) for length in (2, 300)]
    layer.step(texts, (40, 9))
    layer.compare(Batch.pack([texts[1].extend_chain([0] * 70, 0)]))


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_grouped_heads_fill_whole_blocks_in_a_batch(machine, head_size):
    """The last sequence fills only a part of its block."""
    layer = Layer(machine, heads=4, head_size=head_size, window=150)
    texts = [layer.text(length) for length in (200, 65, 3)]
    layer.step(texts, (32, 37, 9))


@pytest.mark.parametrize(
    "sizes",
    [
        {"heads": 3, "head_size": 512, "rotary": 128},
        {"heads": 20, "head_size": 32, "rotary": 32},
        {"softcap": 0.7},
        {"int8": True},
        {"int8": True, "head_size": 144, "dtype": bfloat16},
    ],
    ids=str,
)
def test_wide_heads_large_groups_caps_and_the_int8_cache(machine, sizes):
    layer = Layer(machine, **sizes)
    text = layer.text(0)
    layer.compare(Batch.pack([text.extend_chain([0] * 27, 0)]))
    for nodes in (9, 2):
        layer.step([text], [nodes])


def test_shared_attention_reads_a_cache_and_leaves_it_alone(machine):
    layer = Layer(machine)
    text = layer.text(40)
    layer.step([text], [5])
    batch = Batch.pack([text.extend([0] * 3, [-1, 0, 0], 0)])
    assert len(batch.moves)
    written, qkv, rotary = layer.run(batch)
    before = layer.kv_pages.tobytes()
    shared = layer.attend(batch, qkv[:, :128].astype(np.float16), rotary, "SharedAttention")
    assert (shared == written).all() and layer.kv_pages.tobytes() == before


@both_ways
@pytest.mark.parametrize(
    ("prefix", "sizes"),
    [
        (745, {"heads": 4}),
        (500, {"window": 270, "softcap": 3, "dtype": bfloat16}),
        (240, {"heads": 1, "head_size": 512}),
        (0, {"int8": True}),
        (8690, {"heads": 1, "pages": 290}),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_in_a_tree_in_a_chunk_and_alone(machine, prefix, sizes):
    """The path crosses a tile's end and a split's, and lies far from its place in the tree."""
    rng, path = np.random.default_rng(0), range(26 if prefix < 1000 else 18)
    layers = [Layer(machine, **sizes) for _ in range(3)]
    qkv = rng.standard_normal((99, layers[0].widths[0])).astype(layers[0].dtype)
    rotary = rng.uniform(-1, 1, (99, 64)).astype(np.float32)

    def run(layer, *segments):
        batch = Batch.pack(segments)
        return layer.attend(batch, qkv[batch.input_ids], rotary[batch.input_ids])

    in_chunk, alone, in_tree = (layer.text(prefix) for layer in layers)
    expected = run(layers[0], in_chunk.extend_chain(path, 0))
    for first, end in ((0, 1), (1, len(path) - 2), (len(path) - 2, len(path) - 1)):
        found = run(layers[1], alone.extend_chain(path[first:end], 0))
        assert found.tobytes() == expected[first:end].tobytes()
    # Each node of the path comes after a decoy, and another sequence comes first.
    tokens = [0, *(token for node in path[1:] for token in (50 + node, node))]
    parents = [-1, *(2 * node - 2 for node in path[1:] for _ in range(2))]
    other = layers[2].text(0).extend_chain([98] * 3, 0)
    found = run(layers[2], other, in_tree.extend(tokens, parents, 0))
    assert np.isfinite(expected).all() and found[3::2].tobytes() == expected.tobytes()


def test_a_tree_may_grow_a_level_a_call(machine):
    layer = Layer(machine)
    text = layer.text(50)
    parents = [-1]
    for _ in range(4):  # the mask gets wider than the call, and than a word
        first = text.tail_len
        layer.compare(Batch.pack([text.extend([0] * len(parents), parents, 0)]))
        parents = layer.rng.integers(first, text.tail_len, 24).tolist()


def test_a_bucket_s_padding_has_no_effect(machine):
    layer = Layer(machine)
    texts = [layer.text(length) for length in (3, 70, 32)]
    for _ in range(2):
        layer.step(texts, (7, 1, 9), lambda batch: padded(batch, PAGES))


def test_a_dead_row_inside_a_sequence_is_zero(machine):
    layer = Layer(machine)
    batch = Batch.pack([layer.text(9).extend([0] * 2, [-1, 0], 0)])
    layer.compare(replace(batch, slots=[batch.slots[0], -1], tree_mask=np.int32([[1], [0]])))


def test_moves_take_effect_in_order(machine):
    """More than the kernel makes at once, with chains, swaps and overwritten destinations."""
    layer = Layer(machine)
    batch = Batch.pack([layer.text(24).extend([0], [-1], 0)])
    slots = batch.page_table[0, 0] * PAGE_SIZE + layer.rng.integers(24, size=(90, 2))
    slots[70:, 1] += 8  # the new row's slot is among these, and its write comes last
    layer.compare(replace(batch, moves=slots))


def test_a_bad_index_reaches_no_other_memory(machine):
    """The sanitisers are the judges here. trtexec feeds a plan such noise."""
    layer = Layer(machine)
    good = Batch.pack([layer.text(40).extend([0] * 4, [-1, 0, 0, 1], 0) for _ in range(2)])
    good = replace(good, moves=np.zeros((5, 2), np.int32))
    extremes = [-(2**31), -2, -1, 0, 1, 7, PAGES, PAGES * PAGE_SIZE, 2**31 - 1]
    for name in ATTENTION_INDICES * 2:
        noise = layer.rng.choice(extremes, getattr(good, name).shape)
        layer.run(replace(good, **{name: noise}))
    afterwards = Layer(machine)
    afterwards.step([afterwards.text(3)], [2])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"head_size": 72}, "head_size must be a multiple of 16, up to 512"),
        ({"rotary": 23}, "an even width"),
    ],
)
def test_a_size_that_the_kernel_lacks_is_refused(machine, sizes, message):
    layer = Layer(machine, **sizes)
    with pytest.raises(SpeccError, match=message):
        layer.step([layer.text(1)], [1])


@pytest.mark.parametrize("bidirectional", [0, 1])
def test_sinks_and_a_bidirectional_layer_match_the_reference(machine, bidirectional):
    layer = Layer(machine, heads=4, kv_heads=2, sinks=np.float16([-99, 0, 5, 99]))
    layer.attributes["bidirectional"] = bidirectional
    batch = Batch.pack(
        [layer.text(n).extend_chain([0] * rows, 0) for n, rows in [(70, 40), (1, 3)]]
    )
    output, qkv, rotary = layer.run(batch)
    seen = reference.as_bidirectional(batch) if bidirectional else batch
    expected = layer.reference(qkv, rotary, seen)
    np.testing.assert_allclose(output, expected, atol=TOLERANCES[np.float16], equal_nan=False)
