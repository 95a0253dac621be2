"""Nothing in a checkpoint is ignored: the right value is what transformers gives for the folder."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from specc.compiler.bundling import compile_bundle
from specc.compiler.export import export
from specc.compiler.sources.text.text_assets import read_text_assets
from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.text.prompts import PromptEncoder
from specc.tools.bench.processes import fetch, openai_server
from specc.tools.cli.program import cli
from support import tiny
from support.files import vocabularies
from support.reports import printed
from support.services.serving import in_triton

SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.3}
NO_CONFIG = "--no-generation-config"


@pytest.fixture
def source(checkpoint, tmp_path):
    return Path(shutil.copytree(checkpoint, tmp_path / "tiny"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def compiled(source, **settings):
    compile_bundle(str(source), source.parent / "out", weights="fp32", **settings)
    return source.parent / "out"


def encode(folder, prompt):
    assets = read_text_assets(folder)
    return PromptEncoder(assets.tokenizer, assets.entry(), 99).encode(prompt, raw=True)


@pytest.mark.parametrize(
    ("change", "tied"),
    [
        (lambda w: w, False),
        (lambda w: w | {"lm_head.weight": w["model.embed_tokens.weight"].clone()}, True),
        (lambda w: {name: t for name, t in w.items() if "embed" not in name}, True),
    ],
    ids=["another head", "a copy", "only a head"],
)
def test_a_tied_config_takes_the_files_head(source, change, tied):
    edit(source / "config.json", tie_word_embeddings=True)
    edit_weights(source, change)
    theirs = AutoModelForCausalLM.from_pretrained(source)
    expected = tiny.greedy(theirs, tiny.byte_tokenizer().encode("Hi").ids, 12)
    bundle = compiled(source)
    assert load(bundle).generate("Hi", raw=True, max_tokens=12).token_ids == expected
    assert Manifest.read(bundle).target.architecture.tied_embeddings == tied


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "adapter_config.json").write_text("{}"), "whose peft_type is LORA"),
        (
            lambda f: edit_weights(f, lambda w: w | {"model.order": torch.arange(3)}),
            "holds model.order, which its config does not use",
        ),
        (
            lambda f: edit_weights(f, lambda w: w | {"norm.weight": torch.ones(48)}),
            "norm.weight twice",
        ),
        (lambda f: edit(f / "config.json", is_causal=False), "is_causal=False"),
        (lambda f: edit(f / "config.json", transformers_weights="x"), "transformers_weights"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(source, spoil, message):
    spoil(source)
    with pytest.raises(SpeccError, match=message):
        compiled(source)


def test_a_token_that_only_the_tokenizers_config_adds_is_one_token(source):
    added = {"258": {"content": "<|turn|>", "special": True}}
    edit(source / "tokenizer_config.json", added_tokens_decoder=added)
    assert encode(source, "a<|turn|>b") == [64, 258, 65]
    with pytest.raises(SpeccError, match=r"holds '<\|turn\|>', a token that the model has no"):
        load(compiled(source)).generate("a<|turn|>b", raw=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        {"split_special_tokens": True},
    ],
    ids=str,
)
def test_a_tokenizers_class_and_settings_change_how_its_files_are_read(source, settings):
    text, before = "cafe\u0301</s>", tiny.byte_tokenizer().encode("cafe\u0301</s>").ids
    edit(source / "tokenizer_config.json", **settings)
    assert encode(source, text) == AutoTokenizer.from_pretrained(source).encode(text) != before


def test_a_tokenizer_that_the_runtime_would_not_match_fails_the_proof(tmp_path):
    vocabularies.save_tokenizer("sentencepiece", tmp_path, clean_up_tokenization_spaces=True)
    with pytest.raises(SpeccError, match="specc and transformers differ on the text of"):
        read_text_assets(tmp_path)


def test_a_template_that_renders_otherwise_fails_the_proof(source, monkeypatch):
    (source / "chat_template.jinja").write_text("{{ messages | tojson }}")
    read_text_assets(source)
    monkeypatch.setattr("specc.runtime.text.chat.templates._to_json", json.dumps)
    with pytest.raises(SpeccError, match="differ on a chat of"):
        read_text_assets(source)


def test_a_tokenizers_own_code_never_runs(source):
    (source / "evil.py").write_text(f"open({str(source / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoTokenizer": ["evil.Evil", None]}, "tokenizer_class": "Evil"}
    edit(source / "tokenizer_config.json", **code)
    with pytest.raises(SpeccError, match="asks for its own code"):
        read_text_assets(source)
    assert not (source / "ran").exists()


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A byte-fallback model that writes " the☃<|user|> if" after the last token of each prompt."""
    folder = tmp_path_factory.mktemp("scripted") / "source"
    model = tiny.tiny_model(vocab_size=vocabularies.SIZE)
    tiny.save(model, folder)
    tokenizer = AutoTokenizer.from_pretrained(vocabularies.save_tokenizer("bytes", folder))
    script = tokenizer.encode("the☃<|user|> if</s>", add_special_tokens=False)
    starts = [tokenizer.encode(text)[-1] for text in ("鹿", "<|bot|>")]
    for weight in model.parameters():
        weight.fill_(1 if weight.ndim == 1 else 0)
    for place, befores in enumerate([starts, *([token] for token in script[:-1])]):
        model.model.embed_tokens.weight[befores, place] = 1
        model.lm_head.weight[script[place], place] = 1
    model.save_pretrained(folder)
    return compiled(folder)


def test_a_byte_fallback_answer_is_whole_after_any_prompt(scripted):
    model = load(scripted)
    assert list(model.stream("鹿鹿鹿", raw=True, tree="off"))[:2] == [" the", "☃"]
    assert model.generate("鹿鹿鹿").text == "the☃ if"  # a chat's answer starts a text
    stopped = model.generate([{"role": "user", "content": " "}], stop="<|user|>")
    assert (stopped.text, stopped.finish_reason, len(stopped.token_ids)) == ("the☃", "stop", 4)


def test_each_part_of_a_character_has_its_own_log_probability(scripted):
    body = {"temperature": 0, "max_tokens": 4}
    with openai_server(scripted) as server:
        chat = {"messages": [{"role": "user", "content": "x"}], "logprobs": True, **body}
        (choice,) = json.load(fetch(f"{server.url}/v1/chat/completions", chat))["choices"]
        raw = {"prompt": "鹿", "logprobs": 20, **body}
        (completion,) = json.load(fetch(f"{server.url}/v1/completions", raw))["choices"]
    spelled = [bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]]
    assert spelled == [b"the", b"\xe2", b"\x98", b"\x83"]
    logprobs = completion["logprobs"]
    assert logprobs["tokens"] == [" the", r"bytes:\xe2", r"bytes:\x98", r"bytes:\x83"]
    assert logprobs["text_offset"] == [0, 4, 4, 4]
    assert [len(top) for top in logprobs["top_logprobs"]] == [20] * 4


def test_the_generation_config_is_kept_shown_and_followed(source, tmp_path):
    stated = {"do_sample": True, "max_new_tokens": 9, **SAMPLING}
    (source / "generation_config.json").write_text(json.dumps(stated | {"num_beams": 1}))
    export(str(source), tmp_path / "model.onnx")
    bundle = compiled(tmp_path / "model.onnx")
    assert json.loads(printed(cli, "inspect", bundle, "--json"))["generation_config"] == stated
    assert "temperature 0.7, top_p 0.8" in printed(cli, "inspect", bundle)

    plain, asked = load(bundle), {"raw": True, "seed": 1}
    greedy = tiny.greedy(tiny.tiny_model(), tiny.byte_tokenizer().encode("Hi").ids, 9)
    assert plain.generate("Hi", max_tokens=9, **asked).token_ids == greedy
    expected = plain.generate("Hi", max_tokens=9, **asked, **SAMPLING | {"top_p": 1.0})
    assert expected.token_ids != greedy
    assert (
        load(bundle, generation_config=True).generate("Hi", top_p=1, **asked).text == expected.text
    )
    flags = ["--raw", "--seed", 1, "--top-p", 1, "--json", "--generation-config"]
    assert json.loads(printed(cli, "generate", bundle, "Hi", *flags))["text"] == expected.text

    with openai_server(bundle) as server:
        answer = fetch(f"{server.url}/v1/completions", {"prompt": "Hi", "seed": 1, "top_p": 1.0})
        assert json.load(answer)["choices"][0]["text"] == expected.text
    printed(cli, "triton", bundle, "-o", tmp_path / "models")
    printed(cli, "triton", bundle, "-o", tmp_path / "models", "--name=plain", NO_CONFIG)
    untouched = plain.generate("Hi", max_tokens=16, temperature=1.0, **asked)
    with in_triton(tmp_path / "models") as server:
        body = {"text_input": "Hi", "parameters": {"seed": 1, "top_p": 1}}
        for name, result in (("specc", expected), ("plain", untouched)):
            answer = fetch(f"{server.url}/v2/models/{name}/generate", body)
            assert json.load(answer)["text_output"] == "Hi" + result.text


def test_a_setting_that_specc_lacks_stops_only_those_who_asked_for_it(source):
    stated = {"no_repeat_ngram_size": 3, "do_sample": True, "max_new_tokens": 9, **SAMPLING}
    (source / "generation_config.json").write_text(json.dumps(stated))
    bundle = compiled(source)
    with pytest.raises(SpeccError, match="sets no_repeat_ngram_size, which specc lacks"):
        load(bundle, generation_config=True)

    def chat(*flags):
        return CliRunner().invoke(cli, ["chat", str(bundle), "--seed=1", *flags], input="Hi")

    model = load(bundle)
    sampled = model.generate("Hi", max_tokens=9, seed=1, **SAMPLING | {"top_k": 5}).text
    greedy = model.generate("Hi", max_tokens=9).text
    assert sampled != greedy
    followed = chat("--top-k=5")
    assert followed.stdout.strip() == sampled.strip()
    assert "Ignoring a setting: generation_config.json sets no_repeat_ngram" in followed.stderr
    assert chat(NO_CONFIG, "--max-tokens=9").stdout.strip() == greedy.strip()


def test_a_revision_is_only_for_the_hub(source):
    with pytest.raises(SpeccError, match="--revision is for a model on the hub"):
        compiled(source, revision="main")


def test_the_hubs_reason_is_passed_on_with_the_way_to_log_in(tmp_path):
    """The hub's own client, against a server on loopback that refuses as the hub does."""
    refusals = {"gated": (403, "GatedRepo"), "private": (401, "RepoNotFound")}
    refusals["moved"] = (404, "RevisionNotFound")

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            status, code = next((v for name, v in refusals.items() if name in self.path), (404, ""))
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Error-Message", "The hub says why.")
            self.end_headers()

    program = """
import sys
from specc.compiler.sources.hub import checkpoint_folder
for name in sys.argv[1:]:
    try:
        checkpoint_folder(name, False, "v1")
    except Exception as error:
        print(error)
"""
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", program, *(f"org/{name}" for name in refusals)]
        variables = os.environ | settings | {"no_proxy": "127.0.0.1"}
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        hub.shutdown()
    gated, private, moved = done.stdout.splitlines()
    assert all("The hub says why." in line for line in (gated, private, moved))
    assert "is gated" in gated and "hf auth login" in gated and "hf auth login" in private
    assert "has no revision 'v1'" in moved
