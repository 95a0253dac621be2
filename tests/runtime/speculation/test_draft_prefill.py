"""A draft model reads the prompt after the first token, in parts, and may skip its middle."""

import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.runtime import load
from specc.runtime.limits import MAX_CATCH_UP, MAX_DRAFT_PROMPT, PAGE_SIZE
from specc.runtime.options import Options
from support import tiny
from support.answers import open_scheduler
from support.exactness.tables import steps_of

CONTEXT = 3000
PROMPT = [n * n % 251 for n in range(2700)]


@pytest.fixture(scope="module")
def model():
    return tiny.tiny_model(max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    source = tiny.save(model, folder := tmp_path_factory.mktemp("long"))
    compile_bundle(source, folder / "b", drafts=[source], weights="fp32", draft_weights="fp32")
    return folder / "b"


def test_the_first_token_comes_first_and_no_step_reads_much(path):
    scheduler = open_scheduler(path)
    request = scheduler.request(PROMPT[:1200], Options(max_tokens=7, tree="1"))
    seen = [
        (request._drafters[0].cached_entries, len(step.tokens))
        for _, step in steps_of(scheduler, [request])
    ]
    assert seen[:3] == [(0, 1), (MAX_CATCH_UP, 1), (2 * MAX_CATCH_UP, 1)] and seen[3][1] == 2


def test_it_guesses_from_a_long_prompt_s_start_and_end(path, model):
    scheduler = open_scheduler(path)
    request = scheduler.request(PROMPT, Options(max_tokens=9, tree="1"))
    drafts = [step.tree().draft for _, step in steps_of(scheduler, [request]) if step.rows > 1]
    text = [*drafts[0].tokens[:PAGE_SIZE], *drafts[0].tokens[PAGE_SIZE + 768 :]]
    assert len(text) < MAX_DRAFT_PROMPT
    expected = model(torch.tensor([text])).logits[0, -1].softmax(0).max().item()
    assert drafts[0].guesses[1]["draft-0"].probability == pytest.approx(expected, rel=1e-3)


def test_its_time_is_a_part_of_decoding(path):
    loaded = load(path)
    short, long = (loaded.generate(PROMPT[:n], max_tokens=3, tree="1").stats for n in (9, 400))
    assert short.draft_prefill_seconds == 0 < long.draft_prefill_seconds < long.decode_seconds
