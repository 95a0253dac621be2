"""The same cases run on a GPU, and on the host under AddressSanitizer."""

import multiprocessing
import subprocess
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

from specc.runtime import SpeccError
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cuda.buckets import padded
from specc.runtime.engines.cuda.kernels import ATTENTION_INDICES
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import Options
from specc.runtime.speculation.sampling import Rng, distribution
from support.bundles import random_tree, scattered_pool
from support.kernels import cuda, reference

PAGES = 40
TOLERANCES = {np.float16: 4e-3, bfloat16: 3e-2}


@pytest.fixture(scope="module")
def sanitised(tmp_path_factory):
    """A process of its own, since AddressSanitizer must be the first library to load."""
    flags = ["-O1", "-g1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]
    library = cuda.build_on_stand_in(tmp_path_factory.mktemp("sanitised"), *flags)
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_PRELOAD", f"{runtime} libstdc++.so.6")
            patch.setenv("ASAN_OPTIONS", "detect_leaks=0:detect_stack_use_after_return=0")
            pool.submit(int).result()
        yield lambda *arguments: pool.submit(cuda.on_host, library, *arguments).result()


@pytest.fixture(params=["host, whole", "host, split", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request):
    if request.param == "gpu":
        return cuda.on_gpu
    return partial(request.getfixturevalue("sanitised"), 1 if "whole" in request.param else 14)


class Layer:
    """The kernel and the reference, side by side. Nothing unwritten may reach an output."""

    def __init__(
        self, machine, heads=2, kv_heads=1, head_size=64, dtype=np.float16, rotary=64, window=0
    ):
        self.machine, self.dtype = machine, dtype
        self.rng = np.random.default_rng(heads)
        self.pool = scattered_pool(self.rng, PAGES)
        self.widths = (heads + 2 * kv_heads) * head_size, rotary
        self.kv_pages = np.full((PAGES, kv_heads, 2, PAGE_SIZE, head_size), np.nan, dtype)
        self.reference = reference.TreeAttention(
            heads, kv_heads, head_size, PAGE_SIZE, dtype, window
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

    def run(self, batch):
        qkv = self.rng.standard_normal((len(batch.slots), self.widths[0])).astype(self.dtype)
        rotary = self.rng.uniform(-1, 1, (len(qkv), self.widths[1])).astype(np.float32)
        indices = {name: np.array(getattr(batch, name), np.int32) for name in ATTENTION_INDICES}
        output, self.kv_pages = self.machine(
            cuda.attend, qkv, rotary, self.kv_pages, indices, self.reference.window
        )
        return output.astype(np.float64), qkv.astype(np.float64), rotary

    def compare(self, batch):
        output, qkv, rotary = self.run(batch)
        moves = [move for move in batch.moves if move[0] >= 0]
        expected = self.reference(qkv, rotary, replace(batch, moves=moves))
        np.testing.assert_allclose(output, expected, atol=TOLERANCES[self.dtype], equal_nan=False)
        by_slot = self.kv_pages.transpose(0, 3, 2, 1, 4).reshape(PAGES * PAGE_SIZE, -1)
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


@pytest.mark.parametrize("prefix", [31, 32, 33, 63, 64, 65, 128, 191, 700])
def test_a_prefix_may_end_anywhere_in_a_page(machine, prefix):
    layer = Layer(machine)
    text = layer.text(prefix)
    layer.step([text], [6])
    layer.step([text], [1])


@pytest.mark.parametrize("window", [1, 3, 40, 64, 150, 2**31 - 1])
def test_a_window_counts_positions_on_each_node_s_own_path(machine, window):
    layer = Layer(machine, window=window)
    texts = [layer.text(length) for length in (2, 200)]
    layer.step(texts, (40, 9))
    layer.compare(Batch.pack([texts[1].extend_chain([0] * 70, 0)]))


@pytest.mark.parametrize("head_size", [64, 96, 128, 256])
def test_grouped_heads_fill_whole_blocks_in_a_batch(machine, head_size):
    """The last sequence fills only a part of its block."""
    layer = Layer(machine, heads=4, head_size=head_size, window=150)
    texts = [layer.text(length) for length in (200, 65, 3)]
    for _ in range(2):
        layer.step(texts, (32, 37, 9))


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
        ({"head_size": 80}, "head_size must be 64, 96, 128 or 256"),
        ({"rotary": 24}, "a multiple of 16"),
    ],
)
def test_a_size_that_the_kernel_lacks_is_refused(machine, sizes, message):
    layer = Layer(machine, **sizes)
    with pytest.raises(SpeccError, match=message):
        layer.step([layer.text(1)], [1])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("size", "k"), [(1, 1), (17, 17), (5000, 48)])
def test_top_k_matches_a_stable_sort(machine, dtype, size, k):
    logits = np.random.default_rng(0).normal(0, 4, (2, size + 3)).round(1).astype(dtype)
    best, floats = machine(cuda.read_scores, logits, size, k)
    np.testing.assert_array_equal(floats, logits[:, :size].astype(np.float32))
    tokens = np.argsort(-floats, kind="stable")[:, :k]
    np.testing.assert_array_equal(best["token"], tokens)
    np.testing.assert_array_equal(best["logit"], np.take_along_axis(floats, tokens, 1))
    softmax = np.exp(floats.astype(np.float64))
    softmax /= softmax.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(best["probability"], np.take_along_axis(softmax, tokens, 1), 1e-4)


def test_top_k_of_nan_is_still_distinct_tokens(machine):
    best, _ = machine(cuda.read_scores, np.full((1, 300), np.nan, np.float16), 300, 4)
    assert len(set(best["token"][0]) & set(range(300))) == 4


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("cut", [False, True], ids=["whole head", "cut head"])
def test_a_draw_gives_the_host_s_sample(machine, dtype, cut):
    truncations = [{}, {"top_k": 5}, {"top_k": 9999}, {"top_p": 0.6}, {"top_p": 1e-9}]
    truncations += [{"min_p": 0.05}, {"top_k": 40, "top_p": 0.9, "min_p": 0.01}]
    settings = [Options(temperature=1.3, **own) for own in truncations] + [
        Options(temperature=1e-30)
    ]
    rng, noise, size, vocab_size = np.random.default_rng(0), Rng(7), 1500, 262_144
    logits = rng.normal(0, 3, (len(settings), size)).round(1).astype(dtype)
    tokens = rng.choice(vocab_size, size, replace=False).astype(np.int32) if cut else None
    draws = b"".join(noise.draw(position, own) for position, own in enumerate(settings))
    best, floats = machine(cuda.read_scores, logits, size, 4, draws, tokens)
    for position, own in enumerate(settings):
        factors = noise.gumbel_factors(position, vocab_size, tokens if cut else slice(size))
        noisy = distribution(floats[position], own) * factors
        expected = np.argsort(-noisy)[: min(4, np.count_nonzero(noisy))]
        assert best["token"][position, : len(expected)].tolist() == expected.tolist()
        shares = np.sort(noisy)[:-5:-1] / noisy.sum()
        np.testing.assert_allclose(best["probability"][position], shares, 1e-3, 1e-9)


def test_rows_are_moved_in_order_and_a_bad_index_is_skipped(machine):
    rows = np.random.default_rng(0).normal(size=(5, 300)).astype(np.float32)
    pairs = np.array([[2, 1], [4, 2], [1, 0], [-1, -1], [5, 3], [3, 5]], np.int32)
    np.testing.assert_array_equal(machine(cuda.copy_rows, rows, None, pairs), rows[[2, 2, 4, 3, 4]])
    copied = machine(cuda.copy_rows, rows, -rows, pairs)
    np.testing.assert_array_equal(copied, [*rows[[1, 2, 4]], *-rows[3:]])
