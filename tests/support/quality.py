"""A compile's figures of quality, and the same worked out with transformers."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.functional import kl_div

from specc.compiler.bundling import compile_bundle
from specc.compiler.quality import reference
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.limits import QUALITY_TOKENS
from specc.tools.bench.perplexity import logits_of
from support.bundles import open_target


class Compiled(NamedTuple):
    path: Path
    manifest: Manifest
    said: str


def compiled(source, path, **settings):
    said = []
    compile_bundle(str(source), path, announce=said.append, **settings)
    return Compiled(path, Manifest.read(path), "\n".join(said))


def measured_tokens(path):
    return Bundle(path).tokenizer.encode(reference._TEXT.read_text("utf-8")).ids[:QUALITY_TOKENS]


def figures(exact, found):
    """The mean KL divergence and the share of equal top tokens."""
    log_p, log_q = (torch.as_tensor(logits).double().log_softmax(1) for logits in (exact, found))
    divergence = kl_div(log_q, log_p, reduction="batchmean", log_target=True)
    return float(divergence), float((log_p.argmax(1) == log_q.argmax(1)).double().mean())


def against_transformers(model, path, tokens=None):
    """Of the loaded bundle's target, by default on the text that its compile measured."""
    tokens = tokens or measured_tokens(path)
    found = logits_of(open_target(path, device="cpu"), tokens)
    return figures(model(torch.tensor([tokens])).logits[0], found)
