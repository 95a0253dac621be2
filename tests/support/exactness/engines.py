"""Holds an engine against transformers, and against itself in other trees, batches and chunks."""

from itertools import pairwise

import numpy as np

from specc.runtime.bundle.files import Bundle
from specc.runtime.execution.runner import open_runner
from specc.runtime.execution.sequence import KvSequence
from support.bundles import path_to, random_tree
from support.kernels.host_gpu import HostGpuBackend

VOCAB_SIZE = 256


def logits_by_text(runner, seed=0):
    """Returns some texts' logits, after asserting that they have the same bits however they come.

    First two sequences share each call, with prompts in random chunks and two random trees.
    Then each sequence runs alone: its prompt whole, and the rest a token at a time.
    """
    rng, found = np.random.default_rng(seed), {}
    texts = {KvSequence(runner.pool): rng.integers(VOCAB_SIZE, size=n).tolist() for n in (29, 5)}
    prompts = [tuple(text) for text in texts.values()]
    cuts = [[0, int(rng.integers(1, len(prompt))), len(prompt)] for prompt in prompts]
    for bounds in zip(*map(pairwise, cuts), strict=True):
        chunks = [prompt[slice(*own)] for prompt, own in zip(prompts, bounds, strict=True)]
        runner.run(*map(KvSequence.extend_chain, texts, chunks, (0, 0)))
    for nodes in (9, 4):
        trees = {sequence: random_tree(rng, nodes, VOCAB_SIZE) for sequence in texts}
        scores = runner.run(*(s.extend(t.tokens, t.parents, nodes) for s, t in trees.items()))
        for place, (sequence, tree) in enumerate(trees.items()):
            for node in range(nodes):
                found[(*texts[sequence], *path_to(tree, node))] = scores.row(place * nodes + node)
            texts[sequence] += path_to(tree, nodes - 1)
            sequence.commit(tree.path_to(nodes - 1))
    for prompt, (sequence, text) in zip(prompts, texts.items(), strict=True):
        sequence.close()
        runner.prefill(sequence, prompt)
        for end in range(len(prompt) + 1, len(text) + 1):
            alone = runner.prefill(sequence, text[end - 1 : end]).row(0)
            assert alone.tobytes() == found[tuple(text[:end])].tobytes(), (prompt, end)
        sequence.close()
    return found


def on_stand_in(library, path, backend=HostGpuBackend):
    bundle = Bundle(path)
    return logits_by_text(open_runner(bundle, bundle.manifest.target, backend(library)))
