"""`specc generate --trace`: one self-contained page that shows how each answer was drafted."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from specc.runtime import Result
from specc.runtime.speculation.step import Step
from specc.runtime.text.detokenizer import Detokenizer
from specc.runtime.text.prompts import Prompt
from specc.runtime.text.vocabulary import Vocabulary

TARGET = "target"
_CHARACTER_BYTES = 4
_HUES = (215, 140, 35, 290, 0, 180)


@dataclass(frozen=True)
class _Node:
    depth: int
    text: str
    probabilities: dict[str, float]  # Each drafter's probability for it.
    source: str
    accepted: bool


@dataclass(frozen=True)
class _Piece:
    text: str
    source: str
    step: int


@dataclass(frozen=True)
class _Answer:
    prompt: Prompt
    result: Result
    pieces: list[_Piece]
    trees: list[list[_Node]]


class TracePage:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._answers: list[_Answer] = []

    def add_answer(self, prompt: Prompt, result: Result, steps: Sequence[Step]) -> None:
        trees = [self._nodes(step) for step in steps]
        self._answers.append(_Answer(prompt, result, self._pieces(steps, result), trees))

    def render(self) -> str:
        source = Path(__file__).with_name("trace_page.html").read_text(encoding="utf-8")
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        names = sorted({name for answer in self._answers for name in answer.result.stats.drafters})
        hues = {name: _HUES[index % len(_HUES)] for index, name in enumerate(names)}
        return environment.from_string(source).render(answers=self._answers, hues=hues)

    def _pieces(self, steps: Sequence[Step], result: Result) -> list[_Piece]:
        """Cuts the answer's text at its tokens. A stop string may end the text before they do."""
        is_split = bool(result.stats.reasoning_tokens or result.tool_calls)
        shown = self._vocabulary.markers if is_split else self._vocabulary.thinking_markers
        detokenizer = Detokenizer(self._vocabulary, continues=True, shown=shown)
        spelled = [
            _Piece("".join(detokenizer.push(token)), winner or TARGET, number)
            for number, step in enumerate(steps, 1)
            for token, winner in zip(step.tokens, step.winners, strict=True)
        ]
        if is_split:  # The page shows all that the model wrote.
            return spelled[: result.stats.new_tokens]
        text = result.text
        # A chat's answer may have lost its first space.
        whole, pieces = "".join(piece.text for piece in spelled), []
        start = 0 if whole.startswith(text) else -1
        for piece in spelled:
            end = start + len(piece.text)
            pieces.append(replace(piece, text=text[max(start, 0) : max(end, 0)]))
            start = end
        return [piece for piece in pieces if piece.text]

    def _nodes(self, step: Step) -> list[_Node]:
        """Lists the nodes depth first, with the target's own token under the last accepted one."""
        (draft, scored, path), nodes = step.tree(), []
        for node in scored:
            depth, guesses = draft.tree.depths[node], draft.guesses[node]
            probabilities = {name: guess.probability for name, guess in guesses.items()}
            source = draft.winner(node) or TARGET
            tokens = draft.tokens_at(node)
            nodes.append(_Node(depth, self._spell(tokens), probabilities, source, node in path))
            if node == path[-1]:
                nodes.append(
                    _Node(depth + 1, self._spell([*tokens, step.tokens[-1]]), {}, TARGET, True)
                )
        return nodes

    def _spell(self, tokens: Sequence[int]) -> str:
        """Spells the last token: the characters that it ends, and the bytes of an unended one."""
        *before, own = map(self._vocabulary.bytes_of, tokens[-_CHARACTER_BYTES:])
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        decoder.decode(b"".join(before))
        text = decoder.decode(own)
        text += "".join(f"\\x{byte:02x}" for byte in decoder.getstate()[0][-len(own) :])
        return text.replace("\n", "↵").replace(" ", "·") or f"#{tokens[-1]}"
