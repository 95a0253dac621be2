"""`specc tune` on tiny models, and the cheaper drafters."""

import json
import shlex
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from specc.compiler.bundling import compile_bundle
from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.limits import MIN_TUNING_PROMPTS
from specc.tools.cli.program import cli
from support import tiny
from support.reports import printed

pytest.importorskip("peft")
from specc.compiler.tuning import distil, memory, samples, tune
from specc.compiler.tuning.folder import Answer, RunFolder, locked

WORDS = ["red ", "cat ", "sun ", "big ", "old ", "map "]
PROMPTS = [a + b + c for a in WORDS for b in WORDS for c in WORDS]
QUICK = {"max_tokens": 12, "raw": True, "epochs": 2}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return tiny.save(tiny.perturbed(tiny.tiny_model(), 0.2), tmp_path_factory.mktemp("stock"))


@pytest.fixture(scope="module")
def target(bundles):
    return str(bundles("fp32"))


def run(target, stock, output, prompts=PROMPTS[:48], **settings):
    lines = [(f"line {number}: ", prompt) for number, prompt in enumerate(prompts, 1)]
    return tune.tune(target, stock, lines, output, tune.Settings(**QUICK | settings))


def answers_in(folder):
    return [
        Answer(**json.loads(line))
        for line in (folder / "answers.jsonl").read_text().splitlines()[1:]
    ]


@pytest.fixture(scope="module")
def tuned(target, stock, tmp_path_factory):
    """The folder, the report, and the answers and samples that each drafter was given."""
    folder, given = tmp_path_factory.mktemp("tuned"), []

    def watched(student, answers, samples, lesson):
        given.append((answers, samples))
        distil.distil(student, answers, samples, lesson)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tune, "distil", watched)
        report = run(target, stock, folder, PROMPTS, count=2, epochs=8, max_tokens=24)
    return folder, report, given


def test_held_out_acceptance_rises_as_the_runtime_measures_it(tuned, stock, checkpoint, tmp_path):
    folder, report, given = tuned
    held_out = [answer for answer in answers_in(folder) if answer not in given[0][0]]
    assert len(held_out) == report.held_out_prompts == 27

    def measured(tree, *drafts):
        compile_bundle(
            checkpoint, tmp_path / "b", drafts=drafts, weights="fp32", draft_weights="fp32"
        )
        generate = partial(load(tmp_path / "b").generate, raw=True, max_tokens=24, tree=tree)
        results = [generate(tiny.byte_tokenizer().decode(answer.prompt)) for answer in held_out]
        assert [result.token_ids for result in results] == [answer.tokens for answer in held_out]
        return 23 * len(results) / sum(result.stats.target_steps - 1 for result in results)

    first, second = (str(folder / f"draft-{index}") for index in range(2))
    assert report.chain[stock] == pytest.approx(measured("1,1,1,1", stock))
    assert report.tree[first] == pytest.approx(measured("2,1,1,1", first))
    assert report.pool == pytest.approx(measured("1,1,1,1", first, second))
    assert report.helped and report.chain[first] > 1.05 * report.chain[stock]
    assert shlex.split(report.command)[3] == "--draft" and stock not in report.command


def test_the_second_drafter_gets_exactly_the_samples_that_the_first_misses(tuned):
    folder, _, ((answers, everything), (same_answers, left)) = tuned
    assert same_answers == answers and all(own.all() for own in everything)
    first = AutoModelForCausalLM.from_pretrained(folder / "draft-0")
    assert AutoTokenizer.from_pretrained(folder / "draft-0").chat_template
    for answer, own in list(zip(answers, left, strict=True))[::16]:
        for start, kept in enumerate(own):
            following = answer.tokens[start : start + 4]
            written = tiny.greedy(first, answer.prompt + answer.tokens[:start], len(following))
            assert kept == (written != following)
    assert 0 < np.mean(left) < 1


@torch.no_grad()  # which keeps the student in fp32 on every processor
def test_only_the_tokens_of_its_samples_teach_a_drafter(tuned, stock):
    answer, student = answers_in(tuned[0])[0], tune.Student(stock)
    text = torch.tensor([answer.prompt + answer.tokens])
    logprobs = student.model(text).logits[0, len(answer.prompt) - 1 :].log_softmax(-1)

    def loss_at(position):
        aim = torch.tensor(answer.top_probabilities[position])
        aim = (aim / aim.sum() + torch.eye(len(aim))[0]) / 2
        return -(aim @ logprobs[position, answer.top_tokens[position]]).item()

    chosen = np.isin(np.arange(24), [3, 5, 22])
    expected = np.mean([loss_at(at) for at in (3, 4, 5, 6, 5, 6, 7, 8, 22, 23)])
    assert distil._loss(student, [answer], [chosen]).item() == pytest.approx(expected, rel=1e-4)


@given(st.lists(st.integers(0, 2), max_size=12))
def test_a_sample_is_missed_if_any_of_its_tokens_is(ranks):
    found = samples.missed(np.array(ranks, np.int64))
    assert found.tolist() == [any(ranks[start : start + 4]) for start in range(len(ranks))]
    counts = [found[max(at - 3, 0) : at + 1].sum() for at in range(len(ranks))]
    assert samples.token_weights(found).tolist() == counts


def dying_after(calls, function):
    def wrapped(*arguments):
        nonlocal calls
        if (calls := calls - 1) < 0:
            raise KeyboardInterrupt
        return function(*arguments)

    return wrapped


def test_a_killed_run_resumes_to_the_same_weights(target, stock, tmp_path, monkeypatch):
    expected = run(target, stock, tmp_path / "whole", count=2)
    monkeypatch.setattr(distil, "SAVE_SECONDS", 0)
    deaths = [(RunFolder, "add_answer", 20), (distil, "_loss", 2), (distil, "_loss", 3)]
    for owner, name, calls in deaths:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, dying_after(calls, getattr(owner, name)))
            run(target, stock, tmp_path / "killed", count=2)
        with (tmp_path / "killed/answers.jsonl").open("a") as file:
            file.write('{"prompt": [1,')
    assert (tmp_path / "killed/.draft-1.safetensors").exists()
    monkeypatch.setattr(tune.Teacher, "answer", None)  # the costly part is not done again
    assert run(target, stock, tmp_path / "killed", count=2).pool == expected.pool
    for name in ("answers.jsonl", "draft-0/model.safetensors", "draft-1/model.safetensors"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_when_time_is_short_it_uses_fewer_prompts(target, stock, tmp_path):
    run(target, stock, tmp_path, PROMPTS, minutes=1e-6, epochs=1000)
    assert len(answers_in(tmp_path)) == MIN_TUNING_PROMPTS


def test_the_command_says_so_when_tuning_did_not_help(checkpoint, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:40]))
    arguments = ["tune", checkpoint, "--draft", checkpoint, "--prompts", tmp_path / "prompts.txt"]
    arguments += ["--keep-layers", 1, "--max-tokens", 8, "-o", tmp_path / "out"]
    output = printed(cli, *arguments)
    assert "Tuning did not help" in output and output.endswith(f"--draft {checkpoint}\n")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        *("answers.jsonl", "draft-0", "report.json", "run.json")
    ]
    compile_bundle(checkpoint, tmp_path / "bundle", drafts=[str(tmp_path / "out/draft-0")])
    assert Manifest.read(tmp_path / "bundle").drafters[0].layers == 1


@pytest.mark.parametrize("keep_layers", [None, 2])
@pytest.mark.parametrize("family", ["gpt2", "opt", "qwen2"])
def test_other_families_are_tuned_and_pruned(target, tmp_path, family, keep_layers):
    source = tiny.save(tiny.family_model(family, num_hidden_layers=3), tmp_path / "stock")
    run(target, source, tmp_path / "out", keep_layers=keep_layers)
    before, after = (tune.Student(path).model for path in (source, tmp_path / "out/draft-0"))
    assert len(tune.CheckpointSource(str(tmp_path / "out/draft-0")).architecture.layers) == (
        keep_layers or 3
    )
    # The last layer is kept, and has moved a little.
    old, new = (
        [w for w in model.parameters() if w.ndim == 2 and 88 in w.shape][-1]
        for model in (before, after)
    )
    assert 0 < (new - old).abs().max() < 0.05


def test_nemotron_is_tuned_but_not_pruned(target, tmp_path):
    source = tiny.save(tiny.family_model("nemotron_h"), tmp_path / "stock")
    with pytest.raises(SpeccError, match="cannot prune Nemotron-H"):
        run(target, source, tmp_path / "out", keep_layers=2)
    run(target, source, tmp_path / "out")
    before, after = (
        tune.CheckpointSource(str(path)).open_weights()("layers.0.recurrent.qkv.weight")
        for path in (source, tmp_path / "out/draft-0")
    )
    assert 0 < (after - before).abs().max() < 0.05


def test_bad_input_is_refused_before_anything_is_written(target, stock, tmp_path, monkeypatch):
    foreign = tiny.save(tiny.tiny_model(), tmp_path / "foreign", tiny.byte_tokenizer(reverse=True))
    out = tmp_path / "out"
    for attempt, message in [
        (partial(run, target, stock, out, PROMPTS[:20] * 9), "there are 20 different prompts"),
        (partial(run, target, stock, out, [*PROMPTS, "x" * 999]), "line 217: the prompt has 999"),
        (partial(run, target, foreign, out), "has another tokenizer"),
        (partial(run, target, stock, out, keep_layers=2), "has 2 layers"),
    ]:
        with pytest.raises(SpeccError, match=message):
            attempt()
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**6)
    with pytest.raises(SpeccError, match="tuning needs about"):
        run(target, stock, out)
    assert not out.exists()


def test_another_runs_folder_is_never_touched(tuned, target, stock, checkpoint, tmp_path):
    folder = tuned[0]
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    same = {"target": target, "stock": stock, "prompts": PROMPTS, "epochs": 8, "max_tokens": 24}
    for change, what in [
        ({"target": checkpoint}, "target"),
        ({"stock": checkpoint}, "--draft"),
        ({"prompts": PROMPTS[1:]}, "set of prompts"),
        ({"seed": 1}, "--seed"),
        ({"epochs": 3}, "--epochs"),
    ]:
        with pytest.raises(SpeccError, match=f"belongs to a run with another {what}"):
            run(output=folder, **same | change)
    with locked(folder), pytest.raises(SpeccError, match="another run is using"):
        run(output=folder, **same)
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before
    (tmp_path / "notes.txt").touch()
    with pytest.raises(SpeccError, match="is not empty"):
        run(output=tmp_path, **same)


@pytest.mark.parametrize(("backend", "weights"), [("onnxruntime", "int8"), ("torch", "fp32")])
def test_a_cut_head_proposes_the_most_used_tokens_and_changes_no_output(
    tuned, checkpoint, tmp_path, backend, weights
):
    draft = tuned[0] / "draft-0"
    compile_bundle(
        checkpoint, tmp_path, drafts=[str(draft)], backend=backend, weights=weights, draft_vocab=100
    )
    (drafter,) = Manifest.read(tmp_path).drafters
    usage = json.loads((draft / "token_usage.json").read_text())["most_used"]
    assert drafter.head_tokens == sorted(usage[:100])
    generate = partial(load(tmp_path).generate, PROMPTS[0], raw=True, max_tokens=60)
    for sampling in ({}, {"temperature": 0.7, "seed": 1, "presence_penalty": 0.2}):
        result = generate(tree="2,2", **sampling)
        assert result.token_ids == generate(tree="off", **sampling).token_ids
        assert result.stats.drafters["draft-0"].won > 10


def test_a_stock_drafter_with_a_tied_head_drafts_only_the_tokens_that_it_keeps(tmp_path):
    source = tiny.save(tiny.family_model("qwen3"), tmp_path / "source")
    settings = {"weights": "fp32", "draft_weights": "fp32", "draft_vocab": 130}
    compile_bundle(source, tmp_path / "out", drafts=[source], **settings)
    result = load(tmp_path / "out").generate("Hello", raw=True, max_tokens=41, tree="1")
    kept = Manifest.read(tmp_path / "out").drafters[0].head_tokens
    assert len(kept) == 130 and tiny.END_TOKEN in kept
    position, won = 1, 0  # it is the target itself, so it is right wherever it has the token
    while position < 40:
        hit = result.token_ids[position] in kept
        position, won = position + 1 + hit, won + hit
    assert result.stats.drafters["draft-0"].won == won > 0
