"""Our operators as TensorRT plugins (IPluginV3). Importing this module needs TensorRT."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from boxforge.errors import BuildError
from boxforge.kernels import PLUGIN_VERSION, tensorrt
from boxforge.kernels.operator import Buffer, Operator, pitch
from boxforge.kernels.preprocess import PACKED_CHANNELS
from boxforge.kernels.table import KERNELS

trt = tensorrt.load()
_INTERFACES = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)
_TYPES = {name: getattr(trt, name) for name in ("float32", "float16", "int32")}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def _channels_last(dtype: str, channels: int) -> Any:
    """HWC and HWC8 are the same in memory if no channel is spare.

    TensorRT 10.3 has only HWC8 for FP16, whereas TensorRT-RTX copies a map twice to make it.
    """
    unpadded = tensorrt.module_name() == tensorrt.RTX and 0 < channels == pitch(channels, dtype)
    return trt.TensorFormat.HWC if dtype == "float32" or unpadded else trt.TensorFormat.HWC8


class _Fields:
    """TensorRT keeps pointers into the arrays, so this lives as long as its owner."""

    def __init__(self, kind: type[Operator], values: Mapping[str, Any]) -> None:
        self._arrays, self._fields = [], []
        for field in dataclasses.fields(kind):
            whole = field.type is int
            array = np.array(values.get(field.name, 0), np.int32 if whole else np.float32, ndmin=1)
            dtype = trt.PluginFieldType.INT32 if whole else trt.PluginFieldType.FLOAT32
            self._arrays.append(array)
            self._fields.append(trt.PluginField(field.name, array, dtype))
        self.collection = trt.PluginFieldCollection(self._fields)


class Plugin(*_INTERFACES):  # type: ignore[misc]
    """`enqueue` only launches kernels on its stream, so a CUDA graph can capture it."""

    def __init__(self, operator: Operator) -> None:
        for interface in _INTERFACES:
            interface.__init__(self)
        self.plugin_name, self.plugin_version = operator.name, PLUGIN_VERSION
        self.plugin_namespace = ""
        self.operator = operator
        self.num_outputs = len(operator.output_types(["float32"] * 2))
        self._fields = _Fields(type(operator), vars(operator))

    def get_capability_interface(self, kind: Any) -> "Plugin":
        return self

    def clone(self) -> "Plugin":
        return Plugin(self.operator)

    def attach_to_context(self, context: Any) -> "Plugin":
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return self._fields.collection

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        names = self.operator.output_types([_NAMES[dtype] for dtype in input_types])
        return [_TYPES[name] for name in names]

    def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
        given = [tuple(dims[axis] for axis in range(len(dims))) for dims in inputs]
        return [
            trt.DimsExprs([builder.constant(s) if isinstance(s, int) else s for s in shape])
            for shape in self.operator.output_shapes(given)
        ]

    def supports_format_combination(self, position: int, tensors: Any, inputs: int) -> bool:
        """Only the tensors up to `position` are filled in."""
        types = [_NAMES.get(tensors[index].desc.type, "") for index in range(position + 1)]
        layout = trt.TensorFormat.LINEAR
        if position >= inputs:
            wanted = self.operator.output_types(types)[position - inputs]
        elif (fixed := self.operator.input_type(position)) is not None:
            wanted = fixed
        elif (wanted := types[1]) not in ("float32", "float16"):
            return False
        if position < inputs and self.operator.is_channels_last(position):
            layout = _channels_last(wanted, tensors[position].desc.dims[1])
        return bool(types[position] == wanted and tensors[position].desc.format == layout)

    def configure_plugin(self, inputs: Any, outputs: Any) -> None:
        pass

    def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
        return self.operator.workspace_bytes([tuple(tensor.max) for tensor in inputs])

    def set_tactic(self, tactic: int) -> None:
        pass

    def on_shape_change(self, inputs: Any, outputs: Any) -> None:
        pass

    def enqueue(
        self,
        input_descs: Any,
        output_descs: Any,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        buffers = [
            Buffer(address, tuple(tensor.dims), _NAMES[tensor.type])
            for address, tensor in zip(inputs, input_descs, strict=True)
        ]
        self.operator.enqueue(buffers, outputs, workspace, stream)


class Creator(trt.IPluginCreatorV3One):  # type: ignore[name-defined, misc]
    def __init__(self, kind: type[Operator]) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = kind.name, PLUGIN_VERSION, ""
        self._kind, self._fields = kind, _Fields(kind, {})
        self.field_names = self._fields.collection

    def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
        return Plugin(self._kind.from_fields({field.name: field.data for field in fields}))


def declare_packed_input(network: Any) -> None:
    """Tell TensorRT-RTX that FP16 images lie channels last. See `graph.packed_input`."""
    images = network.get_input(0)
    if images.dtype == trt.float16 and images.shape[1] == PACKED_CHANNELS:
        images.allowed_formats = 1 << int(trt.TensorFormat.HWC)


@functools.cache  # registers once, and keeps the creators alive for the registry
def register() -> list[Creator]:
    creators = [Creator(kind) for kind in KERNELS.values()]
    for creator in creators:
        if not trt.get_plugin_registry().register_creator(creator, ""):
            raise BuildError(
                f"TensorRT would not register the plugin {creator.name}.{tensorrt.recent_errors()}"
            )
    return creators
