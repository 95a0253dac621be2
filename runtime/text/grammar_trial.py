"""A program that compiles one grammar, so that a crash or an endless compile happens to it alone.

It imports nothing of specc, which would take longer than the trial.
"""

import json
import sys
import threading

import llguidance
import psutil

_STACK_BYTES = 1 << 20  # less than the real compile has


def _try(grammar: str) -> None:
    """Prints the grammar with its GBNF as Lark, and its size; or else what is wrong with it."""
    parts = json.loads(grammar)["grammars"]
    try:
        for part in parts:
            if "lark_or_gbnf" in part:
                part["lark_grammar"] = llguidance.grammar_from("grammar", part.pop("lark_or_gbnf"))
    except ValueError as error:
        print(json.dumps({"error": str(error)}))
        return
    grammar, before = json.dumps({"grammars": parts}), psutil.Process().memory_info().rss
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    matcher.compute_bitmask()
    size = 0 if matcher.is_error() else psutil.Process().memory_info().rss - before
    print(json.dumps({"grammar": grammar, "bytes": size}))


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_try, args=[sys.stdin.read()]).start()
