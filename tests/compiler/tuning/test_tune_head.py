"""`specc tune --head`: a head learns, and the runtime gets from it what training's replay says."""

import json

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from specc.compiler.bundling import compile_bundle
from specc.runtime import SpeccError, load
from specc.tools.cli.program import cli
from support import tiny
from support.files import heads

pytest.importorskip("peft")
from specc.compiler.tuning import distil
from specc.compiler.tuning.heads import tune
from specc.compiler.tuning.heads.student import HeadStudent
from specc.compiler.tuning.tune import HELD_OUT_EVERY, Settings

WORDS = ["red ", "cat ", "sun ", "big "]
PROMPTS = [("", a + b + c) for a in WORDS for b in WORDS for c in WORDS]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its layers are weak, so that a little training can learn its answers."""
    model = heads.target_model()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(0.01)
        layer.mlp.down_proj.weight.mul_(0.01)
    return tiny.save(model, tmp_path_factory.mktemp("target"))


def run(target, kind, draft, output, **settings):
    settings = Settings(**{"max_tokens": 20, "raw": True, "epochs": 1} | settings)
    return tune.tune_head(target, kind, draft, PROMPTS, output, settings)


def measured(target, head, run_folder, bundle):
    compile_bundle(target, bundle, drafts=[head], draft_weights="fp32")
    lines = (run_folder / "answers.jsonl").read_text().splitlines()[1::HELD_OUT_EVERY]
    with load(bundle) as model:
        prompts = [json.loads(line)["prompt"] for line in lines]
        results = [model.generate(prompt, max_tokens=20, tree="1,1,1,1") for prompt in prompts]
    return 19 * len(results) / sum(result.stats.target_steps - 1 for result in results)


@pytest.mark.parametrize(("kind", "epochs"), [("eagle3", 10), ("dflash", 24)])
def test_a_new_head_learns_as_much_as_the_runtime_then_gets(kind, epochs, target, tmp_path):
    head = tmp_path / "run/draft-0"
    report = run(target, kind, None, tmp_path / "run", epochs=epochs)
    found = measured(target, str(head), tmp_path / "run", tmp_path / "bundle")
    assert report.helped and found > 1.4
    assert report.chain == {str(head): pytest.approx(found, rel=0.02)}
    assert report.command.endswith(f"--draft {head}")
    assert json.loads((head / "config.json").read_text())["speculators_model_type"] == kind
    assert ("embed_tokens.weight" in load_file(head / "model.safetensors")) == (kind == "eagle3")
    assert not (tmp_path / "run/.head").exists()

    checked = CliRunner().invoke(cli, ["check", str(tmp_path / "bundle"), "--raw"])
    assert checked.exit_code == 0 and "of first guesses are right for draft-0" in checked.output


@pytest.mark.parametrize("name", ["eagle3", "dflash windowed", "dspark deepspec"])
def test_a_published_head_is_tuned_in_its_own_format(name, target, tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "_STOCK_RATE", 3e-3)  # since this one knows nothing yet
    stock = heads.save_head(name, tmp_path / "stock", heads.target_model())
    kind, head = "eagle3" if name == "eagle3" else "dflash", str(tmp_path / "run/draft-0")
    report = run(target, kind, stock, tmp_path / "run", epochs=6)
    assert report.helped and report.chain[head] > 1.05 * report.chain[stock]
    found = measured(target, head, tmp_path / "run", tmp_path / "bundle")
    assert report.chain[head] == pytest.approx(found, rel=0.02)
    before, after = (load_file(f"{path}/model.safetensors") for path in (stock, head))
    assert {k: v.shape for k, v in before.items()} == {k: v.shape for k, v in after.items()}


def test_a_head_that_learns_nothing_is_saved_as_it_came(target, tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "_STOCK_RATE", 0)
    stock = heads.save_head("dflash windowed", tmp_path / "stock", heads.target_model())
    assert not run(target, "dflash", stock, tmp_path / "run").helped
    saved = load_file(tmp_path / "run/draft-0/model.safetensors")
    torch.testing.assert_close(saved, load_file(f"{stock}/model.safetensors"))


def test_a_killed_run_resumes_to_the_same_weights(target, tmp_path, monkeypatch):
    expected, loss = run(target, "dflash", None, tmp_path / "whole"), HeadStudent.loss
    monkeypatch.setattr(distil, "SAVE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(HeadStudent, "loss", lambda *call: loss(*call) if call[2] < 3 else 1 / 0)
        run(target, "dflash", None, tmp_path / "killed")
    monkeypatch.setattr(tune.FeatureFolder, "fill", None)  # the costly parts are not done again
    monkeypatch.setattr(tune.Teacher, "answer", None)
    assert run(target, "dflash", None, tmp_path / "killed").pool == expected.pool
    files = (tmp_path / name / "draft-0/model.safetensors" for name in ("whole", "killed"))
    assert len({file.read_bytes() for file in files}) == 1


def test_what_cannot_be_trained_is_refused_before_any_work(target, bundle, tmp_path):
    block = heads.save_head("dflash", tmp_path / "block", heads.target_model())
    for message, arguments, settings in [
        ("name the checkpoint tiny", (str(bundle), "eagle3", None), {}),
        ("needs --head dflash", (target, "eagle3", block), {}),
        ("is a draft model", (target, "eagle3", target), {}),
        ("--count and --keep-layers", (target, "eagle3", None), {"count": 2}),
    ]:
        with pytest.raises(SpeccError, match=message):
            run(*arguments, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_the_command_needs_a_draft_model_or_a_head(target, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("red cat\n")
    words = ["tune", target, "--prompts", str(prompts), "-o", str(tmp_path / "run")]
    refused = CliRunner().invoke(cli, words)
    assert refused.exit_code == 2 and "Give --draft" in refused.output
