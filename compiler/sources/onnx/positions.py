"""Reads a graph's RoPE, learned positions, sliding windows and context length.

Each is taken from what the source graph itself computes, so no formula or scaling need be known.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from specc.compiler.sources.onnx.graph import EvaluationError
from specc.compiler.sources.onnx.patterns.attention import Attention, Mask
from specc.compiler.sources.onnx.patterns.matmuls import Floats
from specc.compiler.sources.onnx.patterns.skeleton import Skeleton
from specc.compiler.sources.onnx.probe import SHORT, Probe
from specc.models.architecture import UnsupportedModelError
from specc.runtime.limits import MAX_MASK_LENGTH

Table = Callable[[int], Floats]  # It returns a table's rows for a text of this length.


@dataclass(frozen=True, kw_only=True)
class Positions:
    context_length: int
    rotary: Floats | None  # Each row holds cosines, and then sines.
    learned: Floats | None
    windows: tuple[int, ...]


def read_positions(probe: Probe, skeleton: Skeleton, context: int, stated_window: int) -> Positions:
    """`context` is cut to the longest text for which all of this is known and stays the same."""
    attentions = [layer.attention for layer in skeleton.layers]
    rope = _rope(probe, attentions)
    learned: Table | None = partial(probe.rows, skeleton.positions) if skeleton.positions else None
    for table in filter(None, (rope, learned)):
        context = _longest_text(table, context)

    length = min(context, MAX_MASK_LENGTH)
    found: dict[str, int] = {}
    windows = []
    for attention in attentions:
        limits = [attention.window]
        for mask in attention.masks:
            if (key := probe.fingerprint(mask.value)) not in found:
                found[key] = _window(probe, mask, length)
            limits.append(found[key])
        windows.append(min(filter(None, limits), default=0))
    if found and stated_window >= length:  # The masks may have a window too long to have been seen.
        context = min(context, stated_window)
    return Positions(
        context_length=context,
        rotary=rope(context) if rope else None,
        learned=learned(context) if learned else None,
        windows=tuple(windows),
    )


def _rope(probe: Probe, attentions: Sequence[Attention]) -> Table | None:
    tables = [_layer_rope(probe, attention) for attention in attentions]
    first, *others = (table(SHORT) if table else None for table in tables)
    if not all(np.array_equal(first, other) for other in others):  # type: ignore[arg-type]
        raise UnsupportedModelError("its layers have different rotary embeddings")
    return tables[0]


def _layer_rope(probe: Probe, attention: Attention) -> Table | None:
    if caches := attention.rotary_caches:
        return lambda length: np.hstack([probe.rows(cache, length) for cache in caches])
    factors = probe.distinct([factor.value for factor in attention.factors])
    if not (angles := [value for value in factors if probe.side(value).size > 1]):
        return None
    # At position 0 only the cosines are not 0. Spelt out, RoPE holds each angle twice.
    starts = {value: probe.rows(value, SHORT) for value in angles}
    by_kind = {bool(start[0].any()): value for value, start in starts.items()}
    if len(by_kind) != 2 or len({start.tobytes() for start in starts.values()}) != 2:
        raise UnsupportedModelError("its queries and keys are multiplied by something besides rope")
    return lambda length: np.hstack(
        [np.hsplit(probe.rows(by_kind[is_cosine], length), 2)[0] for is_cosine in (True, False)]
    )


def _longest_text(table: Table, limit: int) -> int:
    """Returns the length past which a table ends, or changes as some RoPE scalings do."""
    start = table(SHORT)

    def fails(length: int) -> bool:
        try:
            return not np.allclose(table(length)[:SHORT], start, rtol=0, atol=1e-5)
        except EvaluationError:
            return True

    return bisect_left(range(limit), True, lo=SHORT, key=fails) - 1 if fails(limit) else limit


def _window(probe: Probe, mask: Mask, length: int) -> int:
    """Returns how many positions the last token of a text sees, or 0 if it sees all."""
    last = probe.side(mask.value, length).ravel()[-length:]
    seen = last != mask.hides if last.dtype == bool else last > -1000
    if last.dtype != bool and last[seen].any():
        raise UnsupportedModelError("its attention adds a bias to the scores, as ALiBi does")
    count = int(seen.sum())
    if not seen[-count:].all():
        raise UnsupportedModelError("its attention mask is neither causal nor a sliding window")
    return 0 if seen.all() else count
