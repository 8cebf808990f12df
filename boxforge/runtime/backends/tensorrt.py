"""A TensorRT engine as the GPU pipeline's network."""

from collections.abc import Mapping
from typing import Any

from boxforge.errors import InferenceError, ModelError
from boxforge.kernels import cuda, tensorrt
from boxforge.kernels.nms import Nms
from boxforge.kernels.operator import Buffer
from boxforge.runtime.backends.pipeline import GpuBackend, Network
from boxforge.runtime.backends.rtx import RtxContexts
from boxforge.runtime.options import Compiled
from boxforge.spec import THRESHOLD_INPUTS, output_layout


def open_on_tensorrt(plan: bytes, compiled: Compiled, gpu: cuda.Device) -> GpuBackend:
    kind = RawEngine if compiled.raw else Engine
    return GpuBackend(
        gpu, compiled, lambda resources: kind(plan, compiled, resources), gpu.integrated
    )


class Engine(Network):
    name = "tensorrt"

    def __init__(self, plan: bytes, compiled: Compiled, resources: cuda.Resources) -> None:
        from boxforge.kernels import plugins

        tensorrt.register_standard_plugins()
        plugins.register()
        self._trt = tensorrt.load()
        self._runtime = self._trt.Runtime(tensorrt.logger())
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise ModelError(
                "TensorRT could not load the engine. Build it again on this machine."
                + tensorrt.recent_errors()
            )
        self._names = [self._engine.get_tensor_name(i) for i in range(self._engine.num_io_tensors)]
        # A captured graph depends on its context's shapes, so each batch size has a context of its
        # own. They never run at once, and share one block of scratch memory.
        self._contexts: dict[int, Any] = {}
        is_rtx = tensorrt.module_name() == tensorrt.RTX
        self._rtx = RtxContexts(self._engine, plan) if is_rtx else None
        self._scratch_bytes = self._engine.device_memory_size_v2
        self._scratch = resources.device_memory(self._scratch_bytes)
        resources.on_free(self._release)

    def enqueue(self, batch: int, addresses: Mapping[str, int], stream: int) -> None:
        if is_first_run := batch not in self._contexts:
            self._contexts[batch] = self._new_context(batch)
        context = self._contexts[batch]
        for name in self._names:
            _require(context.set_tensor_address(name, addresses[name]), f"bind {name}")
        _require(context.execute_async_v3(stream), "run the engine")
        if is_first_run and self._rtx:
            self._rtx.save_kernels()

    def _new_context(self, batch: int) -> Any:
        trt, engine = self._trt, self._engine
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._rtx.create() if self._rtx else engine.create_execution_context(strategy)
        _require(context is not None, "create an execution context")
        context.set_device_memory(self._scratch, self._scratch_bytes)
        for name in self._names:
            first, *rest = engine.get_tensor_shape(name)
            if first == -1 and engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                _require(context.set_input_shape(name, (batch, *rest)), f"take a batch of {batch}")
        return context

    def _release(self) -> None:
        """In the order that TensorRT asks for: contexts, the engine, the runtime."""
        self._contexts.clear()
        self._rtx = None
        self._engine = None
        self._runtime = None


class RawEngine(Engine):
    """An engine without plugins, followed by the NMS kernel."""

    def __init__(self, plan: bytes, compiled: Compiled, resources: cuda.Resources) -> None:
        super().__init__(plan, compiled, resources)
        _, classes, rows = self._engine.get_tensor_shape("scores")
        self._nms, self._sides = Nms(compiled.slots), (classes, rows)
        self._dense = {
            "boxes": resources.device_memory(compiled.batch * rows * 4 * 4),
            "scores": resources.device_memory(compiled.batch * rows * classes * 4),
        }
        shapes = [(compiled.batch, rows, 4), (compiled.batch, classes, rows)]
        self._workspace = resources.device_memory(self._nms.workspace_bytes(shapes))

    def enqueue(self, batch: int, addresses: Mapping[str, int], stream: int) -> None:
        super().enqueue(batch, {**addresses, **self._dense}, stream)
        inputs = [
            Buffer(self._dense["boxes"], (batch, self._sides[1], 4)),
            Buffer(self._dense["scores"], (batch, *self._sides)),
            *(Buffer(addresses[name], (1,), dtype) for name, dtype in THRESHOLD_INPUTS.items()),
        ]
        outputs = [addresses[name] for name in output_layout(self._nms.slots)]
        self._nms.enqueue(inputs, outputs, self._workspace, stream)


def _require(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise InferenceError(f"TensorRT could not {action}.{tensorrt.recent_errors()}")
