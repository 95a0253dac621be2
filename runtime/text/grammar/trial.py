"""A program that compiles one grammar, so that a crash or an endless compile happens to it alone.

It imports nothing of specc, which would take longer than the trial.
"""

import json
import sys
import threading

import llguidance

_STACK_BYTES = 1 << 20  # less than the real compile has


def _try(grammar: str) -> None:
    """Prints the grammar with its GBNF as Lark, or else what is wrong with it."""
    parts = json.loads(grammar)["grammars"]
    try:
        for part in parts:
            if "lark_or_gbnf" in part:
                part["lark_grammar"] = llguidance.grammar_from("grammar", part.pop("lark_or_gbnf"))
    except ValueError as error:
        print(json.dumps({"error": str(error)}), flush=True)
        return
    grammar = json.dumps({"grammars": parts})
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
    print(grammar, flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    (thread := threading.Thread(target=_try, args=[sys.stdin.readline()])).start()
    thread.join()
    print(flush=True)  # if it failed, this is the only line
    sys.stdin.read()  # it stays until its memory has been measured
