"""Perplexity and KL divergence, as the tools take them."""

import re

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy
from tokenizers.processors import TemplateProcessing

from specc.tools.bench import perplexity
from specc.tools.bench.compare.quality import WINDOW, Passage
from specc.tools.prompts.files import PromptLine
from support import tiny
from support.reports import printed


def test_kl_divergence_is_taken_from_the_reference_and_ignores_an_offset():
    reference, logits = np.random.default_rng(0).normal(0, 3, (2, 5, 300)).astype(np.float32)
    expected = entropy(softmax(reference, axis=1), softmax(logits, axis=1), axis=1)
    assert perplexity.kl_divergence(reference, logits + 900) == pytest.approx(expected, rel=1e-4)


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
