"""Decides what binds a request's answer, where it ends, and how its text is split."""

from collections.abc import Sequence

from specc.runtime.errors import SpeccError
from specc.runtime.options import Options
from specc.runtime.scheduling.answer import Answer
from specc.runtime.speculation.guide import Guide
from specc.runtime.text.formats import Thinking, call_format
from specc.runtime.text.grammar.writing import answer_grammar
from specc.runtime.text.grammar.matcher import Grammars
from specc.runtime.text.parser import AnswerParser
from specc.runtime.text.prompts import Encoded, PromptEncoder

_TAIL = 16  # tokens of a prompt, which show whether it has opened or closed the thinking


class Planner:
    def __init__(self, encoder: PromptEncoder, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._vocabulary = encoder.vocabulary
        self._template = encoder.template_source
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._grammars = Grammars(encoder.vocabulary, vocab_size, end_tokens)

    def plan(self, prompt: Encoded, options: Options) -> tuple[Answer, Guide | None]:
        self._require_known_tokens(prompt, options)
        if options.functions and not prompt.is_chat:
            raise SpeccError("tools need a chat template, and a prompt that is not raw")
        ends = {*(() if options.ignore_eos else self._end_tokens), *options.stop_token_ids}
        form, parser, matcher = call_format(self._template, options.tool_format), None, None
        if options.splits_reasoning:
            thinking = self._thinking(prompt)
            parser = AnswerParser(thinking, form, options.functions, options.has_structure)
            if options.is_constrained:
                grammar = answer_grammar(options, form, thinking)
                matcher = self._grammars.matcher(grammar, options.cache_salt)
        is_guided = matcher or options.min_tokens
        guide = Guide(self._vocab_size, ends, options.min_tokens, matcher) if is_guided else None
        return Answer(self._vocabulary, ends, prompt, options, parser), guide

    def _thinking(self, prompt: Encoded) -> Thinking | None:
        tail = "".join(map(self._vocabulary.text_of, prompt.tokens[-_TAIL:]))
        return Thinking.after(tail, "" if prompt.is_continued else self._template)

    def _require_known_tokens(self, prompt: Encoded, options: Options) -> None:
        if (token := max(prompt.tokens)) >= self._vocab_size:
            name = self._vocabulary.text_of(token) or token
            raise SpeccError(
                f"the prompt holds {name!r}, a token that the model has no weights for"
            )
        for name in ("logit_bias", "stop_token_ids"):
            if (token := max(getattr(options, name) or [0])) >= self._vocab_size:
                raise SpeccError(
                    f"{name} holds {token}, and the last token is {self._vocab_size - 1}"
                )
