"""torch as the GPU pipeline's network: its tensors on our buffers, its work on our stream."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch import cuda as torch_cuda

from boxforge.errors import UnavailableError
from boxforge.kernels import cuda
from boxforge.runtime.backends.pipeline import GpuBackend, Network
from boxforge.runtime.backends.torch.program import Program, Weights
from boxforge.runtime.model_file import read_model
from boxforge.runtime.options import Compiled, Options


def sees_gpu() -> bool:
    return torch_cuda.is_available()


def open_on_torch(path: Path, options: Options, gpu: cuda.Device) -> GpuBackend:
    if not sees_gpu():
        raise UnavailableError(
            f"torch {torch.__version__} cannot use {gpu.name}. Install a CUDA build of torch that "
            "suits the driver, or use the tensorrt backend."
        )
    model, spec = read_model(path)
    compiled = Compiled.choose(spec, options)
    device = torch_device(gpu)
    return GpuBackend(gpu, compiled, lambda owner: TorchNetwork(model, compiled, device, owner))


class TorchNetwork(Network):
    name = "torch"

    def __init__(
        self, model: ir.Model, compiled: Compiled, device: torch.device, resources: cuda.Resources
    ) -> None:
        self._model, self._compiled, self._device = model, compiled, device
        self._weights = Weights(device)
        self._programs: dict[int, Program] = {}
        self._views: dict[tuple[int, int, str | None], Tensor] = {}
        self._graphs: list[torch_cuda.CUDAGraph] = []
        resources.on_free(self._release)

    def enqueue(self, batch: int, addresses: Mapping[str, int], stream: int) -> None:
        with (
            torch.no_grad(),
            torch_cuda.stream(torch_cuda.ExternalStream(stream, self._device)),
            _our_settings(),
        ):
            if batch not in self._programs:
                graph = self._compiled.lower(self._model, batch).graph
                self._programs[batch] = Program(graph, self._weights)
            program = self._programs[batch]
            inputs = [self._view(value, addresses, batch) for value in program.inputs]
            for value, result in zip(program.outputs, program.run(inputs), strict=True):
                self._view(value, addresses, batch).copy_(result)

    def capture(self, resources: cuda.Resources, stream: int, enqueue: Callable[[], None]) -> int:
        """torch must do the capturing, so that its allocator sets the graph's memory aside."""
        graph = torch_cuda.CUDAGraph()
        # The graphs never run at once, and copy their results out, so they can share their memory.
        # A pool ends with its last graph, so it is taken from one that is alive.
        pool = self._graphs[0].pool() if self._graphs else None
        ours = torch_cuda.ExternalStream(stream, self._device)
        with (
            torch_cuda.stream(ours),  # a capture that fails would leave it as the caller's
            torch_cuda.graph(graph, pool=pool, stream=ours, capture_error_mode="thread_local"),
        ):
            enqueue()
        self._graphs.append(graph)
        resources.on_free(graph.reset)
        resources.on_free(lambda: self._graphs.remove(graph))
        return graph.raw_cuda_graph_exec()

    def _view(self, value: ir.Value, addresses: Mapping[str, int], batch: int) -> Tensor:
        """Made in the run before a capture, since making one asks the driver about the pointer."""
        key = addresses[str(value.name)], batch, value.name
        if key not in self._views:
            assert value.shape is not None
            assert value.dtype is not None
            layout = {"shape": value.shape.numpy(), "typestr": value.dtype.numpy().str}
            self._views[key] = tensor_at(
                {**layout, "data": (key[0], False), "version": 2}, self._device
            )
        return self._views[key]

    def _release(self) -> None:
        self._programs.clear()
        self._views.clear()
        self._weights = Weights(self._device)


@contextmanager
def _our_settings() -> Iterator[None]:
    """The fastest algorithms, but no TF32: FP32 is chosen for its accuracy."""
    backends: Any = torch.backends
    cudnn, conv, matmul = backends.cudnn, backends.cudnn.conv, backends.cuda.matmul
    before = cudnn.benchmark, conv.fp32_precision, matmul.fp32_precision
    cudnn.benchmark, conv.fp32_precision, matmul.fp32_precision = True, "ieee", "ieee"
    try:
        yield
    finally:
        cudnn.benchmark, conv.fp32_precision, matmul.fp32_precision = before


def torch_device(gpu: cuda.Device) -> torch.device:
    return torch.device("cuda", gpu.index)


def tensor_at(interface: Mapping[str, object], device: torch.device) -> Tensor:
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
