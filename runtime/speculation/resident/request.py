"""A request that a GPU decodes by itself. The host prefills it, lends it memory and follows it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from specc.runtime.engines.base import Shaping
from specc.runtime.engines.cuda.step import records
from specc.runtime.engines.cuda.step.records import DRAFTERS, MAX_PATH, TREE_ROWS
from specc.runtime.execution.groups import Holdings
from specc.runtime.execution.runner import Runner
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import Options
from specc.runtime.speculation.decode import Request
from specc.runtime.speculation.draft import Draft, Guess
from specc.runtime.speculation.drafters.grammar import forced_token
from specc.runtime.speculation.drafters.model import ModelDrafter
from specc.runtime.speculation.drafters.suffix import SuffixDrafter
from specc.runtime.speculation.resident.seating import NO_HISTORY, Seating
from specc.runtime.speculation.sampling import packed_sampling
from specc.runtime.speculation.shapes.base import BatchLoad, Expansion
from specc.runtime.speculation.step import ScoredTree
from specc.runtime.speculation.tree import ROOT
from specc.runtime.text.grammar.matcher import Mask

_GREEDY, _SAMPLED, _CONSTRAINED = range(3)  # Each accepts guesses at its own rates.
_ROWS_PER_SHARE = 2  # A tree of `auto` may take this many equal shares of the batch's nodes.


class ResidentRequest(Request):
    tokens: list[int]  # While it has a seat, the list is its own, and grows in place.

    def __init__(
        self, seating: Seating, target: Runner, prompt: Sequence[int], options: Options, *more: Any
    ) -> None:
        """Takes the arguments of `Request` after `seating`."""
        super().__init__(target, prompt, options, *more)
        self.drafter_places = {name: DRAFTERS.index(name) for name in self.drafter_places}
        self.models = {
            model.number: model for model in self._drafters if isinstance(model, ModelDrafter)
        }
        self.options = options
        self.seat: int | None = None
        self.max_nodes = 0
        self.widths: Sequence[int] | None = None  # Those of a fixed tree, as the load has cut it.
        self.lend_at = 0  # Once the text is this long, it needs more memory.
        self.follow_at = 0  # Once the text is longer, a page is full.
        self.last_entry = 0  # The last tree ended here, and its accepted rows have yet to move.
        self._seating = seating
        self._history = NO_HISTORY
        self._is_constrained = options.is_constrained
        self._reads_logits = (options.logprobs, options.prompt_logprobs) != (None, None)

    @property
    def needs_host(self) -> bool:  # type: ignore[override]
        """A grammar's forced text follows the last token. Prefill's logits last only one pass."""
        return self._is_constrained or (self._reads_logits and self.seat is None)

    def wanted_nodes(self, load: BatchLoad) -> int:
        if isinstance(self._shape, Expansion):
            return self._shape.max_nodes(load)
        share = _ROWS_PER_SHARE * self._target.limits.tree_nodes // load.trees
        return min(share, load.max_nodes, self._target.tree_nodes, TREE_ROWS - 1)

    def limit(self, load: BatchLoad) -> None:
        """Sets the size of its trees. It takes a seat first, if it has none."""
        nodes, orders = self.wanted_nodes(load), self._seating.orders
        widths = self._shape.widths_in(load) if isinstance(self._shape, Expansion) else None
        if self.seat is None:
            self.seat = self._sit_down()
        elif (nodes, widths) == (self.max_nodes, self.widths):
            return
        self.max_nodes, self.widths = nodes, widths
        if widths is not None:
            orders["is_fixed"][self.seat] = True
            orders["widths"][self.seat] = [*widths, *[0] * (MAX_PATH - len(widths))]
        self.lend_at = 0

    def lend(self, sharers: int) -> None:
        """Reserves for the step in flight and the next, and tells the GPU what it may use."""
        assert self.seat is not None
        order, ahead = self._seating.orders[self.seat], min(self.max_nodes + 1, MAX_PATH)
        length = min(len(self.tokens) + ahead, self._end - 1)
        holdings = self._sequence.lend(length + self.max_nodes, 1 + self.max_nodes, sharers)
        self._write(None, holdings)
        reserved, nodes = len(holdings.pages) * PAGE_SIZE, self.max_nodes
        if holdings.tail_entries is not None:
            nodes = min(nodes, len(holdings.tail_entries) - 1)
            order["snapshot"], order["snapshot_at"] = holdings.snapshot, holdings.snapshot_at
        order["reserved"], order["max_nodes"] = reserved, nodes
        for number, model in self.models.items():
            # A model's tree may be larger than the part of it that the target scores.
            self._write(number, own := model.lend(reserved + TREE_ROWS, sharers))
            draft = order["drafts"][number]
            draft["reserved"] = len(own.pages) * PAGE_SIZE
            if own.tail_entries:
                draft["tail_entries"], draft["own_state"] = len(own.tail_entries), own.own_state
                draft["state"], draft["state_length"] = own.state, own.state_length
        is_enough = reserved >= self._end - 1 + self.max_nodes
        self.lend_at = self._end if is_enough else reserved - ahead - self.max_nodes + 1

    def follow(self, outcome: np.void) -> None:
        """Offers the pages that a finished step has filled. Call it before adding its tokens."""
        settled = len(self.tokens) - 1
        self._sequence.follow(settled, self.tokens, int(outcome["snapshot"]))
        for number, model in self.models.items():
            model.follow(int(outcome["drafted"][number]), self.tokens)
        self.follow_at = (settled // PAGE_SIZE + 1) * PAGE_SIZE
        if self._seating.lends_every_page:
            self.lend_at = 0  # The window has moved on, or the next snapshot is due.

    def force(self) -> None:
        """Proposes the text that its grammar demands next."""
        assert self.guide and self.seat is not None
        forced: tuple[int, ...] = ()
        while len(forced) < min(self.max_nodes, MAX_PATH - 1):
            if (token := forced_token(self.guide.for_drafters(forced))) is None:
                break
            forced += (token,)
        order = self._seating.orders[self.seat]
        order["forced_length"], order["forced"][: len(forced)] = len(forced), forced

    def shaping(self, outcome: np.void) -> tuple[Shaping, int]:
        """Returns how to change a laid-out tree's logits, and a bit for each row to stay out of."""
        draft, nodes, _ = self.tree(len(self.tokens), outcome, is_verified=False)
        shaping = self._verifier.shaping(draft, nodes, draft.tree.parents)
        assert shaping
        masks: list[Mask | None] = [None] * len(nodes)
        closed = 0
        for node in nodes if self.guide else ():
            closed |= 1 << node
            with suppress(Exception):  # `commit` raises it again, if verification gets this far.
                if node == ROOT or _may_enter(draft, node, closed):
                    closed ^= 1 << node
                    masks[node] = draft.allowed(node)
        return shaping._replace(masks=lambda: masks), closed

    def commit(self, tokens: Sequence[int]) -> None:
        """Takes its guide past these tokens. It raises if the grammar could not go on."""
        assert self.guide
        for length in range(len(tokens)):
            self.guide.for_target(tuple(tokens[:length]))
        self.guide.commit(tokens)

    def tree(self, length: int, outcome: np.void, is_verified: bool = True) -> ScoredTree:
        """Reads the tree that the GPU laid out below the text's first `length` tokens."""
        tokens = self.tokens if length == len(self.tokens) else self.tokens[:length]
        draft = Draft(tokens, self.guide)
        root, *nodes = outcome["nodes"][: outcome["rows"]].tolist()
        draft.asked[ROOT] = [name for n, name in enumerate(DRAFTERS) if root[3] >> n & 1]
        for token, parent, _, _, winner, probability, chance, _ in nodes:
            guess = Guess(token, 0, probability, chance)
            draft.guesses[draft.tree.add(parent, token)][DRAFTERS[winner]] = guess
        rows = outcome["written"][: outcome["count"] if is_verified else 0, 0]
        return ScoredTree(draft, range(len(draft.tree)), (rows - outcome["first_logit"]).tolist())

    def trim(self) -> None:
        if self.seat is None:
            super().trim()
        elif not self._seating.steps_in_flight:
            self._sequence.trim(max(len(self.tokens), self.last_entry))
            self.lend_at = 0

    def release(self) -> None:
        """A step in flight may still write its pages, but before any later step does."""
        if self.seat is not None:
            self._seating.leave(self.seat, self._history)
            self.seat = None
        super().release()

    def _write(self, model: int | None, holdings: Holdings) -> None:
        assert self.seat is not None
        memory = self._seating.stepper.memory
        memory.write_tables(model, self.seat, holdings.pages, holdings.window_pages)
        if holdings.tail_entries:
            memory.write_entries(model, self.seat, holdings.tail_entries)

    def _sit_down(self) -> int:
        seating, options, verifier = self._seating, self.options, self._verifier
        self.tokens, holdings = [*self.tokens], self._sequence.lend(len(self.tokens), 1, 1)
        drafters = {drafter.name: drafter for drafter in self._drafters}
        suffix = drafters.get(SuffixDrafter.name)
        if isinstance(suffix, SuffixDrafter):
            suffix.admit(self.tokens, self._sequence)  # It indexes this list at the end.
        sequence = self._record(holdings)
        sequence["seed"], sequence["couples"] = verifier.rng.pool, verifier.couples
        sequence["sampling"] = packed_sampling(options)
        sequence["calibration"] = (
            _CONSTRAINED if options.is_constrained else _SAMPLED if options.temperature else _GREEDY
        )
        sequence["owner"] = seating.owner_of(drafters.get("recycling", self))
        index = suffix.index if isinstance(suffix, SuffixDrafter) else None
        sequence["history"] = self._history = seating.history_of(index)
        seat, memory = seating.take(), seating.stepper.memory
        memory.write_sequence(seat, sequence)
        memory.write_text(holdings.pages, self.tokens[:-1])
        seating.orders["drafters"][seat] = sum(1 << n for n in self.drafter_places.values())
        self.follow_at = self.last_entry = 0
        return seat

    def _record(self, holdings: Holdings) -> np.ndarray:
        sequence = np.zeros((), records.SEQUENCE)
        sequence["length"], sequence["root"] = len(self.tokens) - 1, self.tokens[-1]
        sequence["end"] = self._end
        sequence["state"], sequence["own_state"] = holdings.state, holdings.own_state
        for number, model in self.models.items():
            sequence["drafted"][number] = model.cached_entries
        return sequence


def _may_enter(draft: Draft, node: int, closed: int) -> bool:
    """The GPU drafts without the grammar, so a node may hold a token that is forbidden or ends."""
    parent = draft.tree.parents[node]
    if closed >> parent & 1:
        return False
    mask = draft.draftable(parent)
    return mask is None or bool(mask[draft.tree.tokens[node]])
