from functools import partial

import pytest

from support.kernels import cuda


@pytest.fixture(scope="module")
def sanitised():
    with cuda.sanitised_process() as run:
        yield partial(run, cuda.on_host, cuda.sanitised_library())


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request):
    """machine(job, *arguments) runs on a GPU, or on the host under AddressSanitizer."""
    if request.param == "gpu":
        return cuda.on_gpu
    return partial(request.getfixturevalue("sanitised"), 1 if "whole" in request.param else 14)
