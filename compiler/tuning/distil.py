"""Trains one drafter toward the target's probabilities, on the samples that it is given."""

import json
import random
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peft
import torch
from numpy.typing import DTypeLike
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from specc.compiler.tuning.folder import Answer
from specc.compiler.tuning.samples import Samples, token_weights
from specc.compiler.tuning.student import Student

ADAPTER_RANK = 32
_ADAPTER_RATE, _FULL_RATE = 1e-3, 2e-4
_WARM_UP = 0.05  # The learning rate rises over this share of the training.
_CHOSEN_SHARE = 0.5  # The greedy token gets this much of the target distribution by itself.
SAVE_SECONDS = 60.0


@dataclass(frozen=True, kw_only=True)
class Training:
    epochs: int
    seed: int
    adapters: bool  # Without LoRA adapters, every weight learns.
    seconds: float  # The learning rate falls faster if that is needed to end in this time.
    checkpoint: Path
    label: str


def distil(
    student: Student, answers: Sequence[Answer], samples: Sequence[Samples], training: Training
) -> None:
    def loss(batch: Sequence[int], _: int) -> Tensor:
        return _loss(student, [answers[i] for i in batch], [samples[i] for i in batch])

    torch.manual_seed(training.seed)
    adapted = _with_adapters(student) if training.adapters else None
    batches = list(student.batches(answers, [i for i, own in enumerate(samples) if own.any()]))
    train(student.model, batches, loss, _ADAPTER_RATE if adapted else _FULL_RATE, training)
    if adapted:
        adapted.merge_and_unload()


def train(
    model: torch.nn.Module,
    batches: Sequence[list[int]],
    loss_of: Callable[[list[int], int], Tensor],
    peak_rate: float,
    training: Training,
) -> None:
    """Trains a model, resuming exactly from its checkpoint if there is one.

    `loss_of` is given a batch and the step's number.
    """
    learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimiser = torch.optim.AdamW(learning.values(), betas=(0.9, 0.98), weight_decay=0, fused=True)
    shuffler = random.Random(training.seed)
    order = [
        batch for _ in range(training.epochs) for batch in shuffler.sample(batches, len(batches))
    ]
    done, progress = _restore(training.checkpoint, learning, optimiser)
    start = saved = time.monotonic()
    first_progress = progress
    with tqdm(desc=training.label, total=len(order), initial=done, disable=None) as bar:
        for step, batch in enumerate(order[done:], done):
            spent = (time.monotonic() - start) / training.seconds
            progress = max((step + 0.5) / len(order), first_progress + (1 - first_progress) * spent)
            if progress >= 1:
                break
            optimiser.param_groups[0]["lr"] = peak_rate * min(progress / _WARM_UP, 1 - progress)
            loss = loss_of(batch, step)
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(learning.values(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
            bar.update()
            if time.monotonic() - saved >= SAVE_SECONDS:
                _save(training.checkpoint, learning, optimiser, step + 1, progress)
                saved = time.monotonic()


def _with_adapters(student: Student) -> peft.LoraModel:
    config = peft.LoraConfig(
        r=ADAPTER_RANK,
        lora_alpha=ADAPTER_RANK,
        target_modules="all-linear",
        exclude_modules=r".*\.(mamba|mixer)\.out_proj",  # Mamba's fused kernel would skip it.
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT warns that it transposes GPT-2's matrices.
        return peft.LoraModel(student.model, config, "default")


def _loss(student: Student, answers: Sequence[Answer], samples: Sequence[Samples]) -> Tensor:
    """Returns the mean loss over every token of every sample."""

    def joined(parts: Sequence[object], dtype: DTypeLike) -> Tensor:
        pairs = zip(answers, parts, strict=True)
        rows = [np.asarray(part, dtype)[: student.reached(answer)] for answer, part in pairs]
        return torch.from_numpy(np.concatenate(rows)).to(student.device)

    weights = joined(list(map(token_weights, samples)), np.float32)
    wanted = weights > 0
    tokens = joined([answer.top_tokens for answer in answers], np.int64)[wanted]
    probabilities = joined([answer.top_probabilities for answer in answers], np.float32)[wanted]
    losses = cross_entropy(student.logits(answers, wanted), tokens, probabilities)
    return losses @ weights[wanted] / weights.sum().clamp(min=1)


def cross_entropy(logits: Tensor, tokens: Tensor, probabilities: Tensor) -> Tensor:
    """Returns each row's loss against those of the target's top tokens that the logits cover."""
    aim = probabilities * ((1 - _CHOSEN_SHARE) / probabilities.sum(1, keepdim=True).clamp(min=1e-9))
    aim[:, 0] += _CHOSEN_SHARE
    aim *= tokens < logits.shape[1]
    own = logits.gather(1, tokens.clamp(max=logits.shape[1] - 1))
    return (aim * (logits.logsumexp(dim=1, keepdim=True) - own)).sum(dim=1)


def _save(
    path: Path,
    learning: dict[str, torch.nn.Parameter],
    optimiser: torch.optim.Optimizer,
    done: int,
    progress: float,
) -> None:
    tensors = {
        f"{name} {kind}": tensor.detach().contiguous()
        for name, weight in learning.items()
        for kind, tensor in {"weight": weight, **optimiser.state[weight]}.items()
    }
    unfinished = path.with_suffix(".partial")
    save_file(tensors, unfinished, {"position": json.dumps([done, progress])})
    unfinished.replace(path)


def _restore(
    path: Path, learning: dict[str, torch.nn.Parameter], optimiser: torch.optim.Optimizer
) -> tuple[int, float]:
    if not path.exists():
        return 0, 0.0
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            name, kind = key.split()
            tensor = file.get_tensor(key).to(learning[name].device, copy=True)
            if kind == "weight":
                learning[name].data = tensor
            else:
                optimiser.state[learning[name]][kind] = tensor
        done, progress = json.loads(file.metadata()["position"])
    return done, progress
