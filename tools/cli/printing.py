"""Shows an answer as it is written."""

import json
import sys
from dataclasses import asdict
from typing import TextIO

from specc.runtime import Delta, Result
from specc.tools.bench.decoding import decode_totals

# A model's text must not move the cursor, retitle the window or write to the clipboard.
_CONTROLS = {code: None for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


class AnswerPrinter:
    """Prints an answer's text to stdout, and its thinking to stderr."""

    def __init__(self) -> None:
        self._is_thinking = False

    def add(self, delta: Delta) -> None:
        self._is_thinking |= bool(delta.reasoning)
        _write(delta.reasoning, sys.stderr)
        if self._is_thinking and (delta.text or delta.tool_calls):
            self._is_thinking = False
            _write("\n\n", sys.stderr)
        _write(delta.text, sys.stdout)

    def finish(self, result: Result) -> None:
        """Ends the text's line, and prints a line of JSON for each tool call."""
        if result.text or not result.tool_calls:
            _write("\n", sys.stdout)
        for call in result.tool_calls or ():
            _write(json.dumps(asdict(call), ensure_ascii=False) + "\n", sys.stdout)


def _write(text: str, file: TextIO | None) -> None:
    if text and file:
        print(text.translate(_CONTROLS) if file.isatty() else text, end="", file=file, flush=True)


def speed_line(result: Result) -> str:
    stats = result.stats
    parts = [f"{stats.new_tokens} tokens ({result.finish_reason})"]
    tokens, steps, seconds = decode_totals([result])
    if steps:
        parts += [f"{tokens / seconds:.1f} tokens/s", f"{tokens / steps:.2f} tokens a step"]
    return f"[{', '.join(parts)}, first token after {stats.prefill_seconds:.2f} s]"


def drafter_lines(result: Result) -> list[str]:
    lines, (_, steps, _) = [], decode_totals([result])
    for name, drafter in result.stats.drafters.items():
        skipped = (
            f", sat out {drafter.skipped_steps} of {steps} steps" if drafter.skipped_steps else ""
        )
        lines.append(f"[{name}: proposed {drafter.proposed}, won {drafter.won}{skipped}]")
    return lines
