"""Perplexity and KL divergence, as the tools take them."""

import re

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy
from tokenizers.processors import TemplateProcessing

from specc.tools import perplexity
from specc.tools.bench.perplexity import kl_divergence
from specc.tools.compare.quality import WINDOW, Passage
from specc.tools.prompts.rows import PromptLine
from support import tiny
from support.reports import printed


def test_kl_divergence_is_taken_from_the_reference_and_ignores_an_offset():
    reference, logits = np.random.default_rng(0).normal(0, 3, (2, 5, 300)).astype(np.float32)
    expected = entropy(softmax(reference, axis=1), softmax(logits, axis=1), axis=1)
    assert kl_divergence(reference, logits + 900) == pytest.approx(expected, rel=1e-4)


def test_each_bundle_is_compared_with_the_first_where_their_tokens_agree(bundles, tmp_path):
    (prompts := tmp_path / "p.jsonl").write_text(
        '{"category": "qa", "prompt": "Why is the sky blue?"}\n'
        '{"category": "qa", "prompt": "Why is the grass green, and the snow white?"}'
    )
    rivals = [bundles(weights) for weights in ("fp32", "int8", "fp32")]
    rivals.append(bundles("int8", max_position_embeddings=32))  # it sees less of the second text
    first, int8, same, shorter = printed(perplexity.main, prompts, "qa", *rivals).splitlines()
    assert same == f"{first}, KL 0.00000"
    assert 0 < float(re.search(r"KL (.*)", int8)[1]) < 0.02
    assert shorter.endswith("over 50 tokens")


def test_every_window_opens_with_the_start_token_if_there_is_one():
    tokenizer, lines = tiny.byte_tokenizer(), [PromptLine("A tale of two trees. " * 30)]
    tokens = tokenizer.encode(lines[0].prompt).ids
    assert Passage.of(lines, tokenizer, 8).windows == [tokens[:WINDOW], tokens[WINDOW:][:WINDOW]]

    start = tokenizer.token_to_id("<s>")
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", start)])
    assert Passage.of(lines, tokenizer, 8).windows == [
        [start, *tokens[offset:][: WINDOW - 1]] for offset in (0, WINDOW)
    ]


def test_a_runtime_is_not_charged_for_the_tail_that_llama_cpp_does_not_save(tmp_path):
    exact = np.full((2, 3, 50_000), -30, np.float32)
    exact[..., :2] = 0
    np.save(tmp_path / "exact.npy", exact)
    passage = Passage("", [], tmp_path / "exact.npy")
    saved = np.maximum(exact, -16)
    assert kl_divergence(exact[0], saved[0]).mean() > 0.002  # more than Q8_0's own
    assert passage.divergence(saved) == 0

    saved[..., 1] = -np.log(3)  # even odds have become three to one
    assert passage.divergence(saved) == pytest.approx(entropy([1, 1], [3, 1]), rel=0.01)
