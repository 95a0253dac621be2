"""The part of a decoder that one process runs: by default, all of it."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from specc.models.architecture import Architecture
from specc.models.decoder import Attend, Decoder
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.offload import DiskStream, LayerStream
from specc.runtime.engines.torch.offload import PinnedStream


class DecoderPart:
    def __init__(
        self, decoder: Decoder, model: ModelEntry, stream: LayerStream | None = None
    ) -> None:
        self.decoder = decoder
        self.device = decoder.rotary_table.device
        self.dtype = next(decoder.layers.parameters()).dtype
        self._model = model
        self._stream = stream

    def __call__(
        self,
        input_ids: Tensor,
        positions: Tensor,
        logit_rows: Tensor,
        hidden_in: Tensor | None,
        attend: Attend,
    ) -> Tensor:
        """The logits, or the hidden states if the part has no head."""
        decoder, stream = self.decoder, self._stream
        hidden = decoder.embed(input_ids, positions) if hidden_in is None else hidden_in
        rotary = decoder.rotary(positions)
        for index, layer in enumerate(decoder.layers):
            if stream:
                stream.use(stream.slot_of.get(index))
            hidden = layer(hidden, rotary, attend)
        if stream:
            stream.end_pass()
        return decoder.score(hidden, logit_rows) if self._model.has_head else hidden


def load_part(
    bundle: Bundle, model: ModelEntry, device: torch.device, streamed: Sequence[int] = ()
) -> DecoderPart:
    """On the CPU, a mapped file stays the only copy of the weights."""
    stream: DiskStream | PinnedStream | None = None
    contents = {}
    if streamed:
        on_host = device.type == "cpu"
        stream = (
            DiskStream(bundle, model, streamed)
            if on_host
            else PinnedStream(bundle, model, streamed, device)
        )
        for name, (slot, offset) in stream.places.items():
            size = len(model.tensors[name].extent)
            contents[name] = torch.as_tensor(stream.slots[slot])[offset : offset + size]
    for name, array in bundle.tensors(model, but_for=contents).items():
        contents[name] = _borrow(array).to(device)
    weights = {
        name: contents[name].view(getattr(torch, tensor.dtype)).view(*tensor.shape)
        for name, tensor in model.tensors.items()
    }
    with torch.device("meta"):
        decoder = Decoder(Architecture(**model.architecture))
        if model.head_tokens:
            decoder.head = torch.nn.Linear(model.hidden_size, model.logit_count, bias=False)
    decoder.requires_grad_(False)
    decoder.load_state_dict(weights, assign=True, strict=model.has_head and model.has_embedding)
    return DecoderPart(decoder, model, stream)


def _borrow(array: NDArray[Any]) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # that it is read-only
        return torch.from_numpy(array)
