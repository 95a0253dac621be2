"""Requests with images: the cache, the drafters, their neighbours, and what is refused."""

import json
import shutil
import threading

import pytest
from transformers import AutoModelForCausalLM

from specc.compiler import compile as compile_bundle
from specc.runtime import SpeccError, load
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.errors import PromptTooLongError
from specc.runtime.execution import prompt_images
from specc.runtime.model import Model
from specc.runtime.options import Options
from specc.tools.inspect.describe import describe, format_description
from support import seeing, tiny
from support.bundles import open_service, open_with_scheduler
from support.exactness.tables import steps_of
from support.files import heads
from support.pictures import asking, picture, png

CAT, DOG = png(150, 61), png(150, 61, seed=1)
ASKED = {"max_tokens": 4, "logprobs": 0, "ignore_eos": True}


def request_for(service, scheduler, prompt, **options):
    options = Options(**options)
    encoded = service.encoder.tokenize(service.encoder.render(prompt, options))
    return scheduler.request(encoded.tokens, options, encoded=encoded)


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_the_cache_knows_a_picture_by_its_content(seeing_bundles, family):
    path = seeing_bundles(family)[0]
    model, scheduler = open_with_scheduler(path)
    fresh, encoder = load(path, prefix_sharing=False), scheduler.target.encoder

    def ask(*parts, **options):
        before, chat = encoder.passes, [asking(*parts)]
        result = model.generate(chat, **ASKED, **options)
        assert result.logprobs == fresh.generate(chat, **ASKED).logprobs
        return encoder.passes - before, result.stats.cached_tokens

    tiles = {"idefics3": 3, "gemma3": 1}[family]
    assert ask(CAT, "What?") == (tiles, 0)
    assert ask(bytearray(CAT), "Why?") == (0, 32)
    assert ask(DOG, "What?") == (tiles, 0)
    assert ask("Moved: ", CAT) == (0, 0)
    assert ask(CAT, "What?", cache_salt="another") == (tiles, 0)


def test_a_server_shares_a_picture_only_with_the_chat_that_sent_it(seeing_bundle):
    service, scheduler = open_service(seeing_bundle, shared_cache=False)
    model, encoder, chat = Model(service), scheduler.target.encoder, [asking(CAT, "What?")]
    answer = {"role": "assistant", "content": model.generate(chat, **ASKED).text}
    assert model.generate([*chat, answer, asking("Why?")], **ASKED).stats.cached_tokens
    assert encoder.passes == 3
    assert not model.generate(chat, **ASKED).stats.cached_tokens
    assert encoder.passes == 6


def test_a_neighbour_decodes_while_one_tile_is_encoded(seeing_bundles, monkeypatch):
    """With no time at all for a slice, the encoder stops before each of its matmuls."""
    service, scheduler = open_service(seeing_bundles("gemma3")[0])
    monkeypatch.setattr(prompt_images, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(prompt_images, "_MOST_OVERRUN", 0)
    monkeypatch.setattr(scheduler.target.costs, "seconds", lambda rows: 1e-12 * rows)
    engine, pauses = scheduler.target.encoder.open(), []
    pausing = engine.pausing
    monkeypatch.setattr(
        engine, "pausing", lambda pause: pausing(lambda: (pauses.append(text.written), pause()))
    )
    text = request_for(service, scheduler, "Hello", max_tokens=500, tree="off")
    image = request_for(service, scheduler, [asking(CAT)], max_tokens=1)
    scheduler.add(text)
    scheduler.add(image)
    while not image.finished:
        scheduler.step()
    assert len({*pauses}) == len(pauses) > 8


def test_a_cancelled_request_leaves_the_encoder_free(seeing_bundle, monkeypatch):
    service, scheduler = open_service(seeing_bundle)
    monkeypatch.setattr(prompt_images, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(prompt_images, "_MOST_OVERRUN", 0)
    scheduler.add(request := request_for(service, scheduler, [asking(CAT)]))

    def encoding():
        return [own for own in threading.enumerate() if own.name == "specc encoder"]

    while not (threads := encoding()):
        scheduler.step()
    for _ in range(3):
        scheduler.step()
    scheduler.remove(request)
    threads[0].join(60)
    assert not (encoding() or scheduler.target.encoder.passes)
    chat = [asking(CAT)]
    assert (
        Model(service).generate(chat, **ASKED).logprobs
        == load(seeing_bundle).generate(chat, **ASKED).logprobs
    )


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_preempted_request_goes_on_as_if_alone(seeing_bundles, family):
    path, chat = seeing_bundles(family)[0], [asking("a" * 20, CAT, "?")]
    service, scheduler = open_service(path, tokens=512, prefix_sharing=False)
    requests = [request_for(service, scheduler, chat, max_tokens=300, tree="2") for _ in range(6)]
    assert [*steps_of(scheduler, requests)] and scheduler.preemptions
    assert len({tuple(request.tokens) for request in requests}) == 1


def test_a_draft_model_reads_only_the_text(seeing_bundle):
    service, scheduler = open_service(seeing_bundle)
    engine, read = scheduler.drafters[0].engine, []
    run = engine.run
    engine.run = lambda batch: (read.extend(batch.input_ids.tolist()), run(batch))[1]
    result = Model(service).generate([asking("See ", CAT, " and ", DOG)], **ASKED, tree="2,1")
    assert result.stats.drafted_nodes and read
    tokens = Model(service).tokenize([asking("See ", CAT, " and ", DOG)])
    image = scheduler.target.encoder.spec.token_id
    assert image in tokens and image not in read[: tokens.index(image) + 9]


def test_text_never_opens_the_encoder_and_no_vision_leaves_it_out(seeing_bundles, tmp_path):
    path, source, _ = seeing_bundles("gemma3")
    model, scheduler = open_with_scheduler(path)
    blind = compile_bundle(source, tmp_path / "blind", weights="fp32", no_vision=True)
    spelled = "What is <boi><image>?"
    assert (
        model.generate(spelled, **ASKED).logprobs == load(blind).generate(spelled, **ASKED).logprobs
    )
    assert scheduler.target.encoder._engine is None
    assert "vision encoder: 2 layers, fp32" in format_description(describe(Bundle(path)))
    manifest = Manifest.read(blind)
    assert not (manifest.encoder or manifest.target.contract.given_inputs)
    assert not (blind / "vision").exists()
    with pytest.raises(SpeccError, match="cannot see images"):
        load(blind).generate([asking(CAT)])


def test_a_users_text_cannot_stand_for_an_image(seeing_bundle):
    model = load(seeing_bundle)
    image = model._service.encoder._vision.token_id
    assert model.tokenize([asking(CAT, "<image><image>")]).count(image) == 27
    assert model.tokenize([asking("a", "b")]) == model.tokenize("ab")
    chat = [asking("Go"), asking(CAT, "It is", role="assistant")]
    assert model.tokenize(chat, continue_final_message=True)[-5:] == model.tokenize(
        "It is", raw=True
    )


def test_what_does_not_fit_is_refused(seeing_bundles, seeing_bundle):
    model = load(seeing_bundle)
    with pytest.raises(SpeccError, match="at most 32 images"):
        model.generate([asking(*[CAT] * 33)])
    with pytest.raises(PromptTooLongError, match="the prompt's images take"):
        model.generate([asking(*[CAT] * 32)])
    with pytest.raises(SpeccError, match="has the type text, image or image_url"):
        model.generate([{"role": "user", "content": [{"type": "audio"}]}])
    with pytest.raises(SpeccError, match="over 200 times the other"):
        load(seeing_bundles("qwen3_5")[0]).generate([asking(picture(402, 2))])
    with pytest.raises(SpeccError, match="memory budget leaves no room"):
        load(seeing_bundle, memory_budget="20GB").generate([asking(CAT)])
    assert model.generate([asking(picture(3000, 1))], **ASKED).token_ids


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("preprocessor_config.json", {"do_normalize": False}, "other patches"),
        ("processor_config.json", {"image_seq_len": 8}, "other tokens"),
        ("preprocessor_config.json", None, "its processor does not load"),
    ],
)
def test_a_model_whose_processor_differs_takes_only_text(
    seeing_bundles, tmp_path, file, change, cause
):
    source, notes = shutil.copytree(seeing_bundles("idefics3")[1], tmp_path / "source"), []
    if change:
        (source / file).write_text(json.dumps(json.loads((source / file).read_text()) | change))
    else:
        (source / file).unlink()
    bundle = compile_bundle(source, tmp_path / "bundle", weights="fp32", progress=notes.append)
    assert any("will take no images" in note and cause in note for note in notes)
    assert Manifest.read(bundle).encoder is None


@pytest.mark.parametrize("name", ["eagle3.1 speculators", "dflash"])
def test_a_draft_head_drafts_after_an_image_and_tells_pictures_apart(tmp_path, monkeypatch, name):
    theirs = seeing.save("idefics3", source := tmp_path / "source", num_hidden_layers=8)
    text_model = AutoModelForCausalLM.from_config(theirs.config.text_config)
    text_model.set_input_embeddings(theirs.get_input_embeddings())
    monkeypatch.setattr(tiny, "VOCAB_SIZE", size := text_model.config.vocab_size)
    monkeypatch.setitem(
        heads.CONFIGS[name].get("transformer_layer_config", heads.CONFIGS[name]), "vocab_size", size
    )
    head = heads.save_head(name, tmp_path / "head", text_model)
    model, scheduler = open_with_scheduler(compile_bundle(source, tmp_path / "out", draft=head))
    cached = []
    for image in (CAT, CAT, DOG):
        results = [model.generate([asking(image)], **ASKED, tree=tree) for tree in ("2,1", "off")]
        assert results[0].stats.drafted_nodes and results[0].logprobs == results[1].logprobs
        cached.append(scheduler.drafters[0].pool.cached)
    assert 0 < cached[0] == cached[1] < cached[2]
