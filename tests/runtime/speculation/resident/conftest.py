from functools import cache

import pytest

from specc.compiler.bundling import compile_bundle
from support import once, tiny


@pytest.fixture(scope="session")
def contracts():
    """contracts(family) is a bundle with a drafter of that family and a dense one.

    The tests replace its arithmetic.
    """

    def build(family, folder):
        target = tiny.save(tiny.family_model(family), folder / "target")
        drafts = [target, tiny.save(tiny.tiny_model(), folder / "dense")]
        types = {"weights": "fp16", "draft_weights": "fp16"}
        compile_bundle(target, folder / "bundle", drafts=drafts, backend="torch", **types)

    return cache(
        lambda family="llama": (
            once.built(f"contracts of {family}", lambda folder: build(family, folder)) / "bundle"
        )
    )
