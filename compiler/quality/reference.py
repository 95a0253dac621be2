"""Runs the source once in fp32, for the calibration and for the logits to compare with."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import isfinite
from pathlib import Path

import torch
from torch import Tensor, nn

from specc.compiler.lowering import calibration
from specc.compiler.lowering.calibration import Calibration, Calibrator
from specc.compiler.lowering.layout_choice import LayoutRules
from specc.compiler.sources.base import Source
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.compiler.sources.text.text_assets import TextAssets
from specc.models.decoder import Layer
from specc.models.layer_specs import AttentionSpec
from specc.models.operators import Experts
from specc.runtime.limits import FP16_HEADROOM, QUALITY_TOKENS

# A model wrote this text, which differs from the calibration's. It has prose, code and Spanish.
_TEXT = Path(__file__).with_name("text.txt")
_FP16_LARGEST = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Reference:
    tokens: list[int]
    logits: Tensor
    calibration: Calibration
    fp16_peak: float  # This is the largest value that the planned types would hold in fp16.

    @property
    def may_overflow(self) -> bool:
        return self.fp16_peak * FP16_HEADROOM > _FP16_LARGEST


def run_source(
    source: Source,
    types: Mapping[str, str],
    text: TextAssets,
    calibrates: bool,
    smooths: bool,
    rules: LayoutRules | None = None,
) -> Reference:
    architecture, read, peaks = source.architecture, source.open_weights(), _Peaks()
    all_fp16 = types["activations"] == "fp16"
    model = LayerwiseModel(architecture, (lambda name: peaks.see(read(name))) if all_fp16 else read)
    for layer in model.layers:
        if all_fp16:
            peaks.watch_activations(layer)
        elif types["kv"] == "fp16":
            peaks.watch_cache(layer)

    def encoded(path: Path, limit: int) -> list[int]:
        tokens = text.tokenizer.encode(path.read_text(encoding="utf-8")).ids
        known = [token for token in tokens if token < architecture.vocab_size] or [0]
        return known[: min(limit, architecture.context_length)]

    tokens, found = encoded(_TEXT, QUALITY_TOKENS), Calibration()
    if calibrates:
        calibrator = Calibrator(model, smooths, rules)
        texts = [encoded(calibration.TEXT, calibration.MAX_TOKENS), tokens]
        calibrated, hidden = model.hidden_states(texts)
        found = calibrator.finish(calibrated, types["weights"])
    else:
        (hidden,) = model.hidden_states([tokens])
    logits = model.logits(hidden)
    if all_fp16:
        peaks.see(logits)
    return Reference(tokens, logits, found, peaks.largest)


class _Peaks:
    def __init__(self) -> None:
        self.largest = 0.0

    def see(self, values: Tensor) -> Tensor:
        """What is not finite in fp32 is the source's own fault, which no type cures."""
        if values.numel() and isfinite(peak := float(torch.stack(values.aminmax()).abs().max())):
            self.largest = max(self.largest, peak)
        return values

    def watch_activations(self, layer: Layer) -> None:
        for module in layer.modules():
            if isinstance(module, Layer | Experts | nn.Linear | nn.RMSNorm | nn.LayerNorm):
                module.register_forward_hook(self._see_ends)

    def watch_cache(self, layer: Layer) -> None:
        if isinstance(spec := layer.spec.mixer, AttentionSpec):
            last = layer.head_norms or layer.qkv
            last.register_forward_hook(partial(self._see_cached, spec.width))

    def _see_ends(self, _: object, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self.see(inputs[0])
        self.see(output)

    def _see_cached(self, queries: int, _: object, __: object, qkv: Tensor) -> None:
        self.see(qkv[:, queries:])
