"""Merges a LoRA adapter, as PEFT saves it, into the weights as they are read."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from specc.compiler.sources.files import read_json
from specc.compiler.sources.hub import checkpoint_folder
from specc.compiler.sources.tensor_files import tensors_in
from specc.compiler.sources.weights import Stored
from specc.runtime.errors import SpeccError

ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Each makes an adapter more than a sum of two matrices' product and the weight.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "lora_bias", "layer_replication", "alpha_pattern"),
    *("alora_invocation_tokens", "target_parameters", "trainable_token_indices"),
)
_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.weight)?")


class Adapter:
    def __init__(self, source: str, revision: str | None = None) -> None:
        self._source, self._revision = source, revision
        folder = checkpoint_folder(source, with_weights=False, revision=revision)
        self._config = config = read_json(folder / ADAPTER_CONFIG)
        if config.get("peft_type") != "LORA":
            raise SpeccError(f"{source} has no {ADAPTER_CONFIG} whose peft_type is LORA")
        obstacles = [name for name in _UNSUPPORTED if config.get(name)]
        if config.get("init_lora_weights", True) not in (True, False, "gaussian"):
            obstacles.append("init_lora_weights")  # such as PiSSA, which also changes the base
        if obstacles:
            raise SpeccError(
                f"the adapter in {source} sets {obstacles[0]}, which is not implemented; merge it "
                "with peft's merge_and_unload"
            )

    def applied(self, base: Mapping[str, Stored], key: Callable[[str], str]) -> dict[str, Stored]:
        """`key` gives a tensor's name in `base`, from its name in a model."""
        path = checkpoint_folder(self._source, True, self._revision) / _ADAPTER_WEIGHTS
        if not path.is_file():
            raise SpeccError(
                f"{self._source} has no {path.name}, and specc never unpickles weights"
            )
        own = {key(t.name.removeprefix("base_model.model.")): t for t in tensors_in(path)}
        factors = {name: found for name in own if (found := _FACTOR.fullmatch(name))}
        # The others are modules that were trained whole.
        whole = {name.replace(".base_layer.", "."): own[name] for name in own.keys() - factors}
        merged = {**base, **whole}
        for name, found in factors.items():
            target, partner = (
                f"{found[1]}.weight",
                name[: found.start(3)] + "{}" + name[found.end(3) :],
            )
            down, up = (own.get(partner.format(letter)) for letter in "AB")
            transposed = bool(found[2] or self._config.get("fan_in_fan_out"))
            shape = down and up and [up.shape[0], down.shape[-1]][:: -1 if transposed else 1]
            if not (down and up and target in merged and merged[target].shape == shape):
                raise SpeccError(
                    f"{own[name].name} in {self._source} fits no weight of this model; give the "
                    "base model that the adapter was trained on"
                )
            if found[3] == "A":
                load = partial(self._merge, merged[target], down, up, transposed)
                merged[target] = merged[target]._replace(load=load)
        return merged

    def _merge(self, weight: Stored, down: Stored, up: Stored, transposed: bool) -> Tensor:
        rank = down.shape[0]
        scale = self._config.get("lora_alpha", 8) / rank ** (
            0.5 if self._config.get("use_rslora") else 1
        )
        change: Tensor = up.load().float() @ down.load().float() * scale
        return weight.load().float() + (change.T if transposed else change)
