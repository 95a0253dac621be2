import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import Manifest
from specc.tools.bench.perplexity import logits_of
from support import tiny
from support.bundles import open_target, open_with_scheduler, with_text

PROMPT = "The quick brown fox"
TREES = ["off", "auto", "1", "1,1,1,1,1,1", "2,2,1", "4,4,4,2"]


@cache
def reference(prompt=PROMPT, count=60):
    return tiny.greedy(tiny.tiny_model(), tiny.byte_tokenizer().encode(prompt).ids, count)


def generate(model, tree, prompt=PROMPT, max_tokens=60):
    return model.generate(prompt, raw=True, tree=tree, max_tokens=max_tokens)


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize(
    "drafter", ["perfect", "partly right", "always wrong", "short context", "padded"]
)
def test_any_drafter_and_tree_give_the_tokens_of_transformers(bundles, drafter, tree):
    result = generate(load(bundles("fp32", drafter)), tree)
    assert (result.token_ids, result.finish_reason) == (reference(), "length")


@pytest.mark.parametrize("tree", ["auto", "2,2,1"])
@pytest.mark.parametrize("drafters", [(), ("partly right", "always wrong", "another")], ids=len)
def test_so_do_no_drafters_and_several(bundles, drafters, tree):
    assert generate(load(bundles("fp32", *drafters)), tree).token_ids == reference()


def test_so_does_an_int4_drafter(bundles):
    result = generate(load(bundles("fp32", "perfect", draft_weights="int4")), "2,2,1")
    assert result.token_ids == reference()
    assert result.stats.target_steps < 35


def test_an_int8_cache_gives_one_answer_for_every_tree_in_half_the_memory(bundles):
    halved, whole = (bundles("fp32", "partly right", kv=kv, head_dim=64) for kv in ("int8", "fp16"))
    model = load(halved)
    answers = [model.generate(PROMPT, max_tokens=60, tree=tree, logprobs=1) for tree in TREES]
    assert all(answer.logprobs == answers[0].logprobs for answer in answers)

    tokens = tiny.byte_tokenizer().encode(PROMPT * 4).ids
    exact = tiny.tiny_model(head_dim=64)(torch.tensor([tokens])).logits[0]
    ours = torch.from_numpy(logits_of(open_target(halved), tokens))
    assert 0 < ours.dist(exact) < 0.03 * exact.norm()
    for ours, theirs in zip(*(Manifest.read(path).models for path in (halved, whole)), strict=True):
        assert ours.kv_bytes_per_token == theirs.kv_bytes_per_token * 68 // 128


def test_merged_drafters_beat_one_and_share_the_credit(bundles):
    def stats(*drafters):
        return generate(load(bundles("fp32", *drafters)), "1,1,1", max_tokens=150).stats

    merged = stats("partly right", "always wrong", "another")
    assert merged.target_steps < stats("partly right").target_steps
    won = [drafter.won for drafter in merged.drafters.values()]
    assert won[0] > 0 and won[1] == 0 and won[2] > 0
    assert sum(won) == merged.new_tokens - merged.target_steps
    assert merged.drafted_nodes < sum(drafter.proposed for drafter in merged.drafters.values())


def test_a_fixed_tree_counts_against_one_budget_for_all_drafters(bundles):
    with pytest.raises(SpeccError, match="from 3 drafters has more than 512 nodes"):
        generate(load(bundles("fp32", "partly right", "always wrong", "another")), "6,6,6")


@pytest.mark.parametrize("tree", ["off", "1,1,1,1,1,1"])
@pytest.mark.parametrize("place", range(4))
def test_a_stop_string_is_cut_and_never_streamed(bundles, tree, place):
    model = load(bundles("fp32", "perfect"))
    whole = generate(model, "off", max_tokens=150)
    stop = re.findall("[ -~]{2,}", whole.text[1:])[place]  # ASCII, so a token a character
    decoy = whole.text[:2] + "\0never"
    stream = model.stream(PROMPT, raw=True, tree=tree, stop=[decoy, stop])
    streamed, result = "".join(stream), stream.result()
    assert streamed == result.text == whole.text[: whole.text.index(stop)]
    assert result.finish_reason == "stop"
    assert tiny.byte_tokenizer().decode(result.token_ids) == result.text


def test_text_that_only_began_a_stop_string_is_released_at_the_end(bundle):
    model = load(bundle)
    text = model.generate(PROMPT, max_tokens=20).text
    stream = model.stream(PROMPT, max_tokens=20, stop=text[-3:] + "\0never")
    assert ("".join(stream), stream.result().finish_reason) == (text, "length")


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_k": 5, "presence_penalty": 1}])
def test_logprobs_are_the_targets_own_up_to_the_context_limit(bundles, sampling):
    prompt = (PROMPT * 20)[: tiny.CONTEXT - 25]
    model = load(bundles("fp32", "partly right"))
    result = model.generate(prompt, raw=True, tree="2,2,1", logprobs=3, **sampling)
    text = tiny.byte_tokenizer().encode(prompt).ids + result.token_ids[:-1]
    expected = tiny.tiny_model()(torch.tensor([text])).logits[0, -26:].log_softmax(-1)
    assert [entry.token_id for entry in result.logprobs] == result.token_ids
    for entry, row in zip(result.logprobs, expected, strict=True):
        assert entry.logprob == pytest.approx(float(row[entry.token_id]), abs=1e-3)
        assert entry.top_logprobs == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
        assert entry.top_logprobs == pytest.approx(row[entry.top_token_ids].tolist(), abs=1e-3)


def test_steps_show_how_good_the_drafter_is(bundles):
    def steps(drafter, tree):
        return generate(load(bundles("fp32", drafter)), tree, max_tokens=61).stats.target_steps

    assert steps("perfect", "off") == steps("always wrong", "2,2,1") == 61
    assert steps("perfect", "2,2,1") == 1 + 60 // 4
    assert 16 < steps("partly right", "3,3,3") < steps("partly right", "1,1,1") < 61
    assert 16 < steps("short context", "2,2,1") < 61


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_int8_output_is_the_same_for_every_tree_and_thread_count(bundles, bundle, threads):
    expected = generate(load(bundles("int8"), threads=1), "off", max_tokens=150)
    model = load(bundle, threads=threads)
    for tree in TREES:
        result = generate(model, tree, max_tokens=150)
        assert (result.token_ids, result.text) == (expected.token_ids, expected.text)


def test_a_target_may_write_tokens_that_its_drafter_lacks(checkpoint, tmp_path):
    target = tiny.tiny_model(vocab_size=512)
    source = tiny.save(target, tmp_path / "wide")
    compile_bundle(source, tmp_path / "out", drafts=[checkpoint], weights="fp32")
    tokens = generate(load(tmp_path / "out"), "2,2,1").token_ids
    assert tokens == tiny.greedy(target, tiny.byte_tokenizer().encode(PROMPT).ids, 60)
    assert max(tokens) >= tiny.VOCAB_SIZE


@pytest.mark.parametrize("max_tokens", range(1, 10))
def test_max_tokens_is_exact_under_a_deep_tree(bundles, max_tokens):
    result = generate(load(bundles("fp32", "perfect")), "1,1,1,1,1,1", max_tokens=max_tokens)
    assert (result.token_ids, result.stats.new_tokens) == (reference()[:max_tokens], max_tokens)


@pytest.mark.parametrize("place", [0, 1, 3, 6])
def test_an_end_token_inside_an_accepted_path_stops_there(bundles, tmp_path, place):
    end = reference()[place]
    assert end not in reference()[:place]
    path = with_text(bundles("fp32", "perfect"), tmp_path / "copy", stop_token_ids=[end])
    model, scheduler = open_with_scheduler(path)
    result = generate(model, "1,1,1,1,1,1")
    assert (result.token_ids, result.finish_reason) == (reference()[:place], "stop")
    assert scheduler.target.pool.in_use == 0


def test_an_end_token_that_only_the_drafter_proposes_stops_nothing(bundles, tmp_path):
    text = tiny.byte_tokenizer().encode(PROMPT).ids + reference()[:1]
    (proposed,) = tiny.greedy(tiny.scaled(tiny.tiny_model(), -1), text, 1)
    path = with_text(bundles("fp32", "always wrong"), tmp_path / "copy", stop_token_ids=[proposed])
    assert generate(load(path), "2,2,1", max_tokens=5).token_ids == reference()[:5]


@pytest.mark.parametrize("room", [0, 1, 2, 9])
@pytest.mark.parametrize("tree", ["off", "auto", "4,4,4,2"])
def test_the_last_position_of_the_context_is_usable(bundles, tree, room):
    prompt = (PROMPT * 20)[: tiny.CONTEXT - room]  # longer than a chunk of prefill
    result = generate(load(bundles("fp32", "perfect")), tree, prompt)
    assert (result.token_ids, result.finish_reason) == (reference(prompt, room + 1), "length")


def test_a_stream_joins_to_the_result(bundle):
    model = load(bundle)
    stream = model.stream([{"role": "user", "content": "Hello"}], max_tokens=80)
    pieces = list(stream)
    assert len(pieces) > 5
    assert "".join(pieces) == stream.result().text == model.generate("Hello", max_tokens=80).text


def test_threads_may_share_a_model(bundle):
    model, prompts = load(bundle), [f"{PROMPT} {n}" for n in range(8)]
    expected = [generate(model, "off", prompt).token_ids for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda p: generate(model, "auto", p).token_ids, prompts)) == expected


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty; give from 1 to 200 tokens"),
        (" \n", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        ("x" * 201, {"raw": True}, "has 201 tokens, and the context holds 200"),
        ("x" * 10**6, {}, "has 1,000,000 characters"),
        ("\udcff", {}, "not valid Unicode"),
        (b"bytes", {}, "a prompt is a string, token ids, or a list of messages"),
        ([{"role": "user"}], {}, "role and content are strings"),
        ([{"role": "user", "content": "x"}], {"raw": True}, "messages need the chat template"),
        ("x", {"temperature": float("nan")}, "temperature must be"),
        ("x", {"temperature": "1"}, "temperature must be"),
        ("x", {"top_p": 1.01}, "top_p must be"),
        ("x", {"top_k": -1}, "top_k must be"),
        ("x", {"seed": 1.5}, "seed must be"),
        ("x", {"logprobs": 21}, "logprobs must be from 0 to 20"),
        ("x", {"repetition_penalty": 0}, "repetition_penalty must be"),
        ("x", {"verify": "greedy"}, "verify must be one of"),
        ("x", {"stop": ["a", ""]}, "a stop string is empty"),
        ("x", {"stop": [1]}, "stop must be a string"),
        ("x", {"tree": "1," * (4 << 20)}, "tree has more than 4,096 characters"),
        ("x", {"tree": [2, 2]}, "is malformed"),
        ("x", {"stop": ["a"] * 10**6}, "up to 64 strings"),
        ("x", {"max_tokens": -1}, "max_tokens must be"),
        ("x", {"max_tokens": 2.5}, "max_tokens must be"),
    ],
    ids=lambda value: str(value).encode("ascii", "replace").decode()[:20],
)
def test_bad_requests_are_refused_before_any_work(bundle, prompt, options, message):
    with pytest.raises(SpeccError, match=message):
        load(bundle).stream(prompt, **options)
