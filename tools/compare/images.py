"""Have the model in SOURCE copy out pictures of pages, beside llama.cpp or transformers."""

import re
import sys
import tempfile
import textwrap
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from difflib import SequenceMatcher
from functools import partial
from io import BytesIO
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import click
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from specc.compiler import compile as compile_bundle
from specc.compiler.sources.hub import checkpoint_folder
from specc.runtime import Model, load
from specc.runtime.values import Json
from specc.tools.bench.processes import LOOPBACK, start_server
from specc.tools.bench.report import format_table
from specc.tools.bench.timing import rotations, seconds_of
from specc.tools.command import flag, note, positive
from specc.tools.compare.programs import run_tool
from specc.tools.main import main as run

_TOPICS = ("objects", "naming", "execmodel", "exceptions", "truth", "debugger", "import", "types")
_COPY = "Extract all the text from this image, word for word."
_AGAIN = "What is this page about?"
_LEAST_COPIED = 0.8  # A model that repeats itself would be easy to draft for, and prove nothing.

FirstToken = Callable[[bytes], object]  # It returns once the first token about a picture is there.


def prose_of(topic: str) -> str:
    """Returns a page of the prose in a part of Python's manual."""
    paragraphs = (re.sub(r"[^\w\s.,;:()-]", "", own) for own in topics[topic].split("\n\n"))
    long = [" ".join(own.split()) for own in paragraphs if own[:1].isalpha() and len(own) > 150]
    return "\n".join("\n\n".join(textwrap.fill(own, 80) for own in long).splitlines()[:32])


def page_of(text: str) -> bytes:
    page, font = Image.new("RGB", (1240, 1600), "white"), ImageFont.load_default(28)
    ImageDraw.Draw(page).text((90, 90), text, "black", font, spacing=14)
    page.save(file := BytesIO(), "PNG")
    return file.getvalue()


def _copied_share(prose: str, answer: str) -> float:
    words = answer.split()
    blocks = SequenceMatcher(None, prose.split(), words, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) / max(len(words), 1)


def _chat(page: bytes, question: str) -> list[Json]:
    url = f"data:image/png;base64,{b64encode(page).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


@contextmanager
def _llama_cpp(folder: Path, checkpoint: Path, scratch: Path, threads: int) -> Iterator[FirstToken]:
    """Both of its models are in Q8_0."""
    model, encoder = scratch / "model.gguf", scratch / "mmproj.gguf"
    convert = [sys.executable, folder / "convert_hf_to_gguf.py", checkpoint, "--outtype", "q8_0"]
    run_tool([*convert, "--outfile", model])
    run_tool([*convert, "--outfile", encoder, "--mmproj"])
    program = [folder / "build/bin/llama-server", "-m", model, "--mmproj", encoder, "-t", threads]
    program += ["--parallel", 1, "--cache-ram", 0, "--host", LOOPBACK, "--port"]
    asked = {"max_tokens": 1, "cache_prompt": False}
    with (
        (scratch / "log").open("w") as log,
        start_server(lambda port: [*program, port], stdout=log, stderr=log) as server,
    ):
        yield lambda page: server.post(
            "/v1/chat/completions", asked | {"messages": _chat(page, _COPY)}
        )


def _transformers(checkpoint: Path, threads: int) -> FirstToken:
    torch.set_num_threads(threads)
    processor = AutoProcessor.from_pretrained(checkpoint)  # type: ignore[no-untyped-call]
    model: Any = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.bfloat16)
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}

    def first_token(page: bytes) -> object:
        inputs = processor.apply_chat_template(_chat(page, _COPY), return_tensors="pt", **settings)
        return model.generate(**inputs.to(torch.bfloat16), max_new_tokens=1)

    return first_token


def _copying(model: Model, page: bytes, tree: str, salt: str, max_tokens: int) -> tuple[float, str]:
    """Returns the seconds for each later token, with a drafter's prefill, and the text."""
    result = model.generate(_chat(page, _COPY), tree=tree, cache_salt=salt, max_tokens=max_tokens)
    return result.stats.decode_seconds / max(len(result.token_ids) - 1, 1), result.text


@click.command(help=__doc__)
@click.argument("source")
@flag("--draft", "Compile it with this drafter.")
@flag("--draft-weights", "Give the drafter weights of this type.")
@flag("--draft-vocab", "Have the drafter score only this many tokens.", type=positive)
@flag(
    "--llama-cpp", "Its source folder, built into build/. Without it, use transformers.", type=Path
)
@flag("--threads", "Use this many threads.", type=positive, default=2)
@flag(
    "--pages",
    "Take the median of this many pages.",
    type=click.IntRange(1, len(_TOPICS)),
    default=6,
)
@flag("--max-tokens", "Copy at most this many tokens.", type=positive, default=256)
def main(
    source: str,
    draft: str | None,
    draft_weights: str | None,
    draft_vocab: int | None,
    llama_cpp: Path | None,
    threads: int,
    pages: int,
    max_tokens: int,
) -> None:
    with ExitStack() as held:
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory(dir=".")))
        settings: dict[str, Any] = {
            "draft": draft,
            "draft_weights": draft_weights,
            "draft_vocab": draft_vocab,
            "progress": note,
        }
        bundle = compile_bundle(source, scratch / "bundle", **settings)
        model = held.enter_context(load(bundle, threads=threads))
        checkpoint = checkpoint_folder(source, with_weights=True)
        if llama_cpp:
            name = "llama.cpp"
            peer = held.enter_context(_llama_cpp(llama_cpp, checkpoint, scratch, threads))
        else:
            name, peer = "transformers", _transformers(checkpoint, threads)

        def ask(page: bytes, salt: str, question: str) -> None:
            model.generate(_chat(page, question), max_tokens=1, cache_salt=salt)

        seconds = defaultdict[str, list[float]](list)
        for topic, order in zip(_TOPICS[:pages], rotations(["off", "auto"]), strict=False):
            page, texts = page_of(prose := prose_of(topic)), set()
            seconds[name].append(seconds_of(peer, page))
            for tree in order:  # A salt of its own keeps each from what the other has cached.
                own = partial(ask, page, salt := topic + tree)
                seconds[f"first {tree}"].append(seconds_of(own, _COPY))
                each, text = _copying(model, page, tree, salt, max_tokens)
                seconds[tree].append(each)
                texts.add(text)
                seconds[f"second {tree}"].append(seconds_of(own, _AGAIN))
            if len(texts) > 1:
                raise click.ClickException(f"the trees gave different texts for {topic}")
            note(f"{topic}: {(share := _copied_share(prose, text)):.0%} of the answer is copied")
            if share < _LEAST_COPIED:
                del seconds["off"][-1], seconds["auto"][-1]
    if not seconds["off"]:
        raise click.ClickException("the model copied no page")

    def row(label: str, ours: str, base: str) -> list[str]:
        ratio = median(b / a for a, b in zip(seconds[ours], seconds[base], strict=True))
        times = (f"{median(seconds[own]) * 1e3:,.1f}" for own in (ours, base))
        return [label, *times, f"{ratio:.2f}"]

    rows = [
        ["", "ms", "against ms", "speed-up"],
        row(f"first token, against {name}", "first auto", name),
        row(f"a token of {len(seconds['off'])} copies, auto against off", "auto", "off"),
        row("a second question, against the first", "second auto", "first auto"),
    ]
    click.echo(format_table(rows, labels=1))


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
