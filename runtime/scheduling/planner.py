"""Makes a request's jobs, each with its grammar, its end tokens and its scope in the cache."""

from collections.abc import Callable, Sequence
from functools import cache

from specc.runtime.errors import SpeccError
from specc.runtime.execution.scope import Scope
from specc.runtime.options import Options
from specc.runtime.scheduling.answer import Answer
from specc.runtime.scheduling.exchanges import Exchange, Exchanges
from specc.runtime.scheduling.jobs import Job
from specc.runtime.scheduling.messages import GenerationRequest
from specc.runtime.speculation.decode import Request
from specc.runtime.speculation.guide import Guide
from specc.runtime.text.grammar.compiling import GrammarCompiler
from specc.runtime.text.grammar.matcher import Grammar
from specc.runtime.text.grammar.writing import answer_grammar
from specc.runtime.text.parsing.formats import ANALYSIS, CALL_FORMATS, Thinking
from specc.runtime.text.parsing.harmony import parser_for
from specc.runtime.text.prompts import Encoded, PromptEncoder

_TAIL = 16  # This many last tokens of a prompt show whether it has opened the thinking.
_UNUSED = CALL_FORMATS["hermes"]  # Without tools, no call is written or read.

NewRequest = Callable[[Sequence[int], Options, Guide | None, Scope, Encoded], Request]


class Planner:
    def __init__(
        self, encoder: PromptEncoder, vocab_size: int, end_tokens: Sequence[int], shared_cache: bool
    ) -> None:
        self.grammars = GrammarCompiler(encoder.vocabulary, vocab_size, end_tokens)
        self._vocabulary = encoder.vocabulary
        self._chat_format = encoder.chat_format
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._exchanges = None if shared_cache else Exchanges()

    def jobs(self, asked: GenerationRequest, new_request: NewRequest) -> list[Job]:
        """Returns a job for each choice of each prompt."""
        prompts, options = asked.prompts, asked.options
        jobs: list[Job] = []
        for prompt in prompts:
            self._require_fit(prompt, options)
        chat_format = self._chat_format(has_tools=bool(options.functions))
        template, form = chat_format.template.source if chat_format else "", _UNUSED
        if chat_format and options.functions:
            form = chat_format.call_format(options.tool_format)
        named = Scope.named(options.cache_salt)
        ends = {*(() if options.ignore_eos else self._end_tokens), *options.stop_token_ids}
        exchanges = self._begin_exchanges(prompts, options)

        @cache
        def grammar_after(thinking: Thinking | None) -> Grammar:
            return Grammar(
                answer_grammar(options, form, thinking), None if exchanges else named.salt
            )

        for index, prompt in enumerate(prompts):
            exchange = exchanges[index] if exchanges else None
            scope = exchange.scope if exchange else named
            # Harmony's headers are no use to a reader, and its template would not take them back.
            asks = options.splits_reasoning
            thinking = self._thinking(prompt, template) if asks or prompt.chat else None
            splits = asks or thinking == ANALYSIS
            grammar = grammar_after(thinking) if options.is_constrained else None
            for choice in map(asked.options_of, range(asked.n)):
                parser = guide = None
                if splits:
                    parser = parser_for(thinking, form, options.functions, options.has_structure)
                if grammar or options.min_tokens:
                    matcher = self.grammars.matcher(grammar) if grammar else None
                    guide = Guide(self._vocab_size, ends, options.min_tokens, matcher)
                request = new_request(prompt.tokens, choice, guide, scope, prompt)
                answer = Answer(self._vocabulary, ends, prompt, choice, parser, len(jobs))
                jobs.append(Job(request, answer, grammar, exchange))
        return jobs

    def _begin_exchanges(self, prompts: Sequence[Encoded], options: Options) -> list[Exchange]:
        """Returns one for each prompt, or none if the request has a salt or the cache is shared."""
        begun: list[Exchange] = []
        if self._exchanges and options.cache_salt is None:
            decode = self._vocabulary.tokenizer.decode
            for prompt in prompts:
                given = prompt.chat or prompt.text or decode(prompt.tokens, False)
                begun.append(self._exchanges.begin(given, siblings=begun))
        return begun

    def _thinking(self, prompt: Encoded, template: str) -> Thinking | None:
        tail = "".join(map(self._vocabulary.text_of, prompt.tokens[-_TAIL:]))
        return Thinking.after(tail, "" if prompt.is_continued else template)

    def _require_fit(self, prompt: Encoded, options: Options) -> None:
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
        if options.functions and not prompt.chat:
            raise SpeccError("tools need a chat template, and a prompt that is not raw")
