"""Against transformers, on a published model. SPECC_TEST_MODEL names another one."""

import os
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer

from specc.compiler.bundling import compile_bundle
from specc.compiler.sources.opening import open_source
from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import Manifest
from specc.tools.bench.perplexity import logits_of, open_with_texts, perplexity
from support.bundles import open_target, path_to, random_tree, tree_logits
from support.kernels.q4_0 import logits_in_q4_0

MODEL = os.environ.get("SPECC_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    [{"role": "user", "content": "Why is the sky blue?"}],
    [{"role": "user", "content": "Summarise this:\n" + topics["truth"]}],
    [
        {"role": "system", "content": "Réponds en français, avec des émojis 🎉."},
        {"role": "user", "content": "Bonjour"},
        {"role": "assistant", "content": "Salut ! 👋"},
        {"role": "user", "content": "Merci, au revoir."},
    ],
]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    for weights in ("fp32", "int8"):
        compile_bundle(MODEL, folder / weights, drafts=[DRAFTER], weights=weights)
    return folder


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)


@pytest.mark.parametrize("chat", CHATS)
def test_fp32_greedy_tokens_equal_transformers(compiled, reference, tokenizer, chat):
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    written = reference.generate(**prompt, max_new_tokens=48, do_sample=False)[0, length:].tolist()
    expected = [token for token in written if token != tokenizer.eos_token_id]
    model = load(compiled / "fp32")
    for tree in ("off", "2,2,1", "auto"):
        result = model.generate(chat, max_tokens=48, tree=tree)
        assert (result.stats.prompt_tokens, result.token_ids) == (length, expected)
        assert result.text == tokenizer.decode(expected).rstrip("\ufffd")
        assert result.finish_reason == ("length" if expected == written else "stop")


def test_each_node_of_a_random_tree_matches_transformers(compiled, reference, tokenizer):
    prefix = tokenizer.encode(topics["truth"])[:28]
    tree = random_tree(np.random.default_rng(0), 40, tokenizer.vocab_size)
    for node, logits in enumerate(tree_logits(open_target(compiled / "fp32"), prefix, tree)):
        expected = reference(torch.tensor([prefix + path_to(tree, node)])).logits[0, -1]
        np.testing.assert_allclose(logits, expected, atol=2e-3)


def test_int8_output_is_the_same_for_every_tree_and_thread_count(compiled):
    answers = {
        tuple(
            load(compiled / "int8", threads=n).generate(CHATS[1], max_tokens=64, tree=t).token_ids
        )
        for n, t in [(1, "off"), (2, "off"), (2, "auto"), (1, "2,2,1"), (3, "1,1,5,1,1,1,1,1")]
    }
    assert len(answers) == 1


def bundle_perplexity(path, texts, max_tokens):
    target, openings = open_with_texts(path, texts, max_tokens)
    return perplexity(lambda tokens: logits_of(target, tokens), openings)


def test_int8_perplexity_is_within_one_percent(compiled, reference, tokenizer):
    texts = [text for _, text in sorted(topics.items()) if len(text) > 2000][:16]
    exact, quantised = (bundle_perplexity(compiled / w, texts, 256)[0] for w in ("fp32", "int8"))
    assert abs(quantised / exact - 1) < 0.01

    tokens = torch.tensor([tokenizer.encode(texts[0])[:200]])
    expected = float(reference(tokens, labels=tokens).loss.exp())
    assert bundle_perplexity(compiled / "fp32", texts[:1], 200)[0] == pytest.approx(expected, 1e-4)


def test_int4_is_closer_to_fp32_than_q4_0(tmp_path, reference, tokenizer):
    def divergence(logits):
        return float(kl_div(logits.log_softmax(1), exact, reduction="batchmean", log_target=True))

    tokens = tokenizer.encode(topics["exceptions"])[:400]
    exact = reference(torch.tensor([tokens])).logits[0].log_softmax(1)
    compile_bundle(MODEL, tmp_path, weights="int4")
    ours = torch.from_numpy(logits_of(open_target(tmp_path), tokens))
    assert divergence(ours) < 0.7 * divergence(logits_in_q4_0(reference, tokens))


def test_gpt2_with_distilgpt2_writes_the_tokens_of_transformers(tmp_path):
    name, prompt = "openai-community/gpt2", "The history of the Roman Empire begins"
    compile_bundle(name, tmp_path, drafts=["distilbert/distilgpt2"], weights="fp32")
    tokens = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    written = AutoModelForCausalLM.from_pretrained(name).generate(**tokens, max_new_tokens=48)
    result = load(tmp_path).generate(prompt, max_tokens=48, tree="2,2,1")
    assert result.token_ids == written[0, -48:].tolist()
    assert result.stats.target_steps < 24


def test_the_manifest_records_the_commit_and_a_revision_pins_it(compiled):
    manifest = Manifest.read(compiled / "fp32")
    assert re.fullmatch("[0-9a-f]{40}", manifest.target.revision)
    assert (
        open_source(MODEL, revision=manifest.target.revision).revision == manifest.target.revision
    )
    with pytest.raises(SpeccError, match=r"no-such-branch|fetching it|does not show it"):
        open_source(MODEL, revision="no-such-branch")
