"""Has the target answer the prompts, computes their features, and trains one head on them."""

import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from specc.compiler.graph.draft_vocabulary import choose_tokens
from specc.compiler.output.staging import staged
from specc.compiler.sources.base import Announce, Source
from specc.compiler.sources.checkpoints.head import HeadSource
from specc.compiler.sources.opening import open_drafter
from specc.compiler.tuning import memory
from specc.compiler.tuning.distil import Training, train
from specc.compiler.tuning.folder import Answer, RunFolder, locked
from specc.compiler.tuning.heads.blank import blank_config, write_blank
from specc.compiler.tuning.heads.features import FeatureFolder
from specc.compiler.tuning.heads.student import ROWS_PER_TEXT, HeadStudent, roots_of
from specc.compiler.tuning.report import Report, judge
from specc.compiler.tuning.teacher import Teacher, fingerprint
from specc.compiler.tuning.tune import (
    Settings,
    answer_all,
    asked,
    distinct_prompts,
    publish,
    tokens_by_usage,
)
from specc.models.architecture import Architecture
from specc.models.decoder import parameter_count
from specc.models.head_formats import flat_config, read_head
from specc.runtime.errors import SpeccError
from specc.runtime.text.prompts import Prompt

_LAYERS, _BLOCK_SIZE = {"eagle3": 1, "dflash": 2}, 8  # These size a new head.
_FEWEST_TOKENS, _MOST_TOKENS = 8192, 32_000  # These bound a new head's vocabulary.
_BLANK_RATE, _STOCK_RATE = 1e-3, 1e-4
_TEXTS_PER_BATCH = 2
_TRAINING_SHARE = 0.9  # Training may take this share of the time that is left.


def tune_head(
    target: str,
    kind: str,
    draft: str | None,
    prompts: Sequence[tuple[str, Prompt]],
    output: Path,
    settings: Settings,
    announce: Announce = lambda message: None,
) -> Report:
    """Trains a head, starting from the head `draft`, or else from random weights."""
    if settings.count > 1 or settings.keep_layers is not None:
        raise SpeccError("--count and --keep-layers are for draft models, and not for --head")
    deadline = time.monotonic() + 60 * (settings.minutes or math.inf)
    teacher = Teacher(target, announce)
    checkpoint = teacher.open_checkpoint()
    distinct = distinct_prompts(teacher, prompts, settings)
    _require_memory(teacher, _sizes(kind, draft, checkpoint, announce))

    trained = {"--head": kind, "--draft": draft and fingerprint(draft), "--epochs": settings.epochs}
    with locked(output):
        folder = RunFolder(output, asked(target, distinct, settings), trained)
        # Finding the features takes about as long as answering.
        halfway = (time.monotonic() + deadline) / 2
        training, held_out = answer_all(teacher, [*distinct.values()], folder, settings, halfway)
        tuned, scratch = output / "draft-0", output / ".head"
        scratch.mkdir(exist_ok=True)
        start = str(tuned) if tuned.exists() else draft
        if start is None:
            start = _blank(
                kind, teacher.name, checkpoint, training, settings.seed, scratch / "blank"
            )
        features = FeatureFolder(scratch / "features")
        if lacking := features.lacks(held_out if tuned.exists() else [*training, *held_out]):
            teacher.compile(scratch / "bundle", [start])
            features.fill(lacking, scratch / "bundle")

        if not tuned.exists():
            announce(f"Training {tuned.name} on {len(training):,} answers")
            plan = Training(
                epochs=settings.epochs,
                seed=settings.seed % 2**63,
                adapters=False,
                seconds=max(_TRAINING_SHARE * (deadline - time.monotonic()), 1.0),
                checkpoint=scratch / "training.safetensors",
                label=tuned.name,
            )
            student = HeadStudent(HeadSource(start, checkpoint), features)
            _train(student, training, draft is None, plan)
            publish(student.save, training, tuned)
            del student
        ranks = {
            name: HeadStudent(HeadSource(name, checkpoint), features).ranks(held_out, name)
            for name in filter(None, (draft, str(tuned)))
        }
        report = judge(teacher.name, draft, ranks)
        folder.write("report.json", asdict(report))
        shutil.rmtree(scratch)
    return report


def _sizes(kind: str, draft: str | None, target: Source, announce: Announce) -> Architecture:
    if draft is None:
        config = blank_config(kind, "", target.architecture, 1, _LAYERS[kind], _BLOCK_SIZE)
        return read_head(flat_config(config), target.architecture)[0]
    stock = open_drafter(draft, target, announce)
    if not isinstance(stock, HeadSource):
        raise SpeccError(f"{draft} is a draft model, and not a head; leave out --head or --draft")
    if stock.design.kind == "assistant" or stock.design.selector_top_k:
        what = "a DFlash 2 head" if stock.design.selector_top_k else "an assistant"
        raise SpeccError(f"{draft} is {what}, which specc cannot tune; leave out --draft")
    if (found := "eagle3" if stock.design.kind == "eagle3" else "dflash") != kind:
        raise SpeccError(f"{draft} needs --head {found}, not {kind}")
    return stock.architecture


def _require_memory(teacher: Teacher, head: Architecture) -> None:
    """Training is in fp32, and each trained weight also has a gradient and two moments."""
    memory.require_memory("the target", teacher.weight_bytes, "use a smaller one, or int8")
    tables, row = 2 * head.vocab_size * head.hidden_size, memory.floats_per_row(head)
    floats = 4 * parameter_count(head) - 2 * tables + _TEXTS_PER_BATCH * ROWS_PER_TEXT * row
    memory.require_memory("tuning", 4 * floats, "use a smaller target")


def _blank(
    kind: str, name: str, target: Source, answers: Sequence[Answer], seed: int, path: Path
) -> str:
    """Writes an untrained head that scores the tokens the target used, and then the lowest ids."""
    if not path.exists():
        model, used = target.architecture, tokens_by_usage(answers)
        count = min(max(len(used), _FEWEST_TOKENS), _MOST_TOKENS)
        tokens = choose_tokens(used, count, model.vocab_size)
        config = blank_config(kind, name, model, len(tokens), _LAYERS[kind], _BLOCK_SIZE)
        with staged(path) as folder:
            write_blank(folder, config, target, tokens, seed % 2**63)
    return str(path)


def _train(student: HeadStudent, answers: Sequence[Answer], is_blank: bool, plan: Training) -> None:
    if not (usable := [index for index, answer in enumerate(answers) if len(roots_of(answer))]):
        raise SpeccError(
            "no answer has two tokens to learn from; check the prompts, and --max-tokens"
        )
    student.balance(answers, is_blank)
    starts = range(0, len(usable), _TEXTS_PER_BATCH)
    train(
        student.model,
        [usable[start : start + _TEXTS_PER_BATCH] for start in starts],
        lambda batch, step: student.loss([answers[index] for index in batch], plan.seed ^ step),
        _BLANK_RATE if is_blank else _STOCK_RATE,
        plan,
    )
