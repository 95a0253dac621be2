"""Against transformers, on a published model that sees.

To be quick, it scales pictures to 1,024 pixels. SPECC_TEST_FULL_SIZE=1 keeps the model's own size,
and SPECC_TEST_SEEING_MODEL names another model.
"""

import json
import os

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from specc.compiler import compile as compile_bundle
from specc.compiler.sources.hub import checkpoint_folder
from specc.runtime import load
from support.pictures import asking, picture
from support.seeing import their_answer

MODEL = os.environ.get("SPECC_TEST_SEEING_MODEL", "HuggingFaceTB/SmolVLM-256M-Instruct")
FULL_SIZE = bool(os.environ.get("SPECC_TEST_FULL_SIZE"))
WIDE, TALL = picture(900, 300), picture(77, 333, seed=1)
CHATS = [
    [
        asking(WIDE, "What is this?"),
        {"role": "assistant", "content": "Paint."},
        asking("And ", TALL),
    ],
    *([asking(own, "Describe it.")] for own in (WIDE, TALL, picture(640, 481)) if FULL_SIZE),
]


def test_it_gives_transformers_greedy_tokens_in_fp32(tmp_path):
    (source := tmp_path / "source").mkdir()
    for path in checkpoint_folder(MODEL, with_weights=True).iterdir():
        (source / path.name).symlink_to(path)
    if not FULL_SIZE:
        settings = json.loads((path := source / "preprocessor_config.json").read_text())
        path.unlink()
        path.write_text(json.dumps(settings | {"size": {"longest_edge": 1024}}))
    model = load(compile_bundle(source, tmp_path / "bundle", weights="fp32"))
    theirs = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(source, backend="pil")
    for chat in CHATS:
        parts = (part for m in chat if isinstance(m["content"], list) for part in m["content"])
        images = [part["image"] for part in parts if part["type"] == "image"]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=images, return_tensors="pt")
        assert model.tokenize(chat) == inputs["input_ids"][0].tolist()
        tokens, _ = their_answer(theirs, inputs, max_tokens := 48 if FULL_SIZE else 12)
        found = model.generate(chat, max_tokens=max_tokens, ignore_eos=True).token_ids
        assert found[: len(tokens)] == tokens
