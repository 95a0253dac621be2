"""Turns logits into the distribution that a request samples from, and draws its random numbers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specc.runtime.engines.base import DRAW_FORMAT, SAMPLING_FORMAT
from specc.runtime.engines.scores import Indices, Logits
from specc.runtime.options import Options

Probabilities = NDArray[np.float64]


def penalise(
    logits: Logits, tokens: Indices, history: Sequence[int], prompt_len: int, options: Options
) -> Logits:
    """Applies the penalties to the logits of `tokens`. Only repetition counts the prompt too."""
    size = int(tokens.max()) + 1
    past = np.array(history, np.int64)
    seen = np.bincount(past, minlength=size)[tokens] > 0
    written = np.bincount(past[prompt_len:], minlength=size)[tokens][seen]
    penalised, repeated, factor = logits.copy(), logits[seen], options.repetition_penalty
    penalised[seen] = (
        np.where(repeated > 0, repeated / factor, repeated * factor)
        - options.presence_penalty * (written > 0)
        - options.frequency_penalty * written
    )
    return penalised


def distribution(logits: Logits, options: Options) -> Probabilities:
    """Applies temperature, top-k, top-p and min-p in the order of transformers, and keeps ties."""
    sharpness = np.float32(1 / max(options.temperature, 1e-20))
    weights: Probabilities = np.exp((logits - logits.max()) * sharpness).astype(np.float64)
    if 0 < options.top_k < len(weights):
        weights *= logits >= np.partition(logits, -options.top_k)[-options.top_k]
    if options.top_p < 1:
        total = weights.sum()
        # Weights under this bound cannot add up to 1 - top_p, so they need no sorting.
        ranked = np.sort(weights[weights >= total * (1 - options.top_p) / len(weights)])[::-1]
        last = np.searchsorted(ranked.cumsum()[:-1], total * options.top_p)
        weights *= weights >= ranked[last]
    if options.min_p > 0:
        weights *= weights >= options.min_p  # The largest weight is 1.
    weights /= weights.sum()
    return weights


def packed_sampling(options: Options) -> bytes:
    """The part of a draw that is the same at every position."""
    sharpness = options.temperature and 1 / max(options.temperature, 1e-20)
    top_k = min(options.top_k, 2**31 - 1)
    return SAMPLING_FORMAT.pack(sharpness, top_k, options.top_p, options.min_p)


class Rng:
    """The source of all of one request's random numbers."""

    def __init__(self, seed: int | None) -> None:
        self._seeds = np.random.SeedSequence(None if seed is None else int(seed) % 2**64)
        self._generator = np.random.default_rng(self._seeds)

    def flip(self, chance: float) -> bool:
        return bool(self._generator.random() < chance)

    def pick(self, probabilities: Probabilities) -> int:
        running = probabilities.cumsum()
        return int(np.searchsorted(running, (1 - self._generator.random()) * running[-1]))

    def gumbel_factors(
        self, position: int, size: int, tokens: Indices | slice = slice(None)
    ) -> Probabilities:
        """The exponential of each token's Gumbel noise, which depends on (seed, position, token).

        It comes from the generator's raw bits, which NumPy keeps the same in every version.
        """
        bits = self._bits_at(position).random_raw((size + 1) // 2).view(np.uint32)[:size]
        factors: Probabilities = -1 / np.log((bits[tokens] + 0.5) * 2.0**-32)
        return factors

    def draw(self, position: int, options: Options) -> bytes:
        """Packs what an engine needs to sample at this position with the host's noise."""
        generator = self._bits_at(position).state["state"]
        state = (generator[name].to_bytes(16, "little") for name in ("state", "inc"))
        return DRAW_FORMAT.pack(*state, packed_sampling(options))

    @property
    def pool(self) -> NDArray[np.uint32]:
        """The words from which a GPU derives each position's generator, as `draw` does."""
        return np.array(self._seeds.pool)

    def _bits_at(self, position: int) -> np.random.PCG64:
        return np.random.PCG64(np.random.SeedSequence(self._seeds.entropy, spawn_key=(position,)))
