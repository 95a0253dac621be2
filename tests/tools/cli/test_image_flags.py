"""Images in `specc generate` and `specc chat`."""

import json

import pytest
from click.testing import CliRunner

from specc.runtime import SpeccError, load
from specc.runtime.limits import MAX_IMAGES
from specc.tools.cli.program import cli
from support.pictures import png


def run(*arguments, typed=""):
    words = [*map(str, arguments), "--max-tokens=6"]
    return CliRunner().invoke(cli, words, input=typed, catch_exceptions=False)


def question(text, *paths):
    images = [{"type": "image", "image": path} for path in paths]
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}


@pytest.fixture(scope="module")
def model(seeing_bundle):
    with load(seeing_bundle) as loaded:
        yield loaded


@pytest.fixture
def files(tmp_path):
    (wide := tmp_path / "wide one.png").write_bytes(png(40, 24))
    (tall := tmp_path / "tall.png").write_bytes(png(24, 40, seed=1))
    return wide, tall


def test_generate_shows_the_images_before_each_prompt(seeing_bundle, model, files, tmp_path):
    (prompts := tmp_path / "p.jsonl").write_text(
        '{"prompt": "One"}\n{"messages": [{"role": "user", "content": "Two"}]}\n'
    )
    flags = ["--system=Be", "--json", "--logprobs=0", "--trace", tmp_path / "trace.html"]
    images = [f"--image={path}" for path in files]
    done = run("generate", seeing_bundle, "--prompts", prompts, *images, *flags)
    for line, text in zip(done.stdout.splitlines(), ["One", "Two"], strict=True):
        chat = [{"role": "system", "content": "Be"}, question(text, *files)]
        expected, result = model.generate(chat, max_tokens=6, logprobs=0), json.loads(line)
        assert result["token_ids"] == expected.token_ids
        assert result["logprobs"][0]["logprob"] == pytest.approx(expected.logprobs[0].logprob)
    assert "IHDR" not in (tmp_path / "trace.html").read_text()


def test_chat_attaches_images_to_the_next_message_alone(seeing_bundle, model, files):
    wide, tall = files
    escaped = str(wide).replace(" ", "\\ ")
    typed = f"/image {wide}\nOne\nTwo\n/image '{wide}'\n/clear\n/image {escaped}\nAnew\n"
    done = run("chat", seeing_bundle, "--image", tall, typed=typed)
    first = model.generate(chat := [question("One", tall, wide)], max_tokens=6).text
    chat += {"role": "assistant", "content": first}, question("Two")
    others = [model.generate(each, max_tokens=6).text for each in (chat, [question("Anew", wide)])]
    assert done.stdout_bytes.decode() == "".join(f"{text}\n" for text in (first, *others))


def test_chat_forgets_old_turns_once_they_hold_too_many_images(seeing_bundle, files, monkeypatch):
    with pytest.raises(SpeccError, match=f"at most {MAX_IMAGES} images"):
        run("chat", seeing_bundle, typed=f"/image {files[1]}\n" * (MAX_IMAGES + 1))
    monkeypatch.setattr("specc.tools.cli.chatting.MAX_IMAGES", 1)
    done = run("chat", seeing_bundle, typed=f"/image {files[1]}\nAnd?\n" * 2)
    assert "earlier turns forgotten: 1" in done.stderr


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_bad_file_is_refused_before_the_model_is_looked_for(command, tmp_path):
    (tmp_path / "text.png").write_text("some text")
    for name in ("text.png", "missing.png"):
        with pytest.raises(SpeccError, match=name):
            run(command, tmp_path / "no model", "--image", tmp_path / name, typed="Hi")


def test_what_cannot_take_an_image_says_so(bundle, files):
    for command in ("generate", "chat"):
        with pytest.raises(SpeccError, match="cannot see images"):
            run(command, bundle, "--image", files[0], typed="Hi")
    with pytest.raises(SpeccError, match="leave out --raw"):
        run("generate", bundle, "Hi", "--raw", "--image", files[0])
    with pytest.raises(SpeccError, match="name the image"):
        run("chat", bundle, typed="/image")


def test_compile_can_leave_out_the_vision_encoder(monkeypatch):
    given = []
    monkeypatch.setattr("specc.compiler.compile", lambda *_, **settings: given.append(settings))
    for flags in ([], ["--no-vision"]):
        CliRunner().invoke(cli, ["compile", "a/b", "--no-draft", *flags], catch_exceptions=False)
    assert [settings["no_vision"] for settings in given] == [False, True]
