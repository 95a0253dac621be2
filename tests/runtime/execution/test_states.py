"""Recurrent states keep the scheduler's promises: sharing, preemption and budgets lose nothing."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.base import ZERO_STATE
from specc.runtime.engines.memory import Needs, fit
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import CacheOptions, Options
from support import tiny
from support.answers import TEXT, answer, assert_theirs, open_scheduler
from support.bundles import path_to, random_tree

SIZES = {"max_position_embeddings": 1000}


class TextEngine:
    """A state is the text that it has taken in, so a wrong one shows exactly."""

    def __init__(self):
        self.states, self.tail = {}, {}

    def run(self, segment):
        stack, texts = {ZERO_STATE: []}, {}
        for row, entry, source, destination in segment.updates:
            token = segment.tokens[row] if row >= 0 else self.tail[entry]
            self.tail[entry] = token
            texts[row] = [*(self.states if source >= 0 else stack)[source], token]
            (self.states if destination >= 0 else stack)[destination] = texts[row]
        return [texts[row] for row in range(len(segment.tokens))]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 999)), min_size=20, max_size=60))
def test_each_row_has_taken_in_exactly_its_own_text(steps):
    pool, engine, live = PagePool(48, 48, recurrent=True), TextEngine(), {}
    ended = [TEXT[:150]]
    for which, seed in steps:
        rng = np.random.default_rng(seed)
        if which not in live:
            earlier = ended[rng.integers(len(ended))]
            live[which] = KvSequence(pool), [*earlier[: rng.integers(1, 200)], seed % 2]
            live[which][0].match_prefix(live[which][1])
        sequence, text = live[which]
        if seed % 7 == 0 or len(text) > 300:
            sequence.close()
            ended.append(live.pop(which)[1])
        elif (start := sequence.prefix_len) < len(text):
            chunk = text[start : start + rng.integers(1, 128)]
            found = engine.run(sequence.extend_chain(chunk, 0))
            assert found == [text[: start + row + 1] for row in range(len(chunk))]
            sequence.cache_full_pages(text)
        else:
            tree = random_tree(rng, rng.integers(1, 40), 2)
            found = engine.run(sequence.extend(tree.tokens, tree.parents, 0))
            assert found == [text + path_to(tree, node) for node in range(len(tree))]
            sequence.cache_full_pages(text)
            sequence.commit(tree.path_to(node := int(np.argmax(tree.depths))))
            text += path_to(tree, node)
    for sequence, _ in live.values():
        sequence.close()
    pools = pool.state_pools
    assert pools.own.in_use == pools.snapshots.in_use == pools.tail.in_use == 0


def test_the_stack_is_no_deeper_than_the_trees_forks():
    def levels(parents):
        segment = KvSequence(PagePool(64, recurrent=True)).extend([0] * len(parents), parents, 0)
        return len({update.destination for update in segment.updates})

    assert levels(range(-1, 99)) == 1
    assert levels([-1, *[0] * 99]) == 2
    assert levels([(node - 1) // 2 for node in range(127)]) == 7


@cache
def alone(path, prompt, max_tokens):
    return answer(open_scheduler(path, prefix_sharing=False), [prompt], max_tokens, "off")[1][0]


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize(
    "family",
    [
        *("qwen3_5_text", "qwen3_5_moe_text", "qwen4_text", "qwen4_moe_text", "lfm2_moe", "lfm3"),
        *(
            "granitemoehybrid mamba",
            "nemotron_h moe",
            "gemma4_text",
            "gemma4_unified_text",
            "gpt_oss",
        ),
    ],
)
def test_trees_shared_prefixes_and_preemption_give_their_logits(family_bundles, family, backend):
    path, model = family_bundles(family, backend), tiny.family_model(family)
    scheduler = open_scheduler(path, tokens=200, tree_nodes=32)
    prompts = [(*TEXT[:length], length % 3) for length in (40, 41, 38, 70, 44)]
    requests, entries = answer(scheduler, prompts, 110 if backend == "onnxruntime" else 100)
    assert scheduler.preemptions and any(request.cached_tokens for request in requests)
    for request, own in zip(requests, entries, strict=True):
        assert_theirs(model, request, own, 2e-3)
    if backend == "onnxruntime":
        assert entries == [alone(path, prompt, 110) for prompt in prompts]


@pytest.fixture(scope="module")
def path(family_bundles):
    return family_bundles("qwen3_5_text", "onnxruntime", "int8", **SIZES)


def cached_tokens(scheduler, path, prompt, max_tokens=5):
    (request,), (entries,) = answer(scheduler, [prompt], max_tokens)
    assert entries == alone(path, tuple(prompt), max_tokens)
    return request.cached_tokens, request.tokens


def test_a_chats_next_turn_starts_from_a_snapshot(path):
    scheduler = open_scheduler(path)
    _, first_turn = cached_tokens(scheduler, path, TEXT[:290], 150)
    assert scheduler.target.pool.state_pools.snapshots.cached == 3
    assert cached_tokens(scheduler, path, [*first_turn, 1, 2])[0] == 416
    # A template may drop the answer's thinking, and the prompt's last tokens with it.
    assert cached_tokens(scheduler, path, [*TEXT[:290], 1, 2])[0] == 288
    assert cached_tokens(scheduler, path, [*TEXT[:285], 1, 2])[0] == 256


def test_a_common_start_gets_a_snapshot_once_two_prompts_have_parted_there(path):
    scheduler = open_scheduler(path)
    prompts = [[*TEXT[:100], *[number] * 100] for number in range(3)]
    assert [cached_tokens(scheduler, path, prompt)[0] for prompt in prompts] == [0, 0, 96]


def test_without_prefix_sharing_no_snapshot_is_taken(path):
    scheduler = open_scheduler(path, prefix_sharing=False)
    assert [cached_tokens(scheduler, path, TEXT[:99], 40)[0] for _ in range(2)] == [0, 0]
    assert scheduler.target.pool.state_pools.snapshots.peak == 0


def test_more_requests_and_nodes_than_there_is_room_for_wait_and_shrink(path):
    scheduler, prompts = open_scheduler(path), [(number,) * 9 for number in range(9)]
    _, entries = answer(scheduler, prompts, 30, tree="6,6,2")
    assert entries == [alone(path, prompt, 30) for prompt in prompts]
    pools = scheduler.target.pool.state_pools
    assert pools.own.peak == pools.own.pages == 6 and pools.tail.peak > 0.8 * pools.tail.pages
    assert not scheduler.preemptions


def test_a_request_that_is_cancelled_at_any_step_harms_no_later_one(path):
    scheduler, prompt = open_scheduler(path), TEXT[: 3 * PAGE_SIZE - 4]
    for steps in range(1, 8):
        scheduler.add(request := scheduler.request(prompt, Options(tree="2,2,1")))
        for _ in range(steps):
            scheduler.step()
        scheduler.remove(request)
        assert cached_tokens(scheduler, path, [*request.tokens, 7])[0] >= 2 * PAGE_SIZE


def test_states_count_in_a_memory_budget(path):
    target = Manifest.read(path).target
    needs, pages = Needs([target], 10**6, CacheOptions(512)), CacheOptions(512).pages(0)
    # Four sequences and four snapshots, and 128 entries: of 192 channels, and of 4 heads.
    states = 4 * (8 * (4 * 192 + 4 * 16 * 32) + 128 * (192 + 4 * (16 + 32 + 2)))
    assert needs.cache_bytes(needs.cache) == states + pages * PAGE_SIZE * target.kv_bytes_per_token
    with pytest.raises(SpeccError, match="too small"):
        fit(Needs([target], 10**6, needs.cache, 10**6 + states), 0)

    budgeted = load(path, memory_budget="20GB").generate("Hello", max_tokens=40)
    assert budgeted.token_ids == load(path).generate("Hello", max_tokens=40).token_ids
