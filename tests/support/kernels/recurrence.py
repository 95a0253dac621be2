"""The cases that every implementation of the recurrent operators must pass."""

import numpy as np
import pytest

from specc.models.architecture import Architecture
from specc.models.layer_specs import AttentionSpec, DeltaSpec, MlpSpec, ScanSpec
from specc.models.recurrent import CausalConv, DeltaRule, SelectiveScan
from specc.runtime.bundle.contract import decoder_contract, state_sizes
from specc.runtime.execution.sequence import KvSequence
from support.bundles import path_to, random_tree
from support.kernels import reference

PAGES, VOCAB_SIZE = 32, 50
DELTA = {"key_heads": 2, "value_heads": 6, "key_size": 32, "value_size": 48}
SPEC = DeltaSpec(**DELTA, epsilon=0.01, taps=4, bias=True)
ARCHITECTURE = Architecture.uniform(
    *(1, AttentionSpec(1, 1, 16), MlpSpec(16)),
    **{"family": "", "vocab_size": VOCAB_SIZE, "context_length": 99, "hidden_size": 16},
    **{"norm_epsilon": 0.01, "tied_embeddings": False, "recurrent": True},
).with_each("mixer", [SPEC])
SPECS = {CausalConv: SPEC.conv, DeltaRule: SPEC, SelectiveScan: ScanSpec(**vars(SPEC))}
CHANNELS = SPEC.conv.channels  # a task and a half


def normal(seed, *shape):
    """fp16 holds these numbers exactly."""
    return np.float32(np.random.default_rng(seed).standard_normal(shape).astype(np.float16))


# By token, and then the weights.
ROWS = {
    CausalConv: {"input": normal(0, VOCAB_SIZE, CHANNELS)},
    DeltaRule: {"qkv": normal(1, VOCAB_SIZE, CHANNELS), "gates": 4 * normal(2, VOCAB_SIZE, 12)},
    SelectiveScan: {
        "qkv": normal(1, VOCAB_SIZE, CHANNELS),
        "times": 4 * normal(2, VOCAB_SIZE, 6),
        "output_gate": normal(8, VOCAB_SIZE, SPEC.width),
    },
}
WEIGHTS = {
    CausalConv: {"weight": normal(3, 4, CHANNELS), "bias": normal(4, CHANNELS)},
    DeltaRule: {
        "log_rate": normal(5, 6).round(0) - 2,
        "time_bias": normal(6, 6),
        "gain": normal(7, 48),
    },
}
WEIGHTS[SelectiveScan] = WEIGHTS[DeltaRule] | {"gain": normal(7, SPEC.width), "skip": normal(9, 6)}
ATTRIBUTES = dict.fromkeys(SPECS, DELTA | {"epsilon": 0.01}) | {CausalConv: {"activation": "silu"}}
REFERENCES = {
    CausalConv: reference.causal_conv,
    DeltaRule: reference.delta_rule,
    SelectiveScan: reference.selective_scan,
}
each_operator = pytest.mark.parametrize("operator", SPECS)


def recurrence(operator, tokens):
    rows = (table[tokens] for table in ROWS[operator].values())
    return REFERENCES[operator](*rows, **WEIGHTS[operator], **ATTRIBUTES[operator])


def rows_and_their_texts(layer, rng, node_counts):
    """Two sequences share each call. A tree grows over two calls, as a draft model's does."""
    texts = {KvSequence(layer.pool): rng.integers(VOCAB_SIZE, size=n).tolist() for n in (1, 9)}
    outputs = layer(*(sequence.extend_chain(text, 0) for sequence, text in texts.items()))
    yield from zip(
        outputs, [t[: n + 1] for t in texts.values() for n in range(len(t))], strict=True
    )
    for count in node_counts:
        trees = {sequence: random_tree(rng, count, VOCAB_SIZE) for sequence in texts}
        for nodes in filter(None, (range(cut := int(rng.integers(count))), range(cut, count))):
            part = slice(nodes.start, nodes.stop)
            outputs = layer(
                *(s.extend(t.tokens[part], t.parents[part], 0) for s, t in trees.items())
            )
            paths = [texts[s] + path_to(tree, node) for s, tree in trees.items() for node in nodes]
            yield from zip(outputs, paths, strict=True)
        for sequence, tree in trees.items():
            sequence.commit(tree.path_to(node := int(rng.integers(count))))
            texts[sequence] = texts[sequence] + path_to(tree, node)


def blank_states(operator):
    """Returns the states and the tail. Nothing unwritten may reach an output, so they hold NaN."""
    specs = map(decoder_contract(ARCHITECTURE).states.get, operator(SPECS[operator], 0).state_names)
    return [np.full(spec.resolve(state_sizes(PAGES)), np.nan, spec.dtype) for spec in specs]
