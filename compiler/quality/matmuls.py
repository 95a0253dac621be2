"""Changes how a model's matmuls round, without a change to the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class Matmuls(TorchFunctionMode):
    """Inside this context, `matmul(rows, ...)` becomes `run(matmul, rows, ...)`."""

    def __init__(self, run: Callable[..., Tensor]) -> None:
        self._run = run

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in (functional.linear, Tensor.matmul):
            return self._run(func, *args)
        return func(*args, **(kwargs or {}))
