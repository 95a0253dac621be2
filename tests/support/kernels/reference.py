"""What each native operator computes, in plain float64 NumPy."""

import math
from dataclasses import replace

import numpy as np

ACTIVATIONS = {
    "none": lambda y: y,
    "silu": lambda y: y / (1 + np.exp(-y)),
    "gelu": lambda y: y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2,
    "gelu_tanh": lambda y: y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2,
    "relu": lambda y: np.maximum(y, 0),
    "relu2": lambda y: np.maximum(y, 0) ** 2,
    "sigmoid": lambda y: 1 / (1 + np.exp(-y)),
}
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu"}
GATED["clamped_swiglu"] = "clamped_silu"
FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()  # OCP's E2M1, by its four bits


def rms_norm(x, weight, epsilon):
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + epsilon) * weight


def linear(
    x,
    halves,
    norm_weight=None,
    residual=None,
    epsilon=0.0,
    activation=None,
    norm_bias=None,
    bias=0,
    input_scales=1,
):
    x = x.astype(np.float64)
    if norm_bias is not None:
        x = rms_norm(x - x.mean(axis=1, keepdims=True), norm_weight, epsilon) + norm_bias
    elif norm_weight is not None:
        x = rms_norm(x, norm_weight, epsilon)
    y, *gated = np.split(x * input_scales @ np.concatenate(halves).T + bias, len(halves), axis=1)
    activation = activation or ("swiglu" if gated else "none")
    if activation == "clamped_swiglu":
        y = ACTIVATIONS["silu"](1.702 * y.clip(max=7)) / 1.702 * (gated[0].clip(-7, 7) + 1)
    else:
        y = ACTIVATIONS[GATED[activation]](y) * gated[0] if gated else ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


def experts(
    x,
    halves,
    down,
    router_logits,
    chosen,
    normalize,
    activation=None,
    bias=None,
    down_bias=None,
    choice_bias=None,
    share_epsilon=0,
):
    """`x` is normed already. The matrices and their biases have the experts as their first axis."""
    shares = np.exp(router_logits.astype(np.float64))
    shares /= shares.sum(axis=1, keepdims=True) if choice_bias is None else 1 + shares
    scores = shares if choice_bias is None else shares + choice_bias
    shares[scores < np.sort(scores)[:, -chosen, None]] = 0
    if normalize:
        shares /= shares.sum(axis=1, keepdims=True) + share_epsilon
    outputs = [
        linear(x, own, activation=activation, bias=0 if bias is None else bias[expert]) @ last.T
        for expert, (*own, last) in enumerate(zip(*halves, down, strict=True))
    ]
    return np.einsum("re,erh->rh", shares, outputs) + (0 if bias is None else shares @ down_bias)


def softcap(x, cap):
    return cap * np.tanh(x / cap) if cap else x


def causal_conv(x, weight, bias, activation):
    """Over one text, as is the next."""
    padded = np.pad(x.astype(np.float64), [(len(weight) - 1, 0), (0, 0)])
    sums = [(padded[token : token + len(weight)] * weight).sum(0) for token in range(len(x))]
    return ACTIVATIONS[activation](np.array(sums) + bias)


def delta_rule(
    qkv, gates, log_rate, time_bias, gain, key_heads, value_heads, key_size, value_size, epsilon
):
    state, outputs = np.zeros((value_heads, key_size, value_size)), []
    for row, (time, strength) in zip(qkv, np.float64(gates).reshape(len(qkv), 2, -1), strict=True):
        pair, value = np.split(np.float64(row), [2 * key_heads * key_size])
        pair = pair.reshape(2, key_heads, key_size).repeat(value_heads // key_heads, axis=1)
        query, key = pair / np.sqrt((pair**2).sum(2, keepdims=True) + 1e-6)
        state *= np.exp(-np.exp(log_rate) * np.logaddexp(0, time + time_bias))[:, None, None]
        error = value.reshape(value_heads, -1) - np.einsum("hk,hkv->hv", key, state)
        state += np.einsum("h,hk,hv->hkv", ACTIVATIONS["sigmoid"](strength), key, error)
        outputs.append(
            rms_norm(np.einsum("hk,hkv->hv", query / key_size**0.5, state), gain, epsilon)
        )
    return np.reshape(outputs, (len(qkv), -1))


def selective_scan(
    qkv, times, output_gate, log_rate, time_bias, gain, skip, key_heads, key_size, epsilon, **sizes
):
    """In Mamba-2's dual form, which has no state: it weighs earlier tokens as attention does."""
    count, heads = times.shape
    pair, values = np.split(np.float64(qkv), [2 * key_heads * key_size], axis=1)
    pair = pair.reshape(count, 2, key_heads, key_size).repeat(heads // key_heads, axis=2)
    values = values.reshape(count, heads, -1)
    steps = np.logaddexp(0, np.float64(times) + time_bias)
    elapsed = np.cumsum(steps * np.exp(np.float64(log_rate)), axis=0)
    decays = np.exp(np.minimum(elapsed - elapsed[:, None], 0)) * np.tri(count)[..., None]
    weights = np.einsum("thk,shk->tsh", pair[:, 0], pair[:, 1]) * decays * steps
    outputs = np.einsum("tsh,shv->thv", weights, values) + values * skip[:, None]
    groups = (outputs.reshape(count, -1) * output_gate).reshape(count, key_heads, -1)
    return rms_norm(groups, gain.reshape(key_heads, -1), epsilon).reshape(count, -1)


def unpack_integers(tag, values, scales):
    """A CPU layout's integers [outputs, inputs] and their scales, by docs/bundle.md."""
    sizes = {word[0]: int(word[1:]) for word in tag.split("-")[1:]}
    panels, spans, _ = scales.shape
    if tag.startswith(("int4", "mxfp4")):
        values = np.concatenate([values & 15, values >> 4], axis=2)
    integers = values.reshape(panels, -1, 16, 4).transpose(0, 2, 1, 3).reshape(panels * 16, -1)

    def spread(own, inputs):
        return own.reshape(panels * 16, -1).repeat(inputs, axis=1)[:, : integers.shape[1]]

    if "s" in sizes:
        pairs = scales[..., 16:].reshape(panels, spans, -1, 16, 2).transpose(0, 3, 1, 2, 4)
        bases, steps = divmod(spread(pairs, sizes["s"]).astype(np.int64), 64)
    elif tag.startswith("mxfp4"):
        integers, bases, steps = 2 * FP4[integers], 0, 1
    else:
        bases, steps = 8 if tag.startswith("int4") else 128, 1
    scales = spread(scales[..., :16].view(np.float16).transpose(0, 2, 1), sizes["g"])
    return integers.astype(np.int64) * steps - bases, scales.astype(np.float64)


def unpack_words(words, scales, fp4=False):
    """A GPU's int8, int4 or FP4 weights [..., inputs], by docs/bundle.md."""
    bits = words.shape[-1] // scales.shape[-1]
    halves = words.view(np.uint16).reshape(*words.shape, 1, 2)
    levels = halves >> np.arange(0, 16, bits)[:, None] & 2**bits - 1
    levels = FP4[levels] if fp4 else levels - 2.0 ** (bits - 1)
    return levels.reshape(*words.shape[:-1], -1) * scales.repeat(32, axis=-1)


def rotate(vectors, rotary):
    cos, sin = np.split(rotary.astype(np.float64), 2)
    first, second, rest = np.split(vectors, [len(cos), 2 * len(cos)], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def as_bidirectional(batch):
    """Returns the batch with the mask that a bidirectional layer uses in place of its own."""
    last_rows = np.repeat(batch.row_starts[1:] - 1, np.diff(batch.row_starts))
    return replace(batch, tree_mask=batch.tree_mask[last_rows])


class TreeAttention:
    """Keeps its cache as a dict of slots, so it shares no layout with the operators."""

    def __init__(self, heads, kv_heads, head_size, page_size, dtype, window=0, cap=0, sinks=None):
        self.sinks = np.full(heads, -np.inf) if sinks is None else sinks.astype(np.float64)
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.page_size, self.dtype, self.window, self.cap = page_size, dtype, window, cap
        self.cache = {}

    def __call__(self, qkv, rotary, batch):
        qkv = qkv.reshape(len(qkv), -1, self.head_size)
        queries, keys, values = np.split(qkv, [self.heads, self.heads + self.kv_heads], axis=1)
        for source, destination in batch.moves:
            self.cache[destination] = self.cache[source]
        live = [row for row, slot in enumerate(batch.slots) if slot >= 0]
        for row in live:
            entry = np.stack([rotate(keys[row], rotary[row]), values[row]])
            self.cache[batch.slots[row]] = self._stored(entry)

        output = np.zeros(queries.shape)
        for row in live:
            seen = np.stack([self.cache[slot] for slot in self._slots_seen_by(row, batch)])
            seen = seen.repeat(self.heads // self.kv_heads, axis=2)  # [entries, 2, heads, size]
            scores = np.einsum("hd,nhd->hn", rotate(queries[row], rotary[row]), seen[:, 0])
            scores = softcap(scores / self.head_size**0.5, self.cap)
            weights = np.exp(scores - np.logaddexp.reduce(np.c_[scores, self.sinks], 1)[:, None])
            output[row] = np.einsum("hn,nhd->hd", weights, seen[:, 1])
        return output.reshape(len(qkv), -1)

    def _stored(self, entry):
        if self.dtype is not np.int8:
            return entry.astype(self.dtype).astype(np.float64)
        scales = np.abs(entry).max(axis=-1, keepdims=True) / 127
        return (entry / scales).round() * scales

    def _slots_seen_by(self, row, batch):
        sequence = np.searchsorted(batch.row_starts, row, side="right") - 1
        prefix = batch.prefix_lens[sequence]
        bits = np.unpackbits(batch.tree_mask[row].view(np.uint8), bitorder="little")
        entries = np.concatenate([np.arange(prefix), prefix + np.flatnonzero(bits)])[-self.window :]
        pages = batch.page_table[sequence][entries // self.page_size]
        return pages * self.page_size + entries % self.page_size
