"""Computes a draft head's loss and ranks in torch, and saves its checkpoint."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from specc.compiler.sources.checkpoints.head import HeadSource
from specc.compiler.tuning.distil import cross_entropy
from specc.compiler.tuning.folder import Answer
from specc.compiler.tuning.heads.features import FeatureFolder, text_of
from specc.compiler.tuning.heads.unrolling import unroll
from specc.compiler.tuning.samples import SAMPLE_TOKENS, UNREACHED, Ranks
from specc.compiler.tuning.student import in_bf16, training_device
from specc.models.head_formats import HEAD_FAMILY
from specc.models.heads import make_head

_EAGLE_LEVELS = 3  # EAGLE-3 is trained for this many levels, on its own outputs.
_DECAY = 0.75  # Each level's loss counts this much of the one before.
ROWS_PER_TEXT = 384  # At most this many rows get logits at once.


class HeadStudent:
    """A head in training. Its embedding, its output head and DSpark's bias stay frozen."""

    def __init__(self, source: HeadSource, features: FeatureFolder) -> None:
        self._source, self._features, self._device = source, features, training_device()
        architecture, read = source.architecture, source.open_weights()
        with torch.device("meta"):
            self.model = model = make_head(architecture, source.design, len(source.head_tokens))
        model.load_state_dict({name: read(name) for name in model.state_dict()}, assign=True)
        model.to(self._device)
        for table in (model.embedding, model.head or model.embedding):
            table.requires_grad_(False)
        is_block = source.design.kind == "block"
        self._levels = source.design.levels if is_block else _EAGLE_LEVELS
        self._ranked_levels = min(self._levels, SAMPLE_TOKENS) if is_block else SAMPLE_TOKENS
        self._roots_at_once = ROWS_PER_TEXT // max(source.design.block_size, _EAGLE_LEVELS)

        scored = torch.tensor(
            source.head_tokens or range(architecture.vocab_size), device=self._device
        )
        # This maps a token to its column in the head's logits.
        self._places = scored.new_full((architecture.vocab_size,), len(scored))
        self._places[scored] = torch.arange(len(scored), device=self._device)
        self._markov = None
        if (tables := source.host_tensors().get("markov")) is not None:
            before, after = torch.from_numpy(tables).to(self._device, torch.float32)
            self._markov = before, after[scored]
        self._column_sizes = torch.ones(1, device=self._device)

    def balance(self, answers: Sequence[Answer], is_blank: bool) -> None:
        """Some features are hundreds of times the others, and one learning rate must suit all."""
        if self.model.design.feature_norm == "none":
            self._column_sizes = self._features.column_sizes(answers).to(self._device)
            if not is_blank:
                self.model.projection.weight.data *= self._column_sizes

    def loss(self, answers: Sequence[Answer], seed: int) -> Tensor:
        generator, total, weight = torch.Generator().manual_seed(seed), torch.zeros(()), 0.0
        for answer in answers:
            roots = roots_of(answer)
            roots = roots[torch.randperm(len(roots), generator=generator)[: self._roots_at_once]]
            logits, at, is_real = self._guess(answer, roots, self._levels)
            tokens = self._places[torch.tensor(answer.top_tokens, device=self._device)[at]]
            probabilities = torch.tensor(answer.top_probabilities, device=self._device)[at]
            losses = cross_entropy(*(x.flatten(0, 1) for x in (logits, tokens, probabilities)))
            weights = (
                is_real * _DECAY ** torch.arange(self._levels, device=self._device)
            ).flatten()
            total, weight = total + losses @ weights, weight + weights.sum().item()
        return total / weight

    @torch.inference_mode()
    def ranks(self, answers: Sequence[Answer], label: str) -> list[Ranks]:
        ranks = [np.full((len(a.tokens), self._ranked_levels), UNREACHED) for a in answers]
        for answer, own in zip(tqdm(answers, label, disable=None), ranks, strict=True):
            every = roots_of(answer)
            for start in range(0, len(every), self._roots_at_once):
                roots = every[start : start + self._roots_at_once]
                logits, at, is_real = self._guess(answer, roots, self._ranked_levels)
                places = self._places[torch.tensor(answer.tokens, device=self._device)[at]]
                written = logits.gather(2, places.clamp(max=logits.shape[2] - 1)[..., None])
                found = (
                    (logits > written).sum(2).where(is_real & (places < logits.shape[2]), UNREACHED)
                )
                own[at[:, 0].cpu().numpy()] = found.cpu().numpy()
        return ranks

    def save(self, folder: Path) -> None:
        """Writes the head with the tensor names and types that it came with."""
        stored = self._source.stored
        tensors = {tensor.name: tensor.load() for tensor in stored.values()}
        scales: dict[str, Tensor | float] = {
            "projection.weight": self._column_sizes,
            "norm.weight": self.model.architecture.logit_scale,
        }
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                sources = HEAD_FAMILY.sources_of(name, self.model.architecture)
                origins = [stored[source] for source in sources]
                unscaled = weight.detach() / scales.get(name, 1)
                parts = unscaled.split_with_sizes([origin.shape[0] for origin in origins])
                for origin, part in zip(origins, parts, strict=True):
                    tensors[origin.name] = part.to("cpu", tensors[origin.name].dtype, copy=True)
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        shutil.copyfile(self._source.folder / "config.json", folder / "config.json")

    def _guess(self, answer: Answer, roots: Tensor, levels: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns logits, answer positions and a mask of the valid ones, by root and level."""
        text, roots = torch.tensor(text_of(answer), device=self._device), roots.to(self._device)
        features = self._features.read(answer).to(self._device) / self._column_sizes
        with in_bf16(self._device):
            logits = unroll(self.model, text, features, roots, levels).float()
        positions = roots[:, None] + 1 + torch.arange(levels, device=self._device)
        at = positions.clamp(max=len(text) - 1)
        if self._markov:
            logits = logits + self._markov[0][text[at - 1]] @ self._markov[1].T
        return logits, at - len(answer.prompt), positions == at


def roots_of(answer: Answer) -> Tensor:
    """Returns the positions from which a tree would grow."""
    return torch.arange(len(text_of(answer)) - 1)[len(answer.prompt) :]
