"""Checks that TensorRT can run here, and puts a plan's passes behind the GPU engine."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorrt as trt

from specc.runtime.bundle import Bundle
from specc.runtime.cache import CacheOptions
from specc.runtime.engines.contract import Engine
from specc.runtime.engines.cpu import Cpu
from specc.runtime.engines.cuda import build, requirements
from specc.runtime.engines.cuda.device import Work
from specc.runtime.engines.cuda.engine import Bindings, GraphEngine, buffer_bytes
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.tensorrt import builder
from specc.runtime.engines.tensorrt.device import Gpu, PycudaDevice
from specc.runtime.engines.tensorrt.plans import PlanStore
from specc.runtime.manifest import ModelEntry

OLDEST_VERSION = (10, 3)


class TensorRtBackend:
    cpu: Cpu | None = None

    def __init__(
        self, models: Sequence[ModelEntry], weight_bytes: int, cache: CacheOptions, index: int
    ) -> None:
        major, minor = map(int, trt.__version__.split(".")[:2])
        if (major, minor) < OLDEST_VERSION:
            raise requirements.refuse(
                f"TensorRT {trt.__version__} is too old",
                "install {}.{} or later".format(*OLDEST_VERSION),
            )
        gpu = Gpu(index)
        requirements.require_kernels_fit(models, gpu.name, gpu.capability)
        buffers = buffer_bytes(models, cache)
        requirements.require_memory(gpu.name, gpu.free_bytes(), weight_bytes, buffers)
        self.description = f"TensorRT {trt.__version__} on {gpu.name}"
        builder.load_plugin(build.plugin_library(major))
        self._kernels = Kernels(build.kernel_library())
        self._device = PycudaDevice(gpu, self._kernels)

    def open(self, bundle: Bundle, model: ModelEntry, pages: int) -> Engine:
        with self._device.current():
            runtime = self._device.hold(trt.Runtime(builder.LOGGER))
            plan = PlanStore(bundle.path, bundle.manifest, self.description).load(
                model,
                settings=(builder.PROFILES, pages, build.sources_digest()),
                build=partial(builder.build_plan, bundle.path / model.graph, model, pages),
                read=runtime.deserialize_cuda_engine,
            )
            if plan is None:
                raise builder.failure(f"load its plan for {model.name}")
            forward = _PlanForward(self._device.hold(plan), model, self._device)
        return GraphEngine(self._device, self._kernels, model, pages, forward)


class _PlanForward:
    def __init__(self, plan: Any, model: ModelEntry, device: PycudaDevice) -> None:
        self._plan = plan
        self._model = model
        self._device = device
        self._scratch_bytes = plan.device_memory_size_v2
        self._scratch = device.zeros(self._scratch_bytes)

    def __call__(self, bindings: Bindings) -> Work:
        # A graph holds its context's state, so each bucket has its own. They share the scratch.
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._device.hold(self._plan.create_execution_context(strategy))
        if context is None:
            raise builder.failure(f"make a context for {self._model.name}")
        context.set_device_memory(self._scratch, self._scratch_bytes)

        stream = self._device.stream
        shapes = builder.input_shapes(self._model, bindings.bucket, bindings.pages)
        addresses = {**bindings.inputs, "logits": bindings.logits}
        for layer, address in enumerate(bindings.kv_pages):
            addresses[f"kv_pages.{layer}"] = addresses[f"kv_pages_out.{layer}"] = address
        if not (
            context.set_optimization_profile_async(builder.profile_for(bindings.bucket), stream)
            and all(context.set_input_shape(*item) for item in shapes.items())
            and all(context.set_tensor_address(*item) for item in addresses.items())
        ):
            raise builder.failure(f"bind {bindings.bucket.rows} rows of {self._model.name}")

        def enqueue() -> None:
            if not context.execute_async_v3(stream):
                raise builder.failure(f"run {self._model.name}")

        return enqueue
