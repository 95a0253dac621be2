"""Compiles requests' grammars on two threads of its own, so that no caller's thread is held up.

Each new grammar gets a short turn on the first thread. One that needs longer starts again on the
second, and so delays only other slow ones. A grammar that is compiled already waits for neither.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import llguidance

from specc.runtime.errors import QueueFullError, SpeccError, as_failure
from specc.runtime.limits import GRAMMAR_SECONDS, MAX_GRAMMARS, QUICK_GRAMMAR_SECONDS
from specc.runtime.text.grammar.matcher import Grammar, Matcher, llguidance_tokenizer
from specc.runtime.text.grammar.refusals import refusal
from specc.runtime.text.grammar.trials import TrialOverloadError, TrialProcess, TrialTimeoutError
from specc.runtime.text.grammar.writing import loosened
from specc.runtime.text.vocabulary import Vocabulary
from specc.runtime.threads import start_thread

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


@dataclass(frozen=True)
class _Task:
    """The grammars of one request."""

    grammars: Sequence[Grammar]
    future: Future[None] = field(default_factory=Future)  # Its owner may cancel it at any time.

    def finish(self, error: SpeccError | None = None) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error) if error else self.future.set_result(None)


class _Lane:
    """Works through its tasks in order. Its thread lives only while there are any."""

    def __init__(self) -> None:
        self.trials = TrialProcess()
        self._lock = threading.Lock()
        self._tasks: deque[Callable[[], None]] = deque()
        self._keeps_process = False

    def add(self, task: Callable[[], None], keeps_process: bool = False) -> None:
        """Queues a task. With `keeps_process`, the trial process stays alive while idle."""
        with self._lock:
            self._keeps_process |= keeps_process
            if not self._tasks:
                start_thread(self._work, "specc-grammar")
            self._tasks.append(task)

    def close(self) -> None:
        with self._lock:
            self._keeps_process = False
            if not self._tasks:
                self.trials.stop()

    def _work(self) -> None:
        with self._lock:
            task = self._tasks[0]
        while True:
            task()
            with self._lock:
                self._tasks.popleft()
                if not self._tasks:
                    if not self._keeps_process:
                        self.trials.stop()
                    return
                task = self._tasks[0]


class GrammarCompiler:
    """Compiles and caches one model's grammars. Any thread may call it."""

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Sequence[int]) -> None:
        self.pending: set[Future[None]] = set()  # There is one for each request that is waiting.
        self._vocabulary = vocabulary
        self._size = size
        self._end_tokens = [token for token in end_tokens if token < size]
        self._compiled: OrderedDict[tuple[str, bytes], llguidance.LLMatcher] = OrderedDict()
        self.restart()

    def restart(self) -> None:
        """Starts afresh in a forked child, which has none of its parent's threads or processes."""
        self._lock = threading.Lock()
        self._quick, self._slow = _Lane(), _Lane()
        self.pending.clear()

    def matcher(self, grammar: Grammar) -> Matcher:
        """Returns a matcher, which can be used once the grammar is compiled."""
        if not self._end_tokens:
            raise SpeccError("a structured answer needs an end token, and this model has none")
        return Matcher(grammar, self._size, self._end_tokens)

    def compile(self, grammars: Sequence[Grammar], room: int | None = None) -> Future[None]:
        """Starts to compile, unless `room` requests wait. Cancelling the future stops it."""
        task = _Task([grammar for grammar in grammars if not self._is_ready(grammar)])
        if not task.grammars:
            task.finish()
            return task.future
        with self._lock:
            if room is not None and len(self.pending) >= room:
                raise QueueFullError("the queue has no room for a new grammar; try again later")
            self.pending.add(task.future)
        task.future.add_done_callback(self.pending.discard)
        # Grammars that are never kept come with every request, and must not each start Python.
        recurs = any(grammar.salt is None for grammar in grammars)
        self._quick.add(lambda: self._work(task, self._quick), keeps_process=recurs)
        return task.future

    def close(self, error: SpeccError) -> None:
        for future in [*self.pending]:
            _Task((), future).finish(error)
        self._quick.close()

    def _work(self, task: _Task, lane: _Lane) -> None:
        try:
            for grammar in task.grammars:
                if not (task.future.done() or self._is_ready(grammar)):
                    self._compile(grammar, self._tried(grammar.text, lane, task.future.done))
        except TrialTimeoutError:
            if not task.future.done():
                self._slow.add(lambda: self._work(task, self._slow))
        except BaseException as error:  # A panic in Rust is no Exception, and the lane must go on.
            task.finish(as_failure(error))
        else:
            task.finish()

    def _tried(self, text: str, lane: _Lane, is_abandoned: Callable[[], bool]) -> str:
        """Compiles it in the trial process. If it is too costly, non-strict tools lose schemas."""
        seconds = GRAMMAR_SECONDS if lane is self._slow else QUICK_GRAMMAR_SECONDS
        try:
            return lane.trials.run(text, seconds, is_abandoned)
        except TrialOverloadError as error:
            cause = str(error)
        except TrialTimeoutError:
            if lane is self._quick or is_abandoned():
                raise
            cause = f"it takes more than {seconds} seconds to compile"
        if (loose := loosened(text)) == text:
            raise refusal(cause)
        return self._tried(loose, lane, is_abandoned)

    def _is_ready(self, grammar: Grammar) -> bool:
        """Looks in the cache, which is kept per salt, since a hit would show in the timing."""
        with self._lock:
            if grammar.salt is not None and (key := (grammar.text, grammar.salt)) in self._compiled:
                self._compiled.move_to_end(key)
                grammar.start = self._compiled[key]
        return grammar.start is not None

    def _compile(self, grammar: Grammar, tried: str) -> None:
        start = llguidance.LLMatcher(self._tokenizer, tried, log_level=0, limits=_LIMITS)
        # A tree needs to step back, which a few features of Lark cannot.
        probe = self.matcher(Grammar(tried, start=start))
        if (first := probe.mask([], [])).any():
            probe.mask([], [int(first.argmax())])
            probe.mask([], [])
        if probe.failure:
            raise refusal(probe.failure)
        grammar.start = start
        with self._lock:
            if grammar.salt is not None:
                self._compiled[grammar.text, grammar.salt] = start
            if len(self._compiled) > MAX_GRAMMARS:
                self._compiled.popitem(last=False)

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        return llguidance_tokenizer(self._vocabulary, self._size, self._end_tokens)
