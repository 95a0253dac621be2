"""Checks that TensorRT can run here, and gives the GPU engine a plan to run."""

from functools import partial
from typing import Any

import tensorrt as trt

from specc.plugins_cuda.compiling import sources_digest
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import Engine
from specc.runtime.engines.cuda import build, requirements
from specc.runtime.engines.cuda.buckets import Bindings, Capacity
from specc.runtime.engines.cuda.device import Work
from specc.runtime.engines.cuda.engine import GraphEngine
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.cuda.planning import most_pages, plan_on_gpu
from specc.runtime.engines.cuda.tuning import TileTuner
from specc.runtime.engines.memory import Needs
from specc.runtime.engines.tensorrt import builder
from specc.runtime.engines.tensorrt.device import Gpu, PycudaDevice
from specc.runtime.engines.tensorrt.plans import PlanStore
from specc.runtime.limits import MIN_TENSORRT_VERSION, PAGE_SIZE


class TensorRtBackend:
    cpu = None

    def __init__(self, needs: Needs, index: int) -> None:
        major, minor = map(int, trt.__version__.split(".")[:2])
        if (major, minor) < MIN_TENSORRT_VERSION:
            raise requirements.refuse(
                f"TensorRT {trt.__version__} is too old",
                "install {}.{} or later".format(*MIN_TENSORRT_VERSION),
            )
        gpu = Gpu(index)
        requirements.require_kernels_fit(needs.models, gpu.name, gpu.capability)
        self.plan = plan_on_gpu(needs, gpu.name, *gpu.memory())
        self.description = f"TensorRT {trt.__version__} on {gpu.name}"
        builder.load_plugin(library := build.plugin_library(major))
        self._kernels = Kernels(library)  # The plugins must see the tiles that are chosen here.
        self._device = PycudaDevice(gpu, self._kernels)
        self._tuner = TileTuner(self._device, self._kernels, gpu.name)

    def open(self, bundle: Bundle, model: ModelEntry, pages: int) -> Engine:
        if pages > (most := most_pages(model)):
            raise requirements.refuse(
                f"TensorRT takes a cache of up to {most * PAGE_SIZE:,} tokens for {model.name}",
                "lower --cache-tokens",
            )
        streamed, limits = self.plan.streamed_layers(model), self.plan.limits_of(model)
        settings = (builder.profiles(limits), sources_digest(), bool(streamed))
        graph = bundle.path / model.graph
        with self._device.current():
            runtime = self._device.hold(builder.create(trt.Runtime))
            plan = PlanStore(bundle.path, bundle.manifest, self.description).load(
                model,
                settings,
                build=partial(
                    builder.build_plan,
                    graph,
                    model,
                    limits=limits,
                    streaming=bool(streamed),
                    current=self._device.current,
                ),
                read=runtime.deserialize_cuda_engine,
            )
            if plan is None:
                raise builder.failure(f"load its plan for {model.name}")
            if streamed:  # TensorRT picks the weights to stream, and brings its own buffers.
                outside = sum(len(model.layer_extent(layer)) for layer in streamed)
                plan.weight_streaming_budget_v2 = max(plan.streamable_weights_size - outside, 0)
            forward = _PlanForward(self._device.hold(plan), model, self._device)
        capacity = Capacity.of(bundle, model, pages, self.plan)
        tuner = None if streamed else self._tuner  # Transfers would swamp the timings.
        return GraphEngine(self._device, self._kernels, model, capacity, forward, tuner)


class _PlanForward:
    def __init__(self, plan: Any, model: ModelEntry, device: PycudaDevice) -> None:
        self._plan = plan
        self._model = model
        self._device = device
        self._scratch_bytes = plan.device_memory_size_v2
        self._scratch = device.zeros(self._scratch_bytes)

    def __call__(self, bindings: Bindings) -> Work:
        # A CUDA graph holds its context's state, so each bucket has one. They share the scratch.
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._device.hold(self._plan.create_execution_context(strategy))
        if context is None:
            raise builder.failure(f"make a context for {self._model.name}")
        context.set_device_memory(self._scratch, self._scratch_bytes)

        stream, inputs = self._device.stream, self._model.contract.graph_inputs
        if not (
            context.set_optimization_profile_async(builder.profile_for(bindings.bucket), stream)
            and all(context.set_input_shape(name, bindings.shapes[name]) for name in inputs)
            and all(context.set_tensor_address(*item) for item in bindings.addresses.items())
        ):
            raise builder.failure(f"bind {bindings.bucket.rows} rows of {self._model.name}")

        def enqueue() -> None:
            if not context.execute_async_v3(stream):
                raise builder.failure(f"run {self._model.name}")

        return enqueue
