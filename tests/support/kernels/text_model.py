"""A model that keeps tokens where a real one keeps keys and states, behind the real GPU engine.

It reads a pass's inputs as docs/design.md defines them, and so learns each row's whole text. Its
logits depend on all of that text. It is quick enough for long runs of the step's real kernels.
"""

import ctypes
import zlib
from functools import cache, partial
from itertools import takewhile
from math import prod

import numpy as np

from specc.runtime.bundle.files import Bundle
from specc.runtime.engines.base import DRAW_FORMAT, NONE, SAMPLING_FORMAT, ZERO_STATE
from specc.runtime.engines.cuda.kernels import CANDIDATE, DRAW, TYPES
from specc.runtime.execution.runner import open_runners
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import CacheOptions
from specc.runtime.scheduling.scheduler import Scheduler
from support.exactness.tables import FixedCosts
from support.kernels import cuda
from support.kernels.host_gpu import HostGpuBackend
from support.tiny import VOCAB_SIZE


@cache
def _usual(token):
    return np.random.default_rng(token).normal(0, 4, VOCAB_SIZE)


def logits_after(text):
    """The last token has one usual successor, which the rest of the text overrules at times."""
    own = np.random.default_rng(zlib.crc32(np.int32(text))).normal(0, 1.5, VOCAB_SIZE)
    return (_usual(text[-1]) + own).astype(np.float16)


def partly_right(text):
    return logits_after(text) + np.random.default_rng(len(text)).normal(0, 1, VOCAB_SIZE)


def greedy(prompt, count, model=logits_after):
    text = [*prompt]
    for _ in range(count):
        text.append(int(model(text).argmax()))
    return text


def _array(address, dtype, *shape):
    memory = (ctypes.c_char * (prod(shape) * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(memory, dtype).reshape(shape)


def _view(bindings, name, dtype=np.int32):
    return _array(bindings.addresses[name], dtype, *bindings.shapes[name])


def _top_k(logits, draws, k, best):
    """NumPy's version of the kernel, whose thousand threads a row would take most of the time."""
    dtype, rows = TYPES[logits.type], logits.rows
    values = _array(logits.values, dtype, rows, logits.stride)[:, : logits.size].astype(float)
    each = _array(draws.each, DRAW, rows // draws.rows_per_draw) if draws.each else ()
    for row in range(len(each) * draws.rows_per_draw):
        state, increment, sampling = DRAW_FORMAT.unpack(each[row // draws.rows_per_draw])
        sharpness, top_k, _, _ = SAMPLING_FORMAT.unpack(sampling)
        if sharpness:
            generator = np.random.PCG64(0)
            words = {"state": state, "inc": increment}
            numbers = {name: int.from_bytes(own, "little") for name, own in words.items()}
            generator.state = generator.state | {"state": numbers}
            bits = generator.random_raw(logits.size).view(np.uint32)[: logits.size]
            kept = values[row] >= np.sort(values[row])[-top_k]
            noisy = values[row] * sharpness - np.log(-np.log((bits + 0.5) * 2.0**-32))
            values[row] = np.where(kept, noisy, -np.inf)
    found = _array(best, CANDIDATE, rows, k)
    found["token"] = tokens = np.argsort(-values, kind="stable")[:, :k]
    found["logit"] = np.take_along_axis(values, tokens, 1)
    with np.errstate(invalid="ignore"):
        weights = np.exp(values - values.max(1, keepdims=True))
    found["probability"] = np.take_along_axis(weights / weights.sum(1, keepdims=True), tokens, 1)


class _Memory:
    def __init__(self, architecture, pages, model):
        self.window, self.model = architecture.pooled_window, model
        self.pools = {"": np.full(pages * PAGE_SIZE, -1)}
        if self.window:
            self.pools["window_"] = self.pools[""].copy()
        self.states, self.tail = {ZERO_STATE: ()}, {}

    def run(self, bindings):
        read = partial(_view, bindings)
        tokens, live = read("input_ids"), read("row_starts")[-1]
        texts = {pool: self._attend(read, pool, memory) for pool, memory in self.pools.items()}
        whole, recent = texts[""], texts.get("window_", texts[""])
        states = self._update(read("updates"), tokens) if "updates" in bindings.shapes else whole
        for row, text in whole.items():
            assert len(text) == read("positions")[row] + 1 and min(text) >= 0
            assert recent[row][-self.window :] == text[-self.window :] and states[row] == text
        assert (read("slots")[live:] < 0).all()
        logits = read("logits", np.float16)
        logits[:] = np.nan
        for place, row in enumerate(read("logit_rows")):
            if row in whole and (not place or row):
                logits[place] = self.model(whole[row])

    def _attend(self, read, pool, memory):
        for source, destination in takewhile(lambda move: move[0] >= 0, read(pool + "moves")):
            memory[destination] = memory[source]
        slots, starts, texts = read(pool + "slots"), read("row_starts"), {}
        memory[slots[slots >= 0]] = read("input_ids")[slots >= 0]
        for sequence, (prefix, table) in enumerate(
            zip(read("prefix_lens"), read(pool + "page_table"), strict=True)
        ):
            for row in range(*starts[sequence : sequence + 2]):
                if slots[row] >= 0:
                    bits = np.unpackbits(read("tree_mask")[row].view(np.uint8), bitorder="little")
                    pages, offsets = divmod(np.r_[:prefix, prefix + bits.nonzero()[0]], PAGE_SIZE)
                    texts[row] = tuple(memory[table[pages] * PAGE_SIZE + offsets].tolist())
        return texts

    def _update(self, updates, tokens):
        texts = {}
        for row, entry, source, destination in updates[(updates[:, :2] != NONE).any(1)].tolist():
            token = self.tail[entry] if row == NONE else int(tokens[row])
            self.tail[entry] = token
            texts[row] = self.states[destination] = (*self.states[source], token)
        return texts


class _Backend(HostGpuBackend):
    def __init__(self, library, cache, models):
        super().__init__(library, cache)
        self._models = iter(models)
        self.kernels.top_k = lambda *given: self.device.enqueue(partial(_top_k, *given[:-1]))

    def forward(self, bundle, model):
        pages = self.plan.cache.pages(model.context_length)
        memory = _Memory(model.architecture, pages, next(self._models))
        return lambda bindings: partial(self.device.enqueue, partial(memory.run, bindings))


def text_scheduler(
    path, drafters=(partly_right,), target=logits_after, costs=(1, 0.02), library=None, **cache
):
    """The bundle at `path` gives only the models' contracts. Time is simulated."""
    bundle, library = Bundle(path), library or cuda.stand_in_library()
    models = target, *drafters, *[target] * len(bundle.manifest.drafters)
    first, *others = open_runners(bundle, _Backend(library, CacheOptions(**cache), models))
    first.costs = FixedCosts(*costs)
    for runner in others:
        runner.costs = FixedCosts(0.03, 0.0005)
    return Scheduler(first, *others[: len(drafters)])
