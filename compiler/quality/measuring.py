"""Runs a written model on the reference's text, and compares their logits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from specc.compiler.lowering.plan import Planned
from specc.compiler.quality.emulation import emulated_logits
from specc.compiler.quality.reference import Reference
from specc.compiler.sources.layerwise import batch_of
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import Quality
from specc.runtime.engines.cpu.library import Cpu
from specc.runtime.engines.memory import SLOTS, MemoryPlan
from specc.runtime.options import pages_for

_ROWS = 16  # Few rows are compared at a time, since each is as long as the vocabulary.


def measure(bundle: Bundle, ranks: Sequence[Planned], reference: Reference) -> Quality:
    ordered = sorted(ranks, key=lambda rank: (rank.share.layers.start, rank.share.shard))
    run = _engine_logits if bundle.manifest.backend == "onnxruntime" else emulated_logits
    exact, scored = reference.logits, [*ranks[0].entry.head_tokens]
    return compare(exact[:, scored] if scored else exact, run(bundle, ordered, reference.tokens))


def compare(exact: Tensor, found: Tensor) -> Quality:
    total = 0.0
    for parts in zip(torch.split(exact, _ROWS), torch.split(found, _ROWS), strict=True):
        log_p, log_q = (part.double().log_softmax(1) for part in parts)
        total += float((log_p.exp() * (log_p - log_q)).sum())
    agrees = (exact.argmax(1) == found.argmax(1)) & found.amax(1).isfinite()
    return Quality(
        kl_divergence=round(abs(total) / len(exact), 6) if np.isfinite(total) else None,
        top_token_agreement=round(int(agrees.sum()) / len(exact), 4),
        tokens=len(exact),
    )


def _engine_logits(bundle: Bundle, stages: Sequence[Planned], tokens: list[int]) -> Tensor:
    """The CPU engine runs one stage at a time, and streams its layers from the disk."""
    from specc.runtime.engines.cpu.engine import OnnxRuntimeEngine  # It is optional on a GPU.

    cpu, batch = Cpu(), batch_of(stages[0].share.whole, tokens, scored=len(tokens))
    hidden = None
    for entry in (stage.entry for stage in stages):
        plan = MemoryPlan(
            streamed={entry.weights: range(entry.layers)} if entry.layers > SLOTS else {}
        )
        engine = OnnxRuntimeEngine(bundle, entry, pages_for(len(tokens)), cpu, plan)
        if hidden is not None:
            engine.hidden["hidden_in"][:] = hidden
        scores, hidden = engine.run(batch), engine.hidden.get("hidden_out")
        del engine  # The next stage needs its memory.
    return torch.from_numpy(np.stack([scores.row(row) for row in range(len(tokens))]))
