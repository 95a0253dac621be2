"""Reads a Hugging Face checkpoint: its config, and its safetensors as the decoder's weights."""

import re
from functools import cached_property

from specc.compiler.sources.adapter import ADAPTER_CONFIG, Adapter
from specc.compiler.sources.base import ReadWeight, stored_type, with_window_pool, within_limits
from specc.compiler.sources.files import read_json
from specc.compiler.sources.hub import checkpoint_folder, name_and_revision
from specc.compiler.sources.quantised import Quantisation
from specc.compiler.sources.tensor_files import tensors_in, weight_files
from specc.compiler.sources.text_assets import TextAssets, read_text_assets
from specc.compiler.sources.weights import Stored, Weights
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families import FAMILIES, read_architecture, text_config
from specc.models.head_formats import is_head
from specc.runtime.errors import SpeccError

# In a multimodal checkpoint. No text ever reaches its other models.
_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.")
_OTHER_MODELS = re.compile(
    r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."
)
_MTP = "mtp."  # transformers leaves such a head out


class CheckpointSource:
    def __init__(
        self, source: str, revision: str | None = None, adapter: str | None = None
    ) -> None:
        self._source = source
        self._folder = folder = checkpoint_folder(source, with_weights=False, revision=revision)
        self.name, self.revision = name_and_revision(source, folder)
        has_adapter = (folder / ADAPTER_CONFIG).is_file()
        if not (folder / "config.json").is_file():
            raise SpeccError(
                f"{source} is an adapter; name its base model, and add --adapter {source}"
                if has_adapter
                else f"{source} has no config.json; give a checkpoint, or a .gguf or .onnx file"
            )
        # As in transformers, an adapter that lies beside the weights is applied.
        self._adapters = [Adapter(source, self.revision)] if has_adapter else []
        self._adapters += [Adapter(adapter)] if adapter else []
        self.config = config = dict(text_config(read_json(folder / "config.json")))
        if is_head(config):
            raise SpeccError(
                f"{source} is a draft head; give it as the --draft of its target, "
                f"and to tune it add --head"
            )
        try:
            self._quantisation = Quantisation(config.pop("quantization_config", None) or {})
            self.stated = with_window_pool(within_limits(read_architecture(config)))
        except UnsupportedModelError as error:
            raise SpeccError(f"cannot compile {source}: {error}") from error
        self.stored_as = stored_type(config)
        if self._quantisation.fits_int4 and not self._adapters:
            self.stored_as = "int4"

    @property
    def architecture(self) -> Architecture:
        """Only the weights can say whether a head is really tied."""
        return self._weights.architecture if self.stated.tied_embeddings else self.stated

    def read_text_assets(self) -> TextAssets:
        return read_text_assets(self._folder, self._source if self.revision else None)

    def open_weights(self) -> ReadWeight:
        return self._weights.read

    @cached_property
    def mtp_tensors(self) -> dict[str, Stored]:
        """Those of its multi-token prediction head, if it has one."""
        if not FAMILIES[self.stated.family].has_mtp:
            return {}
        return {k.removeprefix(_MTP): t for k, t in self._stored.items() if k.startswith(_MTP)}

    @cached_property
    def _weights(self) -> Weights:
        head = {_MTP + key for key in self.mtp_tensors}
        own = {key: tensor for key, tensor in self._stored.items() if key not in head}
        return Weights(own, FAMILIES[self.stated.family], self.config, self.stated, self._folder)

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        folder = checkpoint_folder(self._source, with_weights=True, revision=self.revision)
        stored: dict[str, Stored] = {}
        for tensor in (tensor for path in weight_files(folder) for tensor in tensors_in(path)):
            if stored.setdefault(self._key(tensor.name), tensor) is not tensor:
                raise SpeccError(f"{folder} holds {tensor.name} twice; download it again")
        stored = {key: own for key, own in stored.items() if not _OTHER_MODELS.match(own.name)}
        stored = self._quantisation.unpacked(stored)
        for adapter in self._adapters:
            stored = adapter.applied(stored, self._key)
        return stored

    def _key(self, name: str) -> str:
        return _TEXT_MODEL.sub("", name).removeprefix(FAMILIES[self.stated.family].prefix)
