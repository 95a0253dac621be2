"""Works out what each of a foreign graph's inputs is for, and what to feed it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ValueInfoProto, helper

from specc.models.architecture import UnsupportedModelError

Arrays = dict[str, NDArray[Any]]


class Inputs:
    """Sorts the inputs by their names, which every exporter takes from transformers."""

    def __init__(self, values: Sequence[ValueInfoProto]) -> None:
        types = {value.name: value.type.tensor_type for value in values}
        self._dtypes = {n: helper.tensor_dtype_to_np_dtype(t.elem_type) for n, t in types.items()}
        self._dims = {
            n: [d.dim_param or d.dim_value for d in t.shape.dim] for n, t in types.items()
        }
        self._masks = [name for name in types if "attention_mask" in name]
        self._positions = [name for name in types if "position" in name]
        self._counts = [name for name in types if "logits_to_keep" in name]
        others = [n for n in types if n not in (*self._masks, *self._positions, *self._counts)]
        tokens = [n for n in others if self._dtypes[n].kind == "i" and len(self._dims[n]) == 2]
        self.pasts = [n for n in others if len(self._dims[n]) == 4 and "past" in n.lower()]
        if not tokens:
            raise UnsupportedModelError(
                f"it takes {', '.join(types) or 'nothing'} and no token ids, like a vision model"
            )
        self.tokens = "input_ids" if "input_ids" in tokens else tokens[0]
        if strangers := [n for n in others if n not in (self.tokens, *self.pasts)]:
            raise UnsupportedModelError(
                f"it takes {strangers[0]}, like an encoder or a part of a larger model"
            )

        batch, length = self._dims[self.tokens]
        # Optimum's old decoder_with_past_model.onnx is right only for one token a call.
        self.one_at_a_time = bool(self.pasts) and (
            length == 1 or any(str(self._dims[mask][-1]).endswith("+ 1") for mask in self._masks)
        )
        self._batch = batch if isinstance(batch, int) and batch else 1
        if isinstance(length, int) and length and not self.one_at_a_time:
            raise UnsupportedModelError(
                f"{self.tokens} always holds {length} tokens, so it needs a dynamic sequence axis"
            )

    def for_text(self, tokens: NDArray[np.int64]) -> Arrays:
        """Returns every input but the KV cache, for the call that reaches the end of this text."""
        first = len(tokens) - 1 if self.one_at_a_time else 0
        rows = {self.tokens: tokens[first:]}
        rows |= dict.fromkeys(self._masks, np.ones_like(tokens))
        rows |= dict.fromkeys(self._positions, np.arange(first, len(tokens)))
        feeds = {
            name: np.tile(row, (self._batch, 1)) if len(self._dims[name]) == 2 else row
            for name, row in rows.items()
        }
        feeds |= {n: np.tile(0, [1] * len(self._dims[n])) for n in self._counts}  # 0 keeps all.
        return {name: array.astype(self._dtypes[name]) for name, array in feeds.items()}

    def no_past(self, head_size: int) -> Arrays:
        """Returns an empty KV cache. `head_size` is used if the graph does not declare it."""

        def empty(name: str) -> NDArray[Any]:
            _, heads, _, size = self._dims[name]
            size = size if isinstance(size, int) else head_size
            return np.zeros((self._batch, int(heads), 0, size), self._dtypes[name])

        return {name: empty(name) for name in self.pasts}
