from dataclasses import replace

import numpy as np
import pytest

from specc.runtime.engines.base import Batch
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import PAGE_SIZE
from support.bundles import random_tree, scattered_pool
from support.kernels import reference
from support.kernels.operators import run_operator

PAGES = 24
INDICES = ("slots", "tree_mask", "row_starts", "prefix_lens", "page_table", "moves")


class Layer:
    def __init__(self, cpu, heads=2, kv_heads=1, head_size=16, dtype=np.float32, window=0, cap=0):
        self.cpu, self.sinks = cpu, None
        self.sizes = {
            "heads": heads,
            "kv_heads": kv_heads,
            "head_size": head_size,
            "window": window,
            "softcap": float(cap),
        }
        self.width = (heads + 2 * kv_heads) * head_size
        # Nothing that was never written may reach an output. Four bytes of -1 are a NaN too.
        fill, width = (-1, head_size + 4) if dtype is np.int8 else (np.nan, head_size)
        self.kv_pages = np.full((PAGES, kv_heads, 2, PAGE_SIZE, width), fill, dtype)

    def __call__(self, qkv, rotary, batch, in_place=None):
        inputs = {"qkv": qkv, "rotary": rotary, "kv_pages": self.kv_pages}
        inputs |= {name: np.array(getattr(batch, name), np.int32) for name in INDICES}
        inputs["sinks"] = self.sinks
        attributes = self.sizes | {"scale": self.sizes["head_size"] ** -0.5}
        in_place = self.kv_pages if in_place is None else in_place
        if qkv.shape[1] == self.sizes["heads"] * self.sizes["head_size"]:
            return run_operator(self.cpu, "SharedAttention", inputs, attributes)
        return run_operator(self.cpu, "TreeAttention", inputs, attributes, {"kv_pages": in_place})


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 3e-3), (np.int8, 3e-3)]
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "rotary_size", "window", "cap"),
    [
        (2, 2, 64, 64, 0, 0),
        (9, 3, 16, 16, 0, 0),
        (4, 1, 80, 32, 37, 0),
        (1, 1, 128, 0, 3, 0),
        (2, 1, 32, 32, 0, 1.5),
    ],
)
def test_matches_the_reference_over_several_steps(
    cpu, dtype, tolerance, heads, kv_heads, head_size, rotary_size, window, cap
):
    rng = np.random.default_rng(heads)
    layer = Layer(cpu, heads, kv_heads, head_size, dtype, window, cap)
    expected = reference.TreeAttention(heads, kv_heads, head_size, PAGE_SIZE, dtype, window, cap)

    def compare(segments):
        batch = Batch.pack(segments)
        qkv = rng.standard_normal((len(batch.slots), layer.width), np.float32)
        rotary = rng.uniform(-1, 1, (len(qkv), rotary_size)).astype(np.float32)
        actual = layer(qkv, rotary, batch)
        np.testing.assert_allclose(actual, expected(qkv, rotary, batch), atol=tolerance)
        # Another layer with the same queries reads the same cache.
        assert layer(qkv[:, : heads * head_size], rotary, batch).tobytes() == actual.tobytes()

    pool = scattered_pool(rng, PAGES)
    texts = {length: KvSequence(pool) for length in (1, PAGE_SIZE, 2 * PAGE_SIZE + 7)}
    compare([text.extend_chain([0] * length, 0) for length, text in texts.items()])
    for nodes in (1, 9, 70, 5):
        trees = {text: random_tree(rng, nodes, 99) for text in texts.values()}
        compare([text.extend(tree.tokens, tree.parents, 0) for text, tree in trees.items()])
        for text, tree in trees.items():
            path = [len(tree) - 1]
            while path[0]:
                path.insert(0, tree.parents[path[0]])
            text.commit(path)


@pytest.mark.parametrize(
    ("dtype", "window"),
    [(np.float32, 0), (np.float16, 0), (np.float16, 21), (np.int8, 0), (np.int8, 21)],
)
def test_a_row_does_not_depend_on_where_the_prefix_ends(cpu, cpus, dtype, window):
    rng = np.random.default_rng(0)
    qkv, rotary = rng.standard_normal((75, 64), np.float32), np.ones((75, 16), np.float32)
    whole = Batch.pack([KvSequence(PagePool(PAGES)).extend_chain([0] * 75, 0)])
    expected = Layer(cpu, dtype=dtype, window=window)(qkv, rotary, whole)

    for prefix, threads in [(1, 1), (31, 3), (48, 5), (74, 2)]:
        layer = Layer(cpus(cpu.instruction_set, threads), dtype=dtype, window=window)
        text = KvSequence(scattered_pool(rng, PAGES))
        layer(qkv[:prefix], rotary[:prefix], Batch.pack([text.extend_chain([0] * prefix, 0)]))
        # The even rows are decoys, each a sibling of the real row after it.
        rows = np.arange(prefix, 75).repeat(2)
        parents = [row // 2 * 2 - 1 for row in range(len(rows))]
        mixed = qkv[rows] * np.resize(np.float32([-1, 1]), len(rows))[:, None]
        actual = layer(mixed, rotary[rows], Batch.pack([text.extend(rows, parents, 0)]))
        assert actual[1::2].tobytes() == expected[prefix:].tobytes()


def test_halves_are_rounded_and_read_as_numpy_does(cpu):
    """A row that sees only itself returns its own value."""
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.resize([*halves, *-ties, *np.nextafter(ties, 0), 1e-9, 7e4], (256, 512))
    values = values.astype(np.float32)
    batch = Batch.pack([KvSequence(PagePool(PAGES)).extend([0] * 256, [-1] * 256, 0)])
    qkv = np.concatenate([np.zeros((256, 1024), np.float32), values], axis=1)
    output = Layer(cpu, 1, 1, 512, np.float16)(qkv, np.zeros((256, 0), np.float32), batch)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(output, values.astype(np.float16))


def test_an_int8_cache_holds_zeros_and_passes_a_nan_on(cpu):
    batch = Batch.pack([KvSequence(PagePool(PAGES)).extend([0, 0], [-1, -1], 0)])
    qkv = np.zeros((2, 48), np.float32)
    qkv[1, 35] = np.nan
    output = Layer(cpu, 1, 1, 16, np.int8)(qkv, np.zeros((2, 0), np.float32), batch)
    assert not output[0].any()
    assert np.isnan(output[1]).all()


def two_rows():
    batch = Batch.pack([KvSequence(PagePool(PAGES)).extend_chain([0, 0], 0)])
    return np.ones((2, 64), np.float32), np.ones((2, 16), np.float32), batch


def test_a_dead_row_writes_nothing(cpu):
    layer, (qkv, rotary, batch) = Layer(cpu), two_rows()
    output = layer(qkv, rotary, replace(batch, slots=[0, -1], tree_mask=[[1], [0]]))
    assert output.tolist() == [[1] * 32, [0] * 32]
    assert np.isfinite(layer.kv_pages).sum() == 2 * 16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slots": [0, PAGES * PAGE_SIZE]}, "slot 768 is outside the cache"),
        ({"slots": [0, -2]}, "slot -2 is outside the cache"),
        ({"slots": [0]}, "slots has size 1"),
        ({"moves": [[0, PAGES * PAGE_SIZE]]}, "moves names slot 768"),
        ({"moves": [[-1, 0]]}, "moves names slot -1"),
        ({"moves": [[0, 1, 2]]}, "moves has size 3"),
        ({"page_table": [[PAGES]]}, "page 24 is outside the cache"),
        ({"page_table": [[-1]]}, "page -1 is outside the cache"),
        ({"page_table": [[0], [0]]}, "page_table has size 2"),
        ({"prefix_lens": [PAGE_SIZE - 1]}, "needs 2 pages"),
        ({"prefix_lens": [2**31 - 1]}, "needs 67108865 pages"),
        ({"prefix_lens": [-1]}, "prefix_lens holds -1"),
        ({"tree_mask": [[1, 0], [1, 1]]}, "needs 2 pages"),
        ({"tree_mask": [[1], [0]]}, "row 1 has an empty tree_mask"),
        ({"tree_mask": [[1]]}, "tree_mask has size 1"),
        ({"row_starts": [0, 3]}, "row_starts must rise"),
        ({"row_starts": [0, -1]}, "row_starts must rise"),
        ({"row_starts": [1, 2]}, "row_starts must begin with 0"),
        ({"row_starts": [0]}, "row_starts has size 1"),
    ],
)
def test_refuses_a_bad_index_before_writing(cpus, changes, message):
    layer, (qkv, rotary, batch) = Layer(cpus("portable")), two_rows()
    with pytest.raises(Exception, match=message):
        layer(qkv, rotary, replace(batch, **changes))
    assert np.isnan(layer.kv_pages).all()


def test_refuses_a_cache_that_is_not_bound_in_place(cpus):
    layer = Layer(cpus("portable"))
    with pytest.raises(Exception, match="bind its input and output to one buffer"):
        layer(*two_rows(), in_place=layer.kv_pages.copy())


def test_refuses_an_int8_cache_with_no_room_for_its_scales(cpus):
    layer = Layer(cpus("portable"))
    layer.kv_pages = np.zeros(layer.kv_pages.shape, np.int8)
    with pytest.raises(Exception, match="kv_pages has size 16 on axis 4, not 20"):
        layer(*two_rows())


@pytest.mark.parametrize("bidirectional", [0, 1])
def test_sinks_and_a_bidirectional_layer_match_the_reference(cpu, bidirectional):
    rng, layer = np.random.default_rng(0), Layer(cpu, heads=4, kv_heads=2)
    layer.sinks, layer.sizes["bidirectional"] = np.float32([-99, 0, 3, 99]), bidirectional
    expected = reference.TreeAttention(4, 2, 16, PAGE_SIZE, np.float32, sinks=layer.sinks)
    pool = scattered_pool(rng, PAGES)
    batch = Batch.pack([KvSequence(pool).extend_chain([0] * length, 0) for length in (40, 3)])
    qkv, rotary = (rng.standard_normal((43, width), np.float32) for width in (layer.width, 16))
    seen = reference.as_bidirectional(batch) if bidirectional else batch
    np.testing.assert_allclose(layer(qkv, rotary, batch), expected(qkv, rotary, seen), atol=2e-5)
