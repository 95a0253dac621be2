"""Answers one question token by token, then with trees: python examples/demo.py BUNDLE"""

import sys

from specc.runtime import Model, Result, load

QUESTION = "Explain how a refrigerator keeps food cold."


def answer(model: Model, heading: str, tree: str) -> Result:
    print(f"\n--- {heading} ---")
    stream = model.stream(QUESTION, max_tokens=128, tree=tree)
    for piece in stream:
        print(piece, end="", flush=True)
    stats = stream.result().stats
    speed = (stats.new_tokens - 1) / stats.decode_seconds
    print(f"\n[{speed:.1f} tokens/s: {stats.new_tokens} tokens in {stats.target_steps} passes]")
    return stream.result()


def main(bundle: str) -> None:
    model = load(bundle)
    print(QUESTION)
    plain = answer(model, "Token by token", tree="off")
    trees = answer(model, "With token trees", tree="auto")
    if trees.token_ids != plain.token_ids:
        sys.exit("The two answers differ.")
    print(
        f"\nThe same text, {plain.stats.decode_seconds / trees.stats.decode_seconds:.2f}x as fast."
    )


if __name__ == "__main__":
    main(sys.argv[1])
