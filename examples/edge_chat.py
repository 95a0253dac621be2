"""A chat on a small device, a line a turn: python examples/edge_chat.py BUNDLE

Each turn sends the whole conversation. The earlier turns are still in the cache, so only the new
line is read.
"""

import sys

from specc.runtime import SpeccError, load


def main(bundle: str) -> None:
    messages: list[dict[str, str]] = []
    with load(bundle, cache_tokens=2048) as model:
        for line in filter(str.strip, sys.stdin):
            question = {"role": "user", "content": line.strip()}
            try:
                stream = model.stream([*messages, question], max_tokens=128)
            except SpeccError as error:
                print(f"[{error}; starting a new chat]", file=sys.stderr)
                messages = []
                continue
            for piece in stream:
                print(piece, end="", flush=True)
            print(flush=True)
            result = stream.result()
            messages += [question, {"role": "assistant", "content": result.text}]
            stats = result.stats
            print(
                f"[{stats.cached_tokens} of {stats.prompt_tokens} tokens cached]", file=sys.stderr
            )


if __name__ == "__main__":
    main(sys.argv[1])
