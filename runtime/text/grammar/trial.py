"""A program that compiles grammars, so that a crash or an endless compile happens to it alone.

It answers each line of its input with one line. It does not import specc, which would take longer
than a trial.
"""

import json
import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import llguidance

if TYPE_CHECKING or __package__:
    from ..json_schema.document import UnenforceableError
    from ..json_schema.requests import Use, with_schemas
    from ..json_schema.rules import Probe
else:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from json_schema.document import UnenforceableError
    from json_schema.requests import Use, with_schemas
    from json_schema.rules import Probe

_STACK_BYTES = 1 << 20  # It is less than the real compile has, so an overflow happens here first.


def tried(request: str) -> str:
    """Returns the grammar with its schemas and its GBNF as Lark, or else what is wrong with it."""
    fields = json.loads(request)
    main, *parts = fields["grammars"]

    def grammar(lark: str) -> str:
        return json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})

    try:
        for part in parts:
            if "lark_or_gbnf" in part:
                part["lark_grammar"] = llguidance.grammar_from("grammar", part.pop("lark_or_gbnf"))
        uses = [Use(*each) for each in fields.get("schemas", [])]
        # A probe's error need not recur in the real compile, which has the model's special tokens.
        return grammar(with_schemas(main["lark_grammar"], uses, lambda t: Probe(grammar(t)).error))
    except (ValueError, UnenforceableError) as error:
        return json.dumps({"error": str(error)})


def _answer(line: str) -> None:
    print(tried(line), flush=True)


def _serve() -> None:
    """This thread only reads, so that it notices at once when the parent is gone."""
    threading.stack_size(_STACK_BYTES)
    threading.excepthook = lambda _: os._exit(1)
    for line in sys.stdin:
        threading.Thread(target=_answer, args=[line]).start()
    os._exit(0)


if __name__ == "__main__":
    _serve()
