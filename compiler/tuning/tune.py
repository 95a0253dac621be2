"""Has the target answer the prompts, then tunes each drafter on what the earlier ones miss."""

import json
import math
import random
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import xxhash
from tqdm import tqdm

from specc.compiler.graph.draft_vocabulary import USAGE_NAME
from specc.compiler.output.staging import staged
from specc.compiler.sources.base import Announce
from specc.compiler.sources.checkpoints.checkpoint import CheckpointSource
from specc.compiler.sources.hub import checkpoint_folder
from specc.compiler.sources.text.text_assets import require_same_tokens
from specc.compiler.tuning import memory
from specc.compiler.tuning.distil import Training, distil
from specc.compiler.tuning.folder import Answer, RunFolder, locked
from specc.compiler.tuning.report import Report, judge
from specc.compiler.tuning.samples import missed
from specc.compiler.tuning.student import Student
from specc.compiler.tuning.teacher import Teacher, fingerprint
from specc.models.architecture import Architecture
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MIN_TUNING_PROMPTS
from specc.runtime.text.prompts import Prompt

HELD_OUT_EVERY = 8
_ANSWERING_SHARE = 0.45  # Answering may take this share of the time.
_TRAINING_SHARE = 0.75  # The rest of a drafter's time finds the samples that it misses.
_UNPRUNABLE = {
    "gemma4_text": "Gemma 4, whose layers depend on each other",
    "gemma4_unified_text": "Gemma 4, whose layers depend on each other",
    "nemotron_h": "Nemotron-H, whose blocks come in pairs",
    "lfm2_moe": "LFM2-MoE, whose config counts its first, dense layers",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    count: int = 1
    epochs: int = 2
    max_tokens: int = 128
    raw: bool = False
    seed: int = 0
    keep_layers: int | None = None
    minutes: float | None = None


def tune(
    target: str,
    draft: str,
    prompts: Sequence[tuple[str, Prompt]],
    output: Path,
    settings: Settings,
    announce: Announce = lambda message: None,
) -> Report:
    """Each prompt comes with its origin, which starts any error message about it."""
    deadline = time.monotonic() + 60 * (settings.minutes or math.inf)
    teacher, stock = Teacher(target, announce), CheckpointSource(draft)
    require_same_tokens(teacher.text, stock.read_text_assets(), stock.name)
    distinct = distinct_prompts(teacher, prompts, settings)
    longest = max(map(len, distinct)) + settings.max_tokens
    adapters = _uses_adapters(stock.architecture, longest, settings.keep_layers)
    memory.require_memory("the target", teacher.weight_bytes, "use a smaller one, or int8")
    stock_folder = checkpoint_folder(draft, with_weights=True)

    trained = {
        "--draft": fingerprint(draft),
        "--epochs": settings.epochs,
        "--keep-layers": settings.keep_layers,
        "choice of adapters": adapters,
    }
    with locked(output):
        folder = RunFolder(output, asked(target, distinct, settings), trained)
        training, held_out = answer_all(teacher, [*distinct.values()], folder, settings, deadline)
        tuned = _boost(stock_folder, training, output, settings, adapters, deadline, announce)
        sources = {draft: stock_folder} | {str(path): path for path in tuned}
        ranks = {name: Student(path).ranks(held_out, name) for name, path in sources.items()}
        report = judge(teacher.name, draft, ranks)
        folder.write("report.json", asdict(report))
    return report


def distinct_prompts(
    teacher: Teacher, prompts: Sequence[tuple[str, Prompt]], settings: Settings
) -> dict[tuple[int, ...], Prompt]:
    """Shuffles the prompts and drops repeats, which could be both held out and trained on."""
    distinct = {}
    for origin, prompt in prompts:
        try:
            distinct[tuple(teacher.encoder.encode(prompt, settings.raw))] = prompt
        except SpeccError as error:
            raise SpeccError(f"{origin}{error}") from error
    if len(distinct) < MIN_TUNING_PROMPTS:
        raise SpeccError(
            f"there are {len(distinct)} different prompts; give at least {MIN_TUNING_PROMPTS}, and "
            "better some hundreds"
        )
    order = random.Random(settings.seed).sample(sorted(distinct), len(distinct))
    return {tokens: distinct[tokens] for tokens in order}


def asked(target: str, prompts: Iterable[tuple[int, ...]], settings: Settings) -> dict[str, object]:
    """Returns everything that the answers depend on."""
    return {
        "target": fingerprint(target),
        "set of prompts": xxhash.xxh3_64_hexdigest(json.dumps(sorted(prompts)).encode()),
        "--max-tokens": settings.max_tokens,
        "--seed": settings.seed,
    }


def _uses_adapters(drafter: Architecture, longest_text: int, keep_layers: int | None) -> bool:
    """Adapters are quicker, but a pruned model mends better if all its weights learn."""
    if keep_layers is not None:
        if reason := _UNPRUNABLE.get(drafter.family):
            raise SpeccError(f"--keep-layers cannot prune {reason}")
        if not 1 <= keep_layers < len(drafter.layers):
            raise SpeccError(
                f"the drafter has {len(drafter.layers)} layers; --keep-layers must be fewer"
            )
        drafter = drafter.with_layers(range(keep_layers))
        if memory.training_bytes(drafter, longest_text, adapters=False) <= memory.available_bytes():
            return False
    needed = memory.training_bytes(drafter, longest_text, adapters=True)
    memory.require_memory("tuning", needed, "use --keep-layers, or a smaller drafter")
    return True


def answer_all(
    teacher: Teacher,
    prompts: Sequence[Prompt],
    folder: RunFolder,
    settings: Settings,
    deadline: float,
) -> tuple[list[Answer], list[Answer]]:
    """Returns the answers to train on, and those that are held out."""
    answers, scratch = folder.read_answers(), folder.path / ".target"
    if not folder.has_all_answers and len(answers) < len(prompts):
        end = time.monotonic() + _ANSWERING_SHARE * (deadline - time.monotonic())
        new = teacher.answer(prompts[len(answers) :], settings.raw, settings.max_tokens, scratch)
        bar = tqdm(
            desc="answers", total=len(prompts), initial=len(answers), smoothing=0, disable=None
        )
        with closing(new), bar:
            for answer in new:
                folder.add_answer(answer)
                answers.append(answer)
                bar.update()
                if time.monotonic() > end and len(answers) >= MIN_TUNING_PROMPTS:
                    break
    folder.close_answers(len(answers))
    shutil.rmtree(scratch, ignore_errors=True)
    if not any(answer.tokens for answer in answers):
        raise SpeccError("the target's answers are all empty; check the prompts, and --raw")
    return [own for i, own in enumerate(answers) if i % HELD_OUT_EVERY], answers[::HELD_OUT_EVERY]


def _boost(
    stock: Path,
    answers: Sequence[Answer],
    output: Path,
    settings: Settings,
    adapters: bool,
    deadline: float,
    announce: Announce,
) -> list[Path]:
    """Tunes the drafters in turn, each from the stock one, and returns their folders."""
    paths = [output / f"draft-{index}" for index in range(settings.count)]
    samples = [np.ones(len(answer.tokens), bool) for answer in answers]
    for index, path in enumerate(paths):
        if all(later.exists() for later in paths[index:]):
            break
        if not (left := sum(own.sum() for own in samples)):
            announce("The drafters so far miss no sample, so no more are needed")
            return paths[:index]
        if not path.exists():
            announce(f"Tuning {path.name} on {left:,} samples")
            seconds = _TRAINING_SHARE * (deadline - time.monotonic()) / (len(paths) - index)
            plan = Training(
                epochs=settings.epochs,
                seed=(settings.seed + index) % 2**63,
                adapters=adapters,
                seconds=max(seconds, 1.0),
                checkpoint=output / f".{path.name}.safetensors",
                label=path.name,
            )
            student = Student(stock, settings.keep_layers)
            distil(student, answers, samples, plan)
            publish(student.save, answers, path)
            plan.checkpoint.unlink(missing_ok=True)
            del student
        if path != paths[-1]:
            ranks = Student(path).ranks(answers, f"what {path.name} misses")
            samples = [own & missed(found) for own, found in zip(samples, ranks, strict=True)]
    return paths


def publish(save: Callable[[Path], None], answers: Sequence[Answer], path: Path) -> None:
    with staged(path) as folder:
        save(folder)
        (folder / USAGE_NAME).write_text(json.dumps({"most_used": tokens_by_usage(answers)}))


def tokens_by_usage(answers: Sequence[Answer]) -> list[int]:
    """Sorts tokens by the total probability that the target gave them, highest first."""
    usage: Counter[int] = Counter()
    for answer in answers:
        for tokens, probabilities in zip(answer.top_tokens, answer.top_probabilities, strict=True):
            usage.update(dict(zip(tokens, probabilities, strict=True)))
    return [token for token, _ in usage.most_common()]
