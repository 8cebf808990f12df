"""Run either form of an operator on arrays: its kernel, or its ONNX function."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from boxforge.graph.operators import DOMAIN, IR_VERSION, OPSET, attach_functions
from boxforge.kernels import cuda, preprocess
from boxforge.kernels.operator import Buffer, Operator, pitch
from boxforge.recipe import Recipe, Size
from boxforge.runtime.backends.base import Placed
from boxforge.runtime.backends.buffers import PICTURES, Staging
from boxforge.runtime.backends.onnxruntime import open_session
from boxforge.runtime.surface import Pixels, host_bytes, size_of
from boxforge.spec import Thresholds

Array = NDArray[Any]


class Scratch:
    def __init__(self, resources: cuda.Resources) -> None:
        self.resources, self.stream = resources, resources.stream()

    def put(self, array: Array) -> int:
        address = self.resources.device_memory(array.nbytes)
        if array.nbytes:
            packed = np.ascontiguousarray(array)
            cuda.upload(address, packed, self.stream)
            cuda.synchronize(self.stream)
        return address

    def junk(self, shape: Any, dtype: DTypeLike) -> int:
        return self.put(np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize, 0xAB, np.uint8))

    def get(self, address: int, shape: Any, dtype: DTypeLike) -> Array:
        pinned = self.resources.pinned_memory(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        cuda.download(pinned, address, self.stream)
        cuda.synchronize(self.stream)
        return pinned.view(dtype).reshape(shape).copy()


@contextmanager
def scratch(gpu: cuda.Device) -> Iterator[Scratch]:
    resources = cuda.Resources()
    with gpu:
        try:
            yield Scratch(resources)
        finally:
            resources.free()


def run_kernel(gpu: cuda.Device, operator: Operator, *arrays: Array) -> list[Array]:
    """Its outputs, in memory that was full of junk."""
    shapes, types = [a.shape for a in arrays], [a.dtype.name for a in arrays]
    forms = list(zip(operator.output_shapes(shapes), operator.output_types(types), strict=True))
    with scratch(gpu) as device:
        inputs = []
        for index, array in enumerate(arrays):
            if operator.is_channels_last(index):
                spare = pitch(array.shape[1], array.dtype.name) - array.shape[1]
                padding = [(0, 0)] * 3 + [(0, spare)]
                array = np.pad(array.transpose(0, 2, 3, 1), padding, constant_values=np.nan)
            inputs.append(Buffer(device.put(array), shapes[index], types[index]))
        outputs = [device.junk(*form) for form in forms]
        workspace = device.junk(operator.workspace_bytes(shapes), np.uint8)
        operator.enqueue(inputs, outputs, workspace, device.stream)
        return [device.get(at, *form) for at, form in zip(outputs, forms, strict=True)]


def run_function(operator: Operator, *arrays: Array, dense: bool = True) -> list[Array]:
    feeds = {f"input{index}": array for index, array in enumerate(arrays)}
    inputs = [ir.val(n, ir.DataType.from_numpy(a.dtype), [None] * a.ndim) for n, a in feeds.items()]
    count = len(operator.output_types(["float32"] * 2))
    node = ir.node(operator.name, inputs, vars(operator), domain=DOMAIN, num_outputs=count)
    graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports={"": OPSET}, name="alone")
    attach_functions(model := ir.Model(graph, ir_version=IR_VERSION), dense=dense)
    return list(open_session(model, threads=1).run(None, feeds))


def run_preprocess(
    gpu: cuda.Device, frames: list[Pixels], recipe: Recipe, canvas: Size, half: bool = False
) -> Array:
    """The images as the network gets them: packed if `half`, and otherwise as planes."""
    sides = (*canvas, preprocess.PACKED_CHANNELS) if half else (3, *canvas)
    form = (len(frames), *sides), np.float16 if half else np.float32
    with scratch(gpu) as device:
        staging = Staging(device.resources, len(frames), sum(map(host_bytes, frames)))
        staging.write([Placed(f, recipe.place(size_of(f), canvas)) for f in frames], Thresholds())
        images, pictures = device.junk(*form), staging.addresses[PICTURES]
        preprocess.enqueue_upload(staging.host.ctypes.data, staging.device, device.stream)
        preprocess.enqueue(recipe, canvas, half, len(frames), pictures, images, device.stream)
        return device.get(images, *form)
