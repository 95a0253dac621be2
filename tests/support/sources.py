"""Holds a SOURCE against another's model, without compiling it."""

import numpy as np
import torch

from specc.compiler.sources.layerwise import LayerwiseModel
from specc.compiler.sources.opening import open_source

TOKENS = list(range(40, 70))


def assert_logits(source, model, **settings):
    opened = open_source(str(source), **settings)
    ours = LayerwiseModel(opened.architecture, opened.open_weights()).run(TOKENS, 1).row(0)
    expected = model(input_ids=torch.tensor([TOKENS])).logits[0, -1].detach()
    np.testing.assert_allclose(ours, expected, atol=2e-4)
    return opened
