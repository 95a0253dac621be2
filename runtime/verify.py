"""Verification: which path of a scored tree the target would have written by itself."""

from specc.runtime.engines.contract import Scores
from specc.runtime.tree import ROOT, TokenTree


def verify_greedy(tree: TokenTree, scores: Scores) -> list[int]:
    """The drafted tokens that the target agrees with, and then one of its own."""
    choices = scores.argmax()
    node, tokens = ROOT, [choices[ROOT]]
    while tokens[-1] in tree.children[node]:
        node = tree.children[node][tokens[-1]]
        tokens.append(choices[node])
    return tokens
