"""`specc check`: does tree decoding equal incremental decoding, on this machine?"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from specc.runtime import Model
from specc.runtime.bundle import Bundle
from specc.runtime.cache import CachedText
from specc.runtime.decode import DecodeLoop
from specc.runtime.engines.cpu import Cpu
from specc.runtime.options import Options
from specc.runtime.runner import Runner
from specc.runtime.tree import ROOT, TokenTree
from specc.tools.prompt_files import PromptLine, start_all

_TREES = ("auto", "1,1,1,1", "2,2,1")


def check_bundle(
    path: Path, lines: Sequence[PromptLine], options: Options, threads: int | None
) -> Iterator[tuple[str, bool]]:
    """Each comparison's name, and whether both sides were the same."""
    bundle = Bundle(path)
    loop = DecodeLoop.open(bundle, Cpu(threads))
    model = Model(bundle, loop)

    def answers(settings: Options, tree: str) -> list[list[int]]:
        streams = start_all(model, lines, replace(settings, tree=tree))
        return [stream.result().token_ids for stream in streams]

    expected = answers(options, "off")
    yield "logits of a tree's nodes, to the bit", _tree_logits_match(loop.target)
    for tree in _TREES:
        yield f"tokens with --tree {tree}", answers(options, tree) == expected
    seeded = replace(options, temperature=0.8, seed=0)
    yield "seeded samples with --tree auto", answers(seeded, "auto") == answers(seeded, "off")


def _tree_logits_match(target: Runner) -> bool:
    """Scores one path a token at a time, then again inside a tree with a decoy at every fork."""
    length = min(40, target.model.context_length)  # the tree crosses a page
    text = np.random.default_rng(0).integers(target.model.vocab_size, size=length).tolist()
    prefix, path = text[: length * 3 // 4], text[length * 3 // 4 :]
    with closing(CachedText(target.pool)) as cached:
        target.feed(cached, prefix)
        expected = [target.feed(cached, [token]).row(0).tobytes() for token in path]

    tree, node = TokenTree(path[0]), ROOT
    for token in path[1:]:
        tree.add(node, (token + 1) % target.model.vocab_size)
        node = tree.add(node, token)
    with closing(CachedText(target.pool)) as cached:
        target.feed(cached, prefix)
        scores = target.run(cached.extend(tree.tokens, tree.parents, len(tree)))
        return [scores.row(node).tobytes() for node in tree.follow(path[1:])] == expected
