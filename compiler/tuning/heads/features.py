"""Computes the target's features for every answer once, and keeps them on the disk."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch
import xxhash
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from specc.compiler.output.staging import require_space
from specc.compiler.tuning.folder import Answer
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import open_runner
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import MAX_TUNING_TOKENS
from specc.runtime.options import CacheOptions


def text_of(answer: Answer) -> list[int]:
    return (answer.prompt + answer.tokens)[:MAX_TUNING_TOKENS]


class FeatureFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(exist_ok=True)

    def lacks(self, answers: Sequence[Answer]) -> list[Answer]:
        return [answer for answer in answers if not self._file(answer).exists()]

    def fill(self, answers: Sequence[Answer], bundle_with_head: Path) -> None:
        bundle, backend = open_bundle(bundle_with_head, cache=CacheOptions(MAX_TUNING_TOKENS))
        target = open_runner(bundle, bundle.manifest.target, backend)
        head = bundle.manifest.drafters[0]  # A checkpoint's own head may follow it.
        assert target.features and head.draft_head
        tokens = sum(len(text_of(answer)) for answer in answers)
        require_space(self.path, 2 * head.draft_head.feature_width * tokens)
        for answer in tqdm(answers, "features", disable=None):
            text = text_of(answer)[:-1]  # Nothing is drafted after the last token.
            with closing(KvSequence(target.pool)) as sequence:
                sequence.match_prefix(text)
                if text:
                    target.prefill(sequence, text[sequence.prefix_len :])
                sequence.cache_full_pages(text)
                slots = sequence.feature_slots(range(len(text)))
                rows = target.features.read(slots, head.feature_places)
            save_file({"features": torch.as_tensor(rows).bfloat16().cpu()}, self.path / "partial")
            (self.path / "partial").replace(self._file(answer))

    def read(self, answer: Answer) -> Tensor:
        return load_file(self._file(answer))["features"].float()

    def column_sizes(self, answers: Sequence[Answer]) -> Tensor:
        """Returns each feature's RMS. It skips a text's first token, whose features are huge."""
        rows = torch.cat([self.read(answer)[1:][-64:] for answer in answers[:32]])
        return rows.square().mean(0).sqrt().nan_to_num(1).clamp(min=1e-3)

    def _file(self, answer: Answer) -> Path:
        return self.path / xxhash.xxh3_128_hexdigest(str(answer.prompt).encode())
