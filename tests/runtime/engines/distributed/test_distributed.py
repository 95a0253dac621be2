"""A target in several processes, started by the real torchrun where the test allows."""

import gc
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cache
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.compiler.export import export
from specc.runtime import SpeccError, load
from specc.runtime.bundle.files import Bundle
from specc.runtime.engines.backends import needs_of, open_backend
from specc.runtime.engines.base import Batch
from specc.runtime.engines.distributed.world import World
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.runner import open_runner
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.options import UNSHARED
from specc.tools.bench.processes import SPECC, fetch, free_ports, start_server
from specc.tools.inspect.describe import describe
from support import tiny
from support.bundles import random_tree, tree_logits, with_text
from support.files import heads
from support.frozen import FORMATS, thaw
from support.kernels import cuda
from support.kernels.host_gpu import HostGpuBackend
from support.services import late_workers
from support.services.serving import PATIENCE

PROMPTS = ["The quick brown fox", "x" * 150, "jumps"]
GENERATE = ["--raw", "--json", "--max-tokens", 30, "--logprobs", 2, "--threads", 1]
SIZES = {"num_hidden_layers": 3}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    @cache
    def build(family, backend="onnxruntime", weights="fp32", width=88, **division):
        folder = tmp_path_factory.mktemp("distributed")
        model = tiny.family_model(family, intermediate_size=width, **SIZES)
        source = tiny.save(model, folder / "source")
        draft = tiny.save(tiny.perturbed(model, 0.1), folder / "draft")
        settings = {"drafts": [draft], "backend": backend, "weights": weights, **division}
        compile_bundle(source, folder / "bundle", **settings)
        return folder / "bundle"

    return build


def torchrun(ranks, *arguments):
    (port,) = free_ports(1)
    meeting = ["--master-addr", "127.0.0.1", "--master-port", port, "--nproc-per-node", ranks]
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, "--no-python"]
    return list(map(str, [*command, SPECC, *arguments]))


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def answers(ranks, bundle, tmp_path, *flags, prompts=PROMPTS):
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    command = torchrun(
        ranks, "generate", bundle, "--prompts", tmp_path / "prompts.txt", *GENERATE, *flags
    )
    done = subprocess.run(command, stdout=subprocess.PIPE, timeout=300, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_pipeline_gives_the_bits_of_one_process(compiled, tmp_path):
    model = load(compiled("qwen2", weights="int4"))
    for prompt, answer in zip(
        PROMPTS, answers(3, compiled("qwen2", weights="int4", stages=3), tmp_path), strict=True
    ):
        expected = model.generate(prompt, raw=True, max_tokens=30, logprobs=2, tree="off")
        assert answer["logprobs"] == [vars(entry) for entry in expected.logprobs]


@pytest.mark.parametrize(("backend", "stages", "shards"), [("onnxruntime", 4, 1), ("torch", 2, 2)])
def test_draft_heads_get_their_features_from_every_stage(tmp_path, backend, stages, shards):
    model = heads.target_model()
    source = tiny.save(model, tmp_path / "source")
    drafts = [heads.save_head(name, tmp_path / name, model) for name in ("eagle3", "dflash")]
    settings = {"drafts": drafts, "backend": backend, "weights": "fp32", "draft_weights": "fp32"}
    compile_bundle(source, tmp_path / "whole", **settings)
    compile_bundle(source, tmp_path / "ranks", stages=stages, tensor_parallel=shards, **settings)
    whole = load(tmp_path / "whole", device="cpu")
    expected = whole.generate(PROMPTS[0], raw=True, max_tokens=30, tree="48")
    (found,) = answers(
        stages * shards, tmp_path / "ranks", tmp_path, "--tree", 48, prompts=PROMPTS[:1]
    )
    assert found["token_ids"] == expected.token_ids
    assert found["stats"]["drafters"] == asdict(expected.stats)["drafters"]
    assert all(own.won for own in expected.stats.drafters.values())


@pytest.mark.parametrize(("family", "stages"), [("qwen3", 1), ("llama", 2)])
def test_tensor_parallel_gives_the_tokens_of_transformers(compiled, tmp_path, family, stages):
    bundle = compiled(family, "torch", stages=stages, tensor_parallel=2)
    whole = describe(Bundle(bundle))["target"]["architecture"]
    assert (whole["layers"], whole["heads"], whole["kv_heads"], whole["mlp_size"]) == (3, 6, 2, 88)
    reference, encode = tiny.family_model(family, **SIZES), tiny.byte_tokenizer().encode
    for prompt, answer in zip(PROMPTS, answers(2 * stages, bundle, tmp_path), strict=True):
        assert answer["token_ids"] == tiny.greedy(reference, encode(prompt).ids, 30)


def test_an_exact_bundle_s_ranks_add_their_parts_in_order(compiled, tmp_path):
    bundle = compiled("llama", "torch", "fp16", width=96, tensor_parallel=2, exact=True)
    (found,) = answers(2, bundle, tmp_path, "--device", "cpu", prompts=PROMPTS[:1])
    prompt = tiny.byte_tokenizer().encode(PROMPTS[0]).ids
    model = tiny.family_model("llama", intermediate_size=96, **SIZES)
    logits = model(torch.tensor([prompt + found["token_ids"]])).logits[0, -31:-1]
    assert (logits.amax(1) - logits[range(30), found["token_ids"]]).max() < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize(
    "division",
    [{"stages": 2}, {"tensor_parallel": 2}, {"tensor_parallel": 2, "exact": True}],
    ids=str,
)
def test_two_gpus_pass_the_check(compiled, division):
    if torch.cuda.device_count() < 2:
        pytest.skip("optional: needs two GPUs")
    bundle = compiled("llama", "torch", "fp16", width=96, **division)
    subprocess.run(torchrun(2, "check", bundle, "--raw"), timeout=600, check=True)


@pytest.mark.gpu
def test_a_model_that_is_sharded_among_one_rank_of_nccl_gives_the_same_logits(compiled, tmp_path):
    bundle = Bundle(compiled("llama", "torch", "fp16"))
    manifest, tree = bundle.manifest, random_tree(np.random.default_rng(0), 20, 256)
    needs = needs_of(manifest, [manifest.target], UNSHARED)
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        backends = [
            open_backend("torch", needs, device="cuda", shard_group=group)
            for group in (None, torch.distributed.group.WORLD)
        ]
        runners = [open_runner(bundle, manifest.target, backend) for backend in backends]
        logits = [tree_logits(runner, [1, 2, 3], tree) for runner in runners]
        np.testing.assert_allclose(*logits, atol=0.06)
    finally:
        backends = runners = None  # NCCL waits for the graphs that hold its work
        gc.collect()
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("family", "backend", "weights", "device"),
    [
        ("gpt2", "onnxruntime", "fp32", "cpu"),
        ("opt", "torch", "fp32", "cpu"),
        ("llama", "torch", "fp16", "stand-in"),
        pytest.param("llama", "torch", "fp16", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_stages_run_by_hand_equal_the_whole(compiled, family, backend, weights, device):
    def logits(bundle):
        manifest, hidden = bundle.manifest, None
        batch = Batch.pack([KvSequence(PagePool(2)).extend_chain(range(40), scored=3)])
        for model in (*manifest.other_ranks, manifest.target):
            opened = stand_in or open_backend(
                backend, needs_of(manifest, [model], UNSHARED), None, device
            )
            engine = opened.open(bundle, model, pages=2)
            if hidden is not None:
                torch.as_tensor(engine.hidden["hidden_in"]).copy_(torch.as_tensor(hidden))
            scores, hidden = engine.run(batch), engine.hidden.get("hidden_out")
        return np.array([scores.row(row) for row in range(3)])

    stand_in = device == "stand-in" and HostGpuBackend(cuda.stand_in_library())
    whole, staged = (Bundle(compiled(family, backend, weights, stages=n)) for n in (1, 2))
    assert logits(staged).tobytes() == logits(whole).tobytes()
    assert describe(staged)["target"]["architecture"] == describe(whole)["target"]["architecture"]


@pytest.mark.parametrize("frozen", sorted(FORMATS.glob("*-ranks-*")), ids=lambda path: path.name)
def test_every_released_format_still_gives_its_tokens(frozen, tmp_path):
    folder = thaw(frozen, tmp_path / "bundle")
    expected = json.loads((folder / "expected.json").read_text())
    flags = ["--max-tokens", len(expected), "--tree", "2,2,1", "--json", "--device", "cpu"]
    command = torchrun(2, "generate", folder, "Hello", *flags)
    done = subprocess.run(command, stdout=subprocess.PIPE, timeout=300, check=True)
    assert json.loads(done.stdout)["token_ids"] == expected


def test_an_export_is_divided_as_its_checkpoint_is(checkpoint, tmp_path):
    export(checkpoint, tmp_path / "model.onnx")
    shares = []
    for source in (checkpoint, str(tmp_path / "model.onnx")):
        compile_bundle(source, tmp_path / "out", backend="torch", stages=2, tensor_parallel=2)
        shares.append(Bundle(tmp_path / "out").manifest.files)
    assert shares[0] == shares[1]


def test_serving_under_torchrun_finishes_its_requests_on_sigterm(compiled):
    serve = ["serve", compiled("qwen2", weights="int8", stages=2), "--threads", 1, "--port"]
    expected = load(compiled("qwen2", weights="int8")).generate("Hi", raw=True, max_tokens=190).text
    body = {"prompt": "Hi", "temperature": 0, "max_tokens": 190, "stream": True, "tree": "off"}
    with start_server(lambda port: torchrun(2, *serve, port)) as server:
        response = fetch(f"{server.url}/v1/completions", body)
        server.process.send_signal(signal.SIGTERM)
        events = [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
    assert "".join(event["choices"][0]["text"] for event in events) == expected


@contextmanager
def by_hand(*commands, program=SPECC):
    """As on separate hosts, where no torchrun ends the others."""
    (port,) = free_ports(1)
    meeting = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(len(commands)),
    }
    with ExitStack() as held:
        ranks = []
        for rank, arguments in enumerate(commands):
            environment = os.environ | meeting | {"RANK": str(rank)}
            command = [program, *map(str, arguments)]
            process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
            ranks.append(held.enter_context(process))
            held.callback(process.kill)
        yield ranks


def last_words(process):
    lines = process.communicate(timeout=PATIENCE)[1].splitlines()
    assert process.returncode == 1 and not any("Traceback" in line for line in lines)
    return lines[-1]


@pytest.mark.parametrize(("victim", "fate"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_when_a_rank_dies_or_falls_silent_the_other_ends_and_says_why(compiled, victim, fate):
    serve = ["serve", compiled("qwen2", weights="int8", stages=2), "--port", 0]
    with by_hand(serve, serve) as ranks:
        assert any(line.startswith("Serving") for line in ranks[0].stderr)
        ranks[victim].send_signal(fate)
        assert "another rank has died, or cannot be reached" in last_words(ranks[1 - victim])


def test_a_run_ends_cleanly_however_late_gloo_lets_go_of_its_tensors(compiled):
    script = ["-P", late_workers.__file__, compiled("qwen2", weights="int8", stages=2)]
    with by_hand(script, script, program=sys.executable) as ranks:
        for rank in ranks:
            errors = rank.communicate(timeout=PATIENCE)[1]
            assert rank.returncode == 0, errors


def test_ranks_with_different_bundles_are_refused(compiled, tmp_path):
    bundle = compiled("qwen2", weights="int8", stages=2)
    other = with_text(bundle, tmp_path / "other", stop_token_ids=[1])
    with by_hand(["generate", bundle, "x"], ["generate", other, "x"]) as ranks:
        for rank in ranks:
            assert "rank 1 has another bundle than rank 0" in last_words(rank)


def test_a_rank_needs_only_its_own_files_and_says_when_they_are_missing(compiled, tmp_path):
    bundle = with_text(compiled("qwen2", weights="int8", stages=2), tmp_path / "copy")
    (bundle / "rank-1/weights.bin").unlink()
    with by_hand(*[["generate", bundle, "x"]] * 2) as ranks:
        assert "rank-1/weights.bin is missing" in last_words(ranks[1])
        assert "rank 1 has failed" in last_words(ranks[0])


def test_a_collectives_own_error_reaches_the_user():
    world = SimpleNamespace(_device=torch.device("cpu"), _watchdog=Mock())
    said = "NCCL error in: ProcessGroupNCCL.cpp\nLast error:\nDuplicate GPU detected"
    with pytest.raises(SpeccError, match="Last error: Duplicate GPU"), World.talking(world):
        raise torch.distributed.DistBackendError(said)


def test_a_world_of_the_wrong_size_is_refused(compiled):
    staged = compiled("qwen2", weights="int8", stages=2)
    with pytest.raises(SpeccError, match=r"is for 2 processes .* not 1; start it with torchrun"):
        load(staged)
    with pytest.raises(SpeccError, match="takes no memory budget"):
        load(staged, memory_budget="1GB")
    environment = os.environ | {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "2"}
    command = [SPECC, "generate", compiled("qwen2", weights="int8"), "x"]
    done = subprocess.run(command, env=environment, capture_output=True)
    assert b"is for one process, and there are 2" in done.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": 3}, "has 2 layers, too few for --stages 3"),
        ({"tensor_parallel": 2}, "needs --backend torch"),
        ({"tensor_parallel": 4, "backend": "torch"}, "4 does not divide the .* heads of .*; use 1"),
        ({"memory_budget": "1GB"}, "takes its --memory-budget when the bundle is loaded"),
    ],
)
def test_a_division_that_cannot_work_is_refused(checkpoint, tmp_path, settings, message):
    with pytest.raises(SpeccError, match=message):
        compile_bundle(checkpoint, tmp_path / "out", **settings)
    assert not list(tmp_path.iterdir())
