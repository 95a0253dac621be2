"""Loads, prunes, evaluates and saves a draft model, through transformers."""

import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from specc.compiler.tuning.folder import Answer
from specc.compiler.tuning.samples import UNREACHED, Ranks
from specc.runtime.limits import MAX_TUNING_TOKENS
from specc.runtime.store.recipe import TEXT_FILES
from specc.runtime.system import cpu_has_bf16

BATCH_TOKENS = 512  # Padding counts too. A longer text is a batch by itself.


def training_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def in_bf16(device: torch.device) -> torch.autocast:
    """Autocasts only while training, since bf16 would flip close ranks in the report."""
    on_gpu = device.type == "cuda"
    has_it = torch.cuda.is_bf16_supported(including_emulation=False) if on_gpu else cpu_has_bf16()
    return torch.autocast(device.type, torch.bfloat16, enabled=has_it and torch.is_grad_enabled())


class Student:
    def __init__(self, folder: Path, keep_layers: int | None = None) -> None:
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self.device = training_device()
        self._folder = folder
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype="auto", use_safetensors=True, trust_remote_code=False
        )
        self._stored_as = model.dtype
        if keep_layers is not None:
            model = _pruned(model, keep_layers)
        self.model = model.to(self.device, torch.float32).eval()  # Dropout would only add noise.
        self.vocab_size: int = model.config.vocab_size
        self._reach = min(model.config.max_position_embeddings, MAX_TUNING_TOKENS)

    def reached(self, answer: Answer) -> int:
        """Returns how many of an answer's tokens lie within the drafter's context."""
        return max(min(len(answer.tokens), self._reach + 1 - len(answer.prompt)), 0)

    def batches(self, answers: Sequence[Answer], chosen: Sequence[int]) -> Iterator[list[int]]:
        """Groups the chosen answers into batches of similar length."""

        def length(index: int) -> int:
            return len(answers[index].prompt) + self.reached(answers[index])

        batch: list[int] = []
        for index in sorted((i for i in chosen if self.reached(answers[i])), key=length):
            if batch and length(index) * (len(batch) + 1) > BATCH_TOKENS:
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def logits(self, answers: Sequence[Answer], wanted: Tensor | None = None) -> Tensor:
        """Returns logits for the reached tokens of each answer in turn, or the `wanted` ones."""
        texts = [torch.tensor(a.prompt + a.tokens[: self.reached(a) - 1]) for a in answers]
        # Padding comes last, where a causal model never looks.
        ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True).to(self.device)
        with in_bf16(self.device):
            known = ids.where(ids < self.vocab_size, 0)
            hidden = self.model.base_model(input_ids=known, use_cache=False).last_hidden_state
            spans = zip(hidden, answers, texts, strict=True)
            rows = torch.cat([row[len(a.prompt) - 1 : len(text)] for row, a, text in spans])
            logits: Tensor = self.model.lm_head(rows if wanted is None else rows[wanted])
        return logits.float()

    @torch.inference_mode()
    def ranks(self, answers: Sequence[Answer], label: str) -> list[Ranks]:
        ranks = [np.full(len(answer.tokens), UNREACHED) for answer in answers]
        for batch in tqdm(list(self.batches(answers, range(len(answers)))), label, disable=None):
            counts = [self.reached(answers[index]) for index in batch]
            logits = self.logits([answers[index] for index in batch]).split_with_sizes(counts)
            for index, rows in zip(batch, logits, strict=True):
                tokens = torch.tensor(answers[index].tokens[: len(rows)], device=self.device)
                own = rows.gather(1, tokens.clamp(max=self.vocab_size - 1)[:, None])
                found = (rows > own).sum(dim=1).where(tokens < self.vocab_size, UNREACHED)
                ranks[index][: len(rows)] = found.cpu().numpy()
        return ranks

    def save(self, folder: Path) -> None:
        self.model.to(self._stored_as).save_pretrained(folder)
        for path in (path for pattern in TEXT_FILES for path in self._folder.glob(pattern)):
            copy = folder / path.relative_to(self._folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _pruned(model: Any, count: int) -> Any:
    """Keeps evenly spaced layers, the first and the last among them."""
    config = model.config
    kept = np.linspace(0, config.num_hidden_layers - 1, count).round().astype(int).tolist()
    for name in ("layer_types", "no_rope_layers"):
        if by_layer := getattr(config, name, None):
            setattr(config, name, [by_layer[layer] for layer in kept])
    config.num_hidden_layers = count
    weights = {}
    for name, weight in model.state_dict().items():
        found = re.fullmatch(r"(.*\.(?:layers|h)\.)(\d+)(\..*)", name)
        if not found:
            weights[name] = weight
        elif int(found[2]) in kept:
            weights[f"{found[1]}{kept.index(int(found[2]))}{found[3]}"] = weight
    smaller = type(model)(config)
    smaller.load_state_dict(weights)
    return smaller
