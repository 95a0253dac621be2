"""The decode loop: draft, score, verify, commit."""

from collections.abc import Generator, Sequence

from specc.runtime.auto_shape import AutoShape
from specc.runtime.bundle import Bundle
from specc.runtime.cache import CachedText
from specc.runtime.drafter import ModelDrafter
from specc.runtime.engines.cpu import Cpu
from specc.runtime.errors import SpeccError
from specc.runtime.options import Options
from specc.runtime.runner import Runner
from specc.runtime.shapes import Expansion
from specc.runtime.tree import TokenTree
from specc.runtime.verify import verify_greedy

Steps = Generator[list[int], None, None]


class DecodeLoop:
    def __init__(self, bundle: Bundle, cpu: Cpu) -> None:
        drafters = bundle.manifest.drafters
        if len(drafters) > 1:
            raise SpeccError(f"{bundle.path} has several drafters; upgrade specc to run it")
        self.target = Runner(bundle, bundle.manifest.target, cpu)
        self.drafter = Runner(bundle, drafters[0], cpu) if drafters else None
        self._auto = AutoShape(self.target.costs, self.drafter.costs) if self.drafter else None

    def start(self, prompt: Sequence[int], options: Options) -> Steps:
        """Yields each target pass's tokens, up to `max_tokens` or the end of the context.

        Close it to stop sooner. It knows nothing of end tokens.
        """
        # The last position of the context still predicts a token.
        end = min(len(prompt) + options.max_tokens, self.target.model.context_length + 1)
        return self._steps(list(prompt), end, self._drafter_for(options))

    def _steps(self, text: list[int], end: int, drafter: ModelDrafter | None) -> Steps:
        cached = CachedText(self.target.pool)
        try:
            tokens = self.target.prefill(cached, text).argmax()
            if drafter:
                drafter.prefill(text)
            while True:
                text += tokens
                yield tokens
                if len(text) >= end:
                    return
                depth = end - len(text) - 1
                tree = drafter.propose(text, depth) if drafter else TokenTree(text[-1])
                scores = self.target.run(cached.extend(tree.tokens, tree.parents, len(tree)))
                tokens = verify_greedy(tree, scores)
                cached.commit(tree.follow(tokens))
                if drafter:
                    drafter.commit(tokens)
        finally:
            cached.close()
            if drafter:
                drafter.close()

    def _drafter_for(self, options: Options) -> ModelDrafter | None:
        if options.widths == ():
            return None
        if self.drafter is None or self._auto is None:
            if options.widths:
                raise SpeccError(
                    f"tree {options.tree} needs a drafter; compile the bundle with --draft"
                )
            return None
        shape = Expansion(options.widths) if options.widths else self._auto
        return ModelDrafter(self.drafter, shape, self.target.model.vocab_size)
