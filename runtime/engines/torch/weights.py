"""Loads a bundle's weights into the decoder: resident, or streamed a layer at a time."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from specc.models.decoder import Decoder
from specc.models.encoder import Encoder
from specc.models.heads import make_head
from specc.models.quantised import PARTS, use_quantised
from specc.runtime.bundle.contract import HIDDEN, LOGITS
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.offload import DiskStream
from specc.runtime.engines.torch.offload import PinnedStream


def empty_decoder(model: ModelEntry) -> Decoder:
    """Returns the model that an entry describes. Its weights have no values."""
    architecture = model.architecture
    with torch.device("meta"):
        decoder: Decoder
        if model.vision:
            decoder = Encoder(architecture, model.vision)
        elif model.draft_head:
            decoder = make_head(architecture, model.draft_head)
        else:
            decoder = Decoder(architecture, LOGITS in model.contract.outputs, model.feature_layers)
        if model.head_tokens:
            decoder.head = nn.Linear(architecture.hidden_size, len(model.head_tokens), bias=False)
    return decoder


def load_decoder(
    bundle: Bundle, model: ModelEntry, device: torch.device, streamed: Sequence[int] = ()
) -> Decoder:
    """On the CPU, a mapped file stays the only copy of the weights."""
    stream: DiskStream | PinnedStream | None = None
    contents = {}
    if streamed:
        where = bundle, model, streamed
        stream = DiskStream(*where) if device.type == "cpu" else PinnedStream(*where, device)
        for name, (slot, offset) in stream.places.items():
            size = len(model.tensors[name].extent)
            contents[name] = torch.as_tensor(stream.slots[slot])[offset : offset + size]
    for name, array in bundle.tensors(model, but_for=contents).items():
        contents[name] = _borrow(array).to(device)
    weights = {
        name: contents[name].view(getattr(torch, tensor.dtype)).view(*tensor.shape)
        for name, tensor in model.tensors.items()
    }
    decoder = empty_decoder(model)
    use_quantised(decoder, weights)
    weights = {name: own for name, own in weights.items() if name.rpartition(".")[2] not in PARTS}
    is_stage = bool(model.contract.of_kind(HIDDEN))  # A stage lacks the embedding or the head.
    decoder.requires_grad_(False).load_state_dict(weights, assign=True, strict=not is_stage)
    if stream:
        for index, layer in enumerate(decoder.layers):
            layer.register_forward_pre_hook(lambda *_, at=index: stream.use(stream.slot_of.get(at)))
        decoder.layers[-1].register_forward_hook(lambda *_: stream.end_pass())
    return decoder


def _borrow(array: NDArray[Any]) -> Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that the array is read-only.
        return torch.from_numpy(array)
