"""A pytest plugin: a test marked `gpu` is skipped, with the reason, where it cannot run."""

import importlib.util
from functools import cache

import pytest

from specc.runtime import SpeccError
from specc.runtime.engines.cuda.requirements import require_driver


@cache
def why_no_gpu():
    import torch

    try:
        require_driver()
    except SpeccError as error:
        return str(error).partition(";")[0]
    return None if torch.cuda.is_available() else f"torch {torch.__version__} cannot use the GPU"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")


def pytest_sessionstart(session):
    if session.config.getoption("--require-gpu") and why_no_gpu():
        raise pytest.UsageError(why_no_gpu())


def pytest_runtest_setup(item):
    """The marker's arguments are the packages that the test needs besides torch."""
    for marker in item.iter_markers("gpu"):
        if why_no_gpu():
            pytest.skip(f"optional: needs a GPU: {why_no_gpu()}")
        for package in marker.args:
            if importlib.util.find_spec(package) is None:
                pytest.skip(f"optional: needs {package}, which is not installed")
