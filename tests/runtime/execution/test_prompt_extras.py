"""A request's embeddings replace its tokens' own, in every engine whose contract has them."""

import shutil
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from specc.runtime import SpeccError
from specc.runtime.bundle.contract import embedding_inputs
from specc.runtime.bundle.files import checksum
from specc.runtime.bundle.manifest import FileEntry, Manifest
from specc.runtime.client import RuntimeClient
from specc.runtime.engines.base import Embeddings
from specc.runtime.engines.memory import MemoryPlan
from specc.runtime.execution.extras import PromptExtras
from specc.runtime.options import CacheOptions, Options
from specc.runtime.scheduling.messages import GenerationRequest, Queued
from specc.runtime.system import map_file
from support import tiny
from support.answers import TEXT, open_scheduler
from support.bundles import open_service
from support.exactness.tables import steps_of
from support.kernels import cuda
from support.kernels.host_gpu import HostGpuBackend
from support.services.serving import PATIENCE

SIZE = 48
PROMPT = TEXT[:140]
SPANS = (range(40, 43), range(120, 140))  # The second crosses a chunk's end, and ends the prompt.
BLANKED = [0 if any(at in span for span in SPANS) else token for at, token in enumerate(PROMPT)]


def with_the_inputs(bundle, folder):
    """Copies a bundle, and gives its target's contract and graph the inputs for embeddings."""
    shutil.copytree(bundle, folder)
    manifest, added = Manifest.read(folder), embedding_inputs(SIZE)
    path = folder / manifest.target.graph
    model = onnx.load(path, load_external_data=False)
    graph, lookup = model.graph, next(n for n in model.graph.node if "input_ids" in n.input)
    result, lookup.output[0] = lookup.output[0], "own"
    constants = {"none": np.zeros((1, SIZE), "f4"), "zero": np.int32(0), "axis": np.array([1])}
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
    graph.node.extend(
        [
            helper.make_node("Concat", ["none", "embeddings"], ["table"], axis=0),
            helper.make_node("Gather", ["table", "embedding_ids"], ["given"]),
            helper.make_node("Greater", ["embedding_ids", "zero"], ["is_given"]),
            helper.make_node("Unsqueeze", ["is_given", "axis"], ["column"]),
            helper.make_node("Where", ["column", "given", "own"], [result]),
        ]
    )
    for name, spec in added.items():
        dtype = helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
        graph.input.append(helper.make_tensor_value_info(name, dtype, spec.shape))
    path.write_bytes(model.SerializeToString())
    entry = FileEntry(size=len(content := map_file(path)), xxh3=checksum([content]))
    contract = replace(manifest.target.contract, inputs=manifest.target.contract.inputs | added)
    target = replace(manifest.target, contract=contract)
    replace(manifest, target=target, files=manifest.files | {target.graph: entry}).write(folder)
    return folder


@pytest.mark.parametrize("engine", ["onnxruntime", "plain torch", "stand-in"])
def test_the_embeddings_of_other_tokens_give_those_tokens_answer(bundles, tmp_path, engine):
    if engine == "onnxruntime":
        scheduler = open_scheduler(with_the_inputs(bundles("fp32"), tmp_path / "bundle"))
    elif engine == "plain torch":  # It runs no graph, so it takes them for any bundle.
        scheduler = open_scheduler(bundles("fp32", backend="torch"))
    else:
        path = with_the_inputs(bundles("fp16", backend="torch", head_dim=64), tmp_path / "bundle")
        backend = HostGpuBackend(cuda.stand_in_library())
        backend.plan = MemoryPlan(CacheOptions())
        scheduler = open_scheduler(path, backend)
    model = tiny.tiny_model(head_dim=64) if engine == "stand-in" else tiny.tiny_model()
    table = model.get_input_embeddings().weight.detach().numpy()
    given = [Embeddings(span.start, table[PROMPT[span.start : span.stop]]) for span in SPANS]

    def run(*inputs):
        """Returns each request's cached tokens, and its first token's best log-probabilities."""
        options = Options(max_tokens=2, tree="off", logprobs=5)
        requests = [scheduler.request(t, options, extras=PromptExtras((), e)) for t, e in inputs]
        firsts = dict(reversed([*steps_of(scheduler, requests)]))
        return [(r.cached_tokens, firsts[r].logprobs[0].top_logprobs) for r in requests]

    def same(logprobs):
        return pytest.approx(
            logprobs, abs={"onnxruntime": 0, "plain torch": 1e-4}.get(engine, 0.03)
        )

    (_, expected), (_, blank) = run((PROMPT, ()), (BLANKED, ()))
    assert blank != same(expected)
    # Only the page before the first embedding is shared with plain tokens, or with other vectors.
    assert run(([7] * 9, ()), (BLANKED, given))[1] == (32, same(expected))
    assert run((BLANKED, given[::-1])) == [(128, same(expected))]
    ((cached, other),) = run((BLANKED, [given[0], Embeddings(120, -given[1].vectors)]))
    assert cached == 96 and other != same(expected)


@pytest.mark.parametrize(
    ("backend", "spans", "message"),
    [
        ("onnxruntime", [(0, np.ones((1, SIZE)))], "takes no embeddings"),
        ("torch", [(0, np.ones((1, SIZE + 1)))], "rows of 48 finite numbers"),
        ("torch", [(0, np.ones(SIZE))], "rows of 48 finite numbers"),
        ("torch", [(0, np.ones((0, SIZE)))], "one or more rows"),
        ("torch", [(0, np.full((1, SIZE), np.nan))], "finite numbers"),
        ("torch", [(-1, np.ones((1, SIZE)))], "outside the prompt's 3 tokens"),
        ("torch", [(2, np.ones((2, SIZE)))], "outside the prompt's 3 tokens"),
        ("torch", [(0, np.ones((2, SIZE))), (1, np.ones((1, SIZE)))], "overlap"),
    ],
)
def test_bad_embeddings_are_refused_before_the_request_runs(bundles, backend, spans, message):
    scheduler = open_scheduler(bundles("fp32", backend=backend))
    extras = PromptExtras(embeddings=[Embeddings(*span) for span in spans])
    with pytest.raises(SpeccError, match=message):
        scheduler.request([1, 2, 3], Options(), extras=extras)


def test_a_message_carries_each_prompts_own_embeddings(bundles):
    client = RuntimeClient(open_service(bundles("fp32", backend="torch"), device="cpu")[0])
    table = tiny.tiny_model().get_input_embeddings().weight.detach().numpy()
    options, messages = Options(max_tokens=1, logprobs=3), SimpleQueue()
    prompts = client.encode([[5, 0, 0], [5, 0, 0], [5, 6, 7]], options)
    extras = PromptExtras(embeddings=[Embeddings(1, table[6:8])])
    with pytest.raises(SpeccError, match="not among these 3"):
        client.submit(GenerationRequest(prompts, options, extras={3: extras}), messages.put)
    client.submit(GenerationRequest(prompts, options, extras={1: extras}), messages.put)
    assert messages.get(timeout=PATIENCE) == Queued()
    updates = sorted((messages.get(timeout=PATIENCE) for _ in prompts), key=lambda u: u.index)
    blank, given, expected = (update.logprobs[0].top_logprobs for update in updates)
    assert given == pytest.approx(expected, abs=1e-4) != blank
