"""Each family sees as transformers does, on every engine, and whatever the tree or the batch."""

import pytest

from specc.runtime.limits import CallLimits
from specc.runtime.model import Model
from support import seeing
from support.bundles import open_service, open_with_scheduler
from support.pictures import asking, picture

WIDE, TALL, SMALL = picture(150, 61), picture(33, 90, seed=1), picture(9, 7, seed=2)
CHATS = [
    [asking(WIDE, "What is this?")],
    [asking("Read ", SMALL)],
    [asking("a" * 70, TALL), {"role": "assistant", "content": "So."}, asking(WIDE, " and this?")],
]
ASKED = {"max_tokens": 8, "logprobs": 0, "ignore_eos": True}


def answered(model, chat, **options):
    result = model.generate(chat, **ASKED | options)
    return result.token_ids, [entry.logprob for entry in result.logprobs]


@pytest.mark.parametrize("family", seeing.FAMILIES)
@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_family_gives_transformers_tokens(seeing_bundles, family, backend):
    path, folder, theirs = seeing_bundles(family, backend)
    model, _ = open_with_scheduler(path, device="cpu")
    for chat in CHATS:
        inputs = seeing.their_inputs(folder, family, chat)
        assert model.tokenize(chat) == inputs["input_ids"][0].tolist()
        tokens, logprobs = seeing.their_answer(theirs, inputs, ASKED["max_tokens"])
        assert answered(model, chat, tree="2,2,1") == (tokens, pytest.approx(logprobs, abs=2e-4))


@pytest.mark.parametrize(
    ("family", "backend"), [("qwen3_5", "tensorrt"), ("gemma3", "tensorrt"), ("gemma4", "torch")]
)
def test_the_cuda_kernels_see_the_same(seeing_bundles, family, backend):
    device = "stand-in" if backend == "torch" else "graph on the stand-in"
    exact = open_with_scheduler(seeing_bundles(family)[0])[0]
    model, _ = open_with_scheduler(seeing_bundles(family, backend, "fp16")[0], device=device)
    # Without a draft model, the GPU lays out the steps itself, and so it does for the text.
    for prompt, tree in (([asking("a" * 20, TALL, "?")], "off"), ("Hello", "2,1")):
        tokens, logprobs = answered(exact, prompt, max_tokens=3, tree=tree)
        found = answered(model, prompt, max_tokens=3, tree=tree)
        assert found == (tokens, pytest.approx(logprobs, abs=0.05))


@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_no_tree_batch_chunk_or_thread_count_changes_a_bit(seeing_bundles, cpus, family):
    path, *_ = seeing_bundles(family, weights="int8")
    alone, _ = open_with_scheduler(path, prefix_sharing=False)
    expected = [answered(alone, chat, tree="off") for chat in CHATS]
    own = alone._service._scheduler.target.engine._cpu.instruction_set
    for chunk, tree, threads in ((7, "3,2,1", 1), (50, "auto", 3)):
        service, scheduler = open_service(path, cpus(own, threads))
        scheduler.target.limits = CallLimits(chunk, *scheduler.target.limits[1:])
        streams = [Model(service).stream(chat, **ASKED, tree=tree) for chat in CHATS * 2]
        results = [stream.result() for stream in streams]
        found = [(own.token_ids, [entry.logprob for entry in own.logprobs]) for own in results]
        assert found == expected * 2
