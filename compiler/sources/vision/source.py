"""A checkpoint's vision encoder, as one more model to compile."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specc.compiler.sources.base import ReadWeight
from specc.compiler.sources.checkpoints.checkpoint import CheckpointSource
from specc.compiler.sources.files import read_json
from specc.compiler.sources.text.text_assets import TextAssets
from specc.compiler.sources.text.tokenizer import quiet_transformers
from specc.compiler.sources.vision.processors import load_processor, prove_images, settings_of
from specc.compiler.sources.vision.towers import TOWERS, Recipe
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.encoder import Encoder
from specc.models.rope import read_rope
from specc.models.vision_spec import VisionSpec
from specc.runtime.limits import MAX_LOOKAHEAD, MAX_PATCHES

_FAMILIES = {name: name for name in TOWERS} | {"smolvlm": "idefics3", "qwen3_5_moe": "qwen3_5"}
_QWEN_SECTIONS = (11, 11, 10)  # transformers assumes these, if a config has no mrope_section.


def has_vision(checkpoint: CheckpointSource) -> bool:
    return isinstance(read_json(checkpoint.folder / "config.json").get("vision_config"), dict)


class VisionSource:
    """Raises UnsupportedModelError unless specc can see exactly as transformers does."""

    def __init__(self, target: CheckpointSource, text: TextAssets) -> None:
        self.name, self.revision = f"{target.name}'s vision encoder", target.revision
        self.stored_as = target.stored_as
        self._target = target
        stated = read_json(target.folder / "config.json")
        if (family := _FAMILIES.get(kind := stated["model_type"])) is None:
            raise UnsupportedModelError(f"the vision encoder of {kind} is not implemented")
        self._stored = {_usual_name(name): own for name, own in target.other_tensors.items()}
        try:
            self._read_settings(stated, family, text)
            self._require_weights()
        except UnsupportedModelError:
            raise
        except Exception as error:  # Each of transformers' readers has its own errors.
            cause = " ".join(str(error).split())
            raise UnsupportedModelError(f"its processor does not load ({cause:.200})") from error

    def read_text_assets(self) -> TextAssets:
        return self._target.read_text_assets()

    def open_weights(self) -> ReadWeight:
        return lambda name: self._made(self._tower.weights[name])

    def host_tensors(self) -> dict[str, NDArray[Any]]:
        tables = {name: self._made(recipe).numpy() for name, recipe in self._tower.tables.items()}
        if self.spec.family == "gemma4":  # No side has more patches than this.
            most = self.architecture.context_length // self.spec.merge
            tables["positions"] = tables["positions"][:, :most]
        if self.spec.family == "qwen3_5":
            config, head_size = self._text_config, self._target.stated.attention.head_size
            frequencies = read_rope(config.to_dict(), head_size).frequencies.numpy()
            sections = config.rope_parameters.get("mrope_section", _QWEN_SECTIONS)
            turns, axes = np.divmod(np.arange(len(frequencies), dtype=np.int32), 3)
            tables["text_axes"] = np.where(turns < np.take(sections, axes), axes, 0)
            tables["text_frequencies"] = frequencies
        return tables

    def seeing(self, target: Architecture) -> Architecture:
        """Returns the target's architecture, with what it needs to take this encoder's rows."""
        target = replace(target, takes_images=True, rotates_images=self.spec.family == "qwen3_5")
        looks = [self._looks_ahead(window) for window in target.windows]
        return target.with_each_attention("looks_ahead", looks) if any(looks) else target

    def _looks_ahead(self, window: int) -> bool:
        if self.spec.family == "gemma4":
            return bool(window) and self._text_config.use_bidirectional_attention == "vision"
        return self.spec.family == "gemma3"

    def _read_settings(self, stated: dict[str, Any], family: Any, text: TextAssets) -> None:
        target = self._target
        with quiet_transformers() as transformers:
            config = transformers.CONFIG_MAPPING[stated["model_type"]].from_dict(stated)
        self._tower, self._text_config = TOWERS[family](config), config.text_config
        processor = load_processor(target.folder, target.name if target.revision else None, family)
        self.spec = spec = VisionSpec(
            family=family,
            output_size=target.stated.hidden_size,
            token_id=config.image_token_id,
            **self._tower.settings,
            **settings_of(processor, family, self._tower.settings),
        )
        patches = (spec.most_pixels // spec.patch_size**2) or (
            spec.tile_size // spec.patch_size
        ) ** 2
        self.architecture = replace(self._tower.architecture, context_length=patches)
        looks_ahead = any(map(self._looks_ahead, target.stated.windows))
        if patches > MAX_PATCHES or (looks_ahead and patches > MAX_LOOKAHEAD * spec.merged):
            raise UnsupportedModelError(f"a tile of {patches:,} patches is too large")
        if text.tokenizer.token_to_id(spec.token) != spec.token_id:
            raise UnsupportedModelError(f"the tokenizer's {spec.token} is not {spec.token_id}")
        if target.stated.layer_input_size and self._text_config.pad_token_id:
            raise UnsupportedModelError("a pad_token_id other than 0 is not implemented")
        prove_images(processor, spec)

    def _require_weights(self) -> None:
        with torch.device("meta"):
            for name, weight in Encoder(self.architecture, self.spec).named_parameters():
                found = self._made(self._tower.weights[name], loads=False).shape
                if found != weight.shape:
                    raise UnsupportedModelError(
                        f"its encoder's {name} has shape {[*found]}, not {[*weight.shape]}"
                    )
            for recipe in self._tower.tables.values():
                self._made(recipe, loads=False)

    def _made(self, recipe: Recipe, loads: bool = True) -> Tensor:
        def read(name: str) -> Tensor:
            if not ((stored := self._stored.get(name)) and stored.is_plain):
                raise UnsupportedModelError(f"it has no floating-point tensor {name}")
            return stored.load().float() if loads else torch.empty(stored.shape)

        return (read(recipe) if isinstance(recipe, str) else recipe(read)).contiguous()


def _usual_name(name: str) -> str:
    """Checkpoints of transformers 4 and 5 nest the same tensors in different ways."""
    return re.sub(r"^vision_tower\.vision_model\.", "vision_tower.", name.removeprefix("model."))
