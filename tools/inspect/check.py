"""`specc check`, which tests that tree decoding equals incremental decoding on this machine."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np

from specc.runtime import Result
from specc.runtime.bundle.files import Bundle
from specc.runtime.engines.backends import Backend
from specc.runtime.engines.scores import Logits, token_logprobs
from specc.runtime.execution.runner import Runner, open_runners
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.options import Options
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.scheduling.service import Service
from specc.runtime.speculation.tree import ROOT, TokenTree
from specc.tools.prompts.answering import answer_all, prepare
from specc.tools.prompts.rows import PromptLine

# How far rounding may move a logit, as a share of the row's largest. An exact engine gets none.
TOLERANCES = {"fp32": 2**-13, "fp16": 2**-7, "bf16": 2**-4}
_TREES = ("auto", "1,1,1,1", "2,2,1")


def check_bundle(
    bundle: Bundle,
    backend: Backend,
    lines: Sequence[PromptLine],
    options: Options,
    runners: Sequence[Runner] = (),
) -> Iterator[tuple[str, bool]]:
    """Yields each comparison's name, and whether it matched. Pass `runners` if they are open."""
    scheduler = Scheduler(*(runners or open_runners(bundle, backend)))
    service, target = Service(bundle, scheduler), scheduler.target
    cases = {f"tokens with --tree {tree}": replace(options, tree=tree) for tree in _TREES}
    cases["seeded samples with --tree auto"] = replace(
        options, temperature=0.8, seed=0, tree="auto"
    )
    compare = _to_the_bit if target.engine.exact else _up_to_rounding
    return compare(service, target, lines, cases)


def _to_the_bit(
    service: Service, target: Runner, lines: Sequence[PromptLine], cases: Mapping[str, Options]
) -> Iterator[tuple[str, bool]]:
    @cache
    def tokens(options: Options) -> list[list[int]]:
        return [result.token_ids for result in answer_all(service, lines, options)]

    alone, in_tree = _path_logits(target)
    yield "logits of a tree's nodes, to the bit", alone.tobytes() == in_tree.tobytes()
    for name, options in cases.items():
        yield name, tokens(options) == tokens(replace(options, tree="off"))


def _up_to_rounding(
    service: Service, target: Runner, lines: Sequence[PromptLine], cases: Mapping[str, Options]
) -> Iterator[tuple[str, bool]]:
    tolerance = TOLERANCES[target.model.types["activations"]]

    def verdict(name: str, error: float) -> tuple[str, bool]:
        return f"{name}: off by {error:.3%}, of {tolerance:.3%} allowed", bool(error <= tolerance)

    alone, in_tree = _path_logits(target)
    yield verdict("logits of a tree's nodes", np.abs(in_tree - alone).max() / np.abs(alone).max())
    for name, options in cases.items():
        answers = answer_all(service, lines, replace(options, logprobs=0))
        errors = [
            error
            for line, answer in zip(lines, answers, strict=True)
            for error in _replay(
                target, prepare(service, line, options).request.tokens, answer, options
            )
        ]
        yield verdict(name, np.max(errors, initial=0))


def _replay(
    target: Runner, prompt: Sequence[int], answer: Result, options: Options
) -> Iterator[float]:
    """Feeds an answer in a token at a time, and yields how far off each token's logit was.

    Two whole answers cannot be compared: they part for good once rounding decides a near tie.
    """
    with closing(KvSequence(target.pool)) as sequence:
        for written in answer.logprobs or ():
            logits = target.prefill(sequence, prompt).row(0)
            error = abs(token_logprobs(logits, written.token_id, 0).logprob - written.logprob)
            if options.temperature == 0:
                error = max(error, logits.max() - logits[written.token_id])
            yield error / np.abs(logits).max()
            prompt = [written.token_id]


def _path_logits(target: Runner) -> tuple[Logits, Logits]:
    """Scores one path a token at a time, then again inside two trees with a decoy at every fork.

    The second tree depends on the first one's path having been committed.
    """
    vocab_size = target.model.vocab_size
    length = min(40, target.model.context_length)  # This makes the trees cross a page.
    tokens = np.random.default_rng(0).integers(vocab_size, size=length).tolist()
    first, second = length // 2, length * 7 // 8
    with closing(KvSequence(target.pool)) as sequence:
        target.prefill(sequence, tokens[:first])
        alone = [target.prefill(sequence, [token]).row(0) for token in tokens[first:]]

    in_tree: list[Logits] = []
    with closing(KvSequence(target.pool)) as sequence:
        target.prefill(sequence, tokens[:first])
        for path in (tokens[first:second], tokens[second:]):
            tree, node = TokenTree(path[0]), ROOT
            for token in path[1:]:
                tree.add(node, (token + 1) % vocab_size)
                node = tree.add(node, token)
            scores = target.run(sequence.extend(tree.tokens, tree.parents, len(tree)))
            in_tree += map(scores.row, tree.path_to(node))
            sequence.commit(tree.path_to(node))
    return np.array(alone), np.array(in_tree)
