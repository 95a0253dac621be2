"""Real models' shapes, and bundles of seeded random weights, so that nothing is downloaded.

A bundle's target and drafter embed and score tokens through the same two tables, and their layers
only disturb that. So the drafter is right about as often as a real one.
"""

import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from specc.compiler.bundling import write_bundle
from specc.compiler.lowering.plan import plan_models
from specc.compiler.sources.base import ReadWeight
from specc.compiler.sources.text.text_assets import TextAssets
from specc.models.architecture import Architecture
from specc.models.decoder import parameter_shapes
from specc.models.layer_specs import AttentionSpec, DeltaSpec, ExpertsSpec, MlpSpec
from specc.models.rope import read_rope

VOCAB_SIZE = 32_000
_SHARED_WIDTH = 768
_DISTURBANCE = 0.15  # All layers together change a token's embedding by this share.
_LOGIT_SPREAD = 5.0

_GATED = AttentionSpec(8, 2, 256, head_norms=True, output_gate=True)
_llama = partial(
    Architecture.uniform,
    family="llama",
    vocab_size=VOCAB_SIZE,
    context_length=4096,
    norm_epsilon=1e-6,
    rope_theta=10_000.0,
    tied_embeddings=False,
)
LLAMA_7B = _llama(32, AttentionSpec(32, 32, 128), MlpSpec(11008), hidden_size=4096)
LLAMA_1B = _llama(16, AttentionSpec(32, 8, 64), MlpSpec(8192), hidden_size=2048)
LLAMA_8B = _llama(
    32, AttentionSpec(32, 8, 128), MlpSpec(14336), hidden_size=4096, vocab_size=128_256
)
# These two are about the sizes of Qwen3.5-2B and of a quarter of Qwen3-30B-A3B's layers.
HYBRID_2B = _llama(
    24, _GATED, MlpSpec(6144), hidden_size=2048, rotary_size=64, recurrent=True
).with_each("mixer", [*[DeltaSpec(16, 16, 128, 128, 1e-6, 4)] * 3, _GATED] * 6)
MIXTURE_8B = _llama(
    12, AttentionSpec(32, 4, 128, head_norms=True), MlpSpec(6144), hidden_size=2048
).with_experts(ExpertsSpec(128, 8, 768), [True] * 12, shared=False)
LLAMA_68M = _llama(2, AttentionSpec(12, 12, 64), MlpSpec(3072), hidden_size=768)


@dataclass(eq=False)
class _RandomSource:
    name: str
    stored_as: str
    architecture: Architecture
    revision: str | None = None

    def read_text_assets(self) -> TextAssets:
        words = {str(token): token for token in range(VOCAB_SIZE)}
        tokenizer = Tokenizer(models.WordLevel(words, "0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return TextAssets(
            tokenizer_json=tokenizer.to_str(),
            chat_template=None,
            special_tokens={},
            stop_token_ids=[],
        )

    def open_weights(self) -> ReadWeight:
        return partial(_weight, self.name, self.architecture, parameter_shapes(self.architecture))


def write_random_bundle(
    folder: Path, backend: str, weights: str, architecture: Architecture = LLAMA_7B
) -> None:
    target = _RandomSource("target", weights, architecture)
    planned = plan_models(backend, target, [_RandomSource("drafter", weights, LLAMA_68M)])
    write_bundle(folder, backend, planned, target.read_text_assets())


def random_prompts(count: int, tokens: int) -> list[str]:
    rows = np.random.default_rng(0).integers(VOCAB_SIZE, size=(count, tokens))
    return [" ".join(map(str, row)) for row in rows]


def _weight(
    model: str, sizes: Architecture, shapes: dict[str, torch.Size], name: str
) -> torch.Tensor:
    if name == "rotary_table":
        return read_rope(
            {"max_position_embeddings": sizes.context_length}, sizes.attention.head_size
        ).table()
    if "norm" in name:
        return torch.ones(shapes[name])
    if name in ("embedding.weight", "head.weight"):
        copies = sizes.hidden_size // _SHARED_WIDTH
        spread = _LOGIT_SPREAD / copies / _SHARED_WIDTH**0.5 if "head" in name else 1
        table = _normal(name, (VOCAB_SIZE, _SHARED_WIDTH), spread)
        rest = _normal(model + name, (VOCAB_SIZE, sizes.hidden_size % _SHARED_WIDTH), spread / 10)
        return torch.cat([*[table] * copies, rest], dim=1)
    joins_residual = name.endswith((".out.weight", ".down.weight"))
    gain = _DISTURBANCE / len(sizes.layers) ** 0.5 if joins_residual else 1.25
    return _normal(model + name, shapes[name], gain / shapes[name][1] ** 0.5)


def _normal(seed: str, shape: tuple[int, ...], spread: float) -> torch.Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(zlib.crc32(seed.encode()))
    return torch.normal(0, spread, shape, generator=generator, device=device).cpu()
