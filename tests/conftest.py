import gc
import shutil
import signal
from functools import cache, partial

import pytest
from hypothesis import settings

from specc.compiler.bundling import compile_bundle, write_bundle
from specc.compiler.lowering.plan import plan_models
from specc.compiler.sources.opening import open_source
from specc.runtime import SpeccError
from specc.runtime.engines.cpu.library import Cpu
from support import once, seeing, tiny
from support.bundles import with_text
from support.kernels.native import X86_SETS, build_emulated_x86

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Each takes a function that makes the target, with any changes.
DRAFTERS = {
    "perfect": lambda make: make(),
    "partly right": lambda make: tiny.perturbed(make(), noise=0.15),
    "always wrong": lambda make: tiny.scaled(make(), -1),
    "another": lambda make: tiny.perturbed(make(), noise=0.15, seed=2),
    "overconfident": lambda make: tiny.scaled(make(), 8),
    "short context": lambda make: make(max_position_embeddings=40),
    "padded": lambda make: make(vocab_size=320),
}


def pytest_configure():
    """A background job ignores Ctrl-C, and so would the tests that send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a slow fixture stay in one process.

    Larger groups start first, so the long test of a real SmolVLM joins one, and does not run last.
    """
    for item in items:
        shared = sorted({"emulated_x86", "foreign"}.intersection(item.fixturenames))
        own = "test_seeing" if item.path.stem == "test_real_smolvlm" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(shared[0] if shared else own))


def pytest_collection_finish():
    """Otherwise the collector keeps walking all that torch and transformers made on import."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def shared_folder(request, tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    once.root = own.parent if hasattr(request.config, "workerinput") else own


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.save(tiny.tiny_model(), tmp_path_factory.mktemp("checkpoints") / "tiny")


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    """bundles(weights, *drafters) compiles the tiny target once for each combination."""

    @cache
    def build(weights, *drafters, draft_weights=None, backend="onnxruntime", kv=None, **sizes):
        folder = tmp_path_factory.mktemp("bundle")
        make = partial(tiny.tiny_model, **sizes)
        drafts = [tiny.save(DRAFTERS[name](make), folder / name) for name in drafters]
        output = folder / "bundle"
        compile_bundle(
            tiny.save(make(), folder / "tiny"),
            output,
            drafts=drafts,
            backend=backend,
            weights=weights,
            draft_weights=draft_weights or weights,
            kv=kv,
        )
        return output

    return build


@pytest.fixture(scope="session")
def family_bundles(tmp_path_factory):
    """family_bundles(family, backend, weights) has a partly right drafter of the same family."""

    @cache
    def build(family, backend="onnxruntime", weights="fp32", **sizes):
        folder = tmp_path_factory.mktemp("family")
        target = tiny.save(tiny.family_model(family, **sizes), folder / "target")
        noise = 0.05 if "moe" in family else 0.1  # it also sends tokens to other experts
        drafter = tiny.save(
            tiny.perturbed(tiny.family_model(family, **sizes), noise), folder / "draft"
        )
        types = {"weights": weights, "draft_weights": weights}
        compile_bundle(target, folder / "bundle", drafts=[drafter], backend=backend, **types)
        return folder / "bundle"

    return build


@pytest.fixture(scope="session")
def seeing_bundles(tmp_path_factory):
    """Gives a bundle that sees, its checkpoint and its model. Its drafter is partly right."""

    @cache
    def build(family, backend="onnxruntime", weights="fp32"):
        folder = tmp_path_factory.mktemp("seeing")
        model = seeing.save(family, target := folder / "target")
        seeing.save(family, folder / "draft", noise=0.05)
        types = {"weights": weights, "draft_weights": weights, "backend": backend}
        compile_bundle(str(target), folder / "bundle", drafts=[str(folder / "draft")], **types)
        return folder / "bundle", target, model

    return build


@pytest.fixture(scope="session")
def seeing_bundle(seeing_bundles):
    return seeing_bundles("idefics3")[0]


@pytest.fixture(scope="session")
def unbuilt_bundles(tmp_path_factory):
    """unbuilt_bundles(weights) is for TensorRT, but has no plans yet, and so needs no GPU."""

    @cache
    def build(weights):
        source = tiny.save(tiny.tiny_model(**tiny.QUANTISABLE), tmp_path_factory.mktemp("source"))
        opened, folder = open_source(source), tmp_path_factory.mktemp("unbuilt")
        plan = plan_models("tensorrt", opened, [], weights)
        write_bundle(folder, "tensorrt", plan, opened.read_text_assets())
        return folder

    return build


@pytest.fixture(scope="session")
def bundle(bundles):
    return bundles("int8", "partly right")


@pytest.fixture(scope="session")
def endless_bundle(bundles, tmp_path_factory):
    """With a long context and no end token, for requests that must still be running."""
    long = bundles("int8", max_position_embeddings=8000)
    return with_text(long, tmp_path_factory.mktemp("endless") / "bundle", stop_token_ids=[])


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "bundle")


@pytest.fixture(scope="session")
def emulated_x86():
    """emulated_x86() is the folder of a build that runs every x86 path on AVX2."""
    return partial(once.built, "emulated", build_emulated_x86)


@pytest.fixture(scope="session")
def cpus(emulated_x86):
    """cpus(instruction_set, threads): native where the processor can, or else emulated."""

    def make(instruction_set, threads=2):
        if instruction_set in Cpu().instruction_sets:
            return Cpu(threads, instruction_set)
        return Cpu(threads, instruction_set, str(emulated_x86() / "plugins_cpu/libspecc_cpu.so"))

    return make


def native_sets():
    try:
        return Cpu().instruction_sets
    except (ImportError, SpeccError):  # `make test-gpu` does not build the CPU's library
        return []


@pytest.fixture(params=sorted({*X86_SETS, *native_sets()}))
def cpu(request, cpus):
    return cpus(request.param)
