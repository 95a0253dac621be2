"""Reads a Hugging Face checkpoint: its config, and its safetensors as the decoder's weights."""

import re
from collections.abc import Iterable
from functools import cached_property

from specc.compiler.sources.base import (
    ReadWeight,
    refusing,
    stored_type,
    with_window_pool,
    within_limits,
)
from specc.compiler.sources.checkpoints.adapter import Adapter
from specc.compiler.sources.checkpoints.adapter_config import ADAPTER_CONFIG
from specc.compiler.sources.checkpoints.quantised import Quantisation
from specc.compiler.sources.checkpoints.tensor_files import tensors_in, weight_files
from specc.compiler.sources.files import read_json
from specc.compiler.sources.hub import checkpoint_folder, name_and_revision, tensors_to_fetch
from specc.compiler.sources.text.text_assets import TextAssets, read_text_assets
from specc.compiler.sources.weights import Stored, Weights, by_expert, require_names
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families import FAMILIES, read_architecture, reading_config, text_config
from specc.models.head_formats import is_head
from specc.runtime.errors import SpeccError

# These match names in a multimodal checkpoint, whose other models never see text.
_TEXT_MODEL = re.compile(r"^(model\.)?(language|text)_model\.")
_OTHER_MODELS = re.compile(
    r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector"
    r"|vision_embedder|vision_model|connector)\."
)
_MTP = "mtp."  # transformers never loads such a head.


class CheckpointSource:
    def __init__(
        self, source: str, revision: str | None = None, adapter: str | None = None
    ) -> None:
        self._source = source
        self.folder = folder = checkpoint_folder(source, with_weights=False, revision=revision)
        self.name, self.revision = name_and_revision(source, folder)
        has_adapter = (folder / ADAPTER_CONFIG).is_file()
        if not (folder / "config.json").is_file():
            raise SpeccError(
                f"{source} is an adapter; name its base model, and add --adapter {source}"
                if has_adapter
                else f"{source} has no config.json; give a checkpoint, or a .gguf or .onnx file"
            )
        self.config = config = dict(text_config(read_json(folder / "config.json")))
        if is_head(config):
            raise SpeccError(
                f"{source} is a draft head; give it as the --draft of its target, "
                f"and to tune it add --head"
            )
        with refusing(source), reading_config():
            self._quantisation = Quantisation(config.pop("quantization_config", None) or {})
            self.stated = with_window_pool(within_limits(read_architecture(config)))
        self._family = FAMILIES[self.stated.family]
        if self.revision and (names := tensors_to_fetch(source, folder)):
            self._require_names(names)
        # As in transformers, an adapter that lies beside the weights is applied.
        adapters = [(source, self.revision)] if has_adapter else []
        adapters += [(adapter, None)] if adapter else []
        self._adapters = [Adapter(*own, self._key, self._family, self.stated) for own in adapters]
        self.is_in_4_bits = self._quantisation.is_in_4_bits and not adapters
        self.stored_as = (not adapters and self._quantisation.kept_as) or stored_type(config)

    @property
    def architecture(self) -> Architecture:
        """The true architecture. Only the weights can say whether the output head is tied."""
        return self._weights.architecture if self.stated.tied_embeddings else self.stated

    def read_text_assets(self) -> TextAssets:
        return read_text_assets(self.folder, self._source if self.revision else None)

    def open_weights(self) -> ReadWeight:
        return self._weights.read

    @property
    def may_have_mtp(self) -> bool:
        """Whether its family has multi-token prediction heads. It needs no weights to say."""
        return self._family.has_mtp

    @cached_property
    def mtp_tensors(self) -> dict[str, Stored]:
        """The tensors of the checkpoint's multi-token prediction head, if it has one."""
        if not self._family.has_mtp:
            return {}
        return {k.removeprefix(_MTP): t for k, t in self._stored.items() if k.startswith(_MTP)}

    @property
    def other_tensors(self) -> dict[str, Stored]:
        """The tensors of a multimodal checkpoint's other models, by their stored names."""
        if any(adapter.changes_other_models for adapter in self._adapters):
            raise UnsupportedModelError("an adapter for its vision encoder is not implemented")
        return {tensor.name: tensor for tensor in self._tensors if _OTHER_MODELS.match(tensor.name)}

    @cached_property
    def _tensors(self) -> list[Stored]:
        folder = checkpoint_folder(self._source, with_weights=True, revision=self.revision)
        return [tensor for path in weight_files(folder) for tensor in tensors_in(path)]

    @cached_property
    def _weights(self) -> Weights:
        own = {key: tensor for key, tensor in self._stored.items() if not key.startswith(_MTP)}
        return Weights(own, self._family, self.config, self.stated, self.folder)

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        named = {tensor.name: tensor for tensor in self._tensors}
        names = self._keyed(tensor.name for tensor in self._tensors)
        stored = self._quantisation.unpacked({key: named[name] for key, name in names.items()})
        stored = by_expert(stored, self._family)
        for adapter in self._adapters:
            stored = adapter.applied(stored)
        return stored

    def _require_names(self, listed: Iterable[str]) -> None:
        """Checks the tensors' names in a hub model's index, to refuse it before the download."""
        names = self._quantisation.unpacked_names(self._keyed(listed))
        names = {key: name for key, name in names.items() if not key.startswith(_MTP)}
        require_names(names, self._family, self.stated, self.name)

    def _keyed(self, names: Iterable[str]) -> dict[str, str]:
        keyed: dict[str, str] = {}
        for name in names:
            if (key := self._key(name)) in keyed:
                raise SpeccError(f"{self.folder} holds {name} twice; download it again")
            if key is not None:
                keyed[key] = name
        return keyed

    def _key(self, name: str) -> str | None:
        """Returns the family's name for a tensor, or None if it is not the text model's."""
        if _OTHER_MODELS.match(name):
            return None
        return self._family.usual_name(_TEXT_MODEL.sub("", name).removeprefix(self._family.prefix))
