"""Our kernels as TensorRT plugins (IPluginV3). Importing this module needs TensorRT."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from boxforge.errors import BuildError
from boxforge.kernels import NMS, PLUGIN_VERSION, nms, tensorrt
from boxforge.spec import THRESHOLD_INPUTS, output_layout

trt = tensorrt.load()
_INTERFACES = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)


class NmsPlugin(*_INTERFACES):  # type: ignore[misc]
    """`enqueue` only launches kernels on its stream, so a CUDA graph can capture it."""

    def __init__(self, slots: int) -> None:
        for interface in _INTERFACES:
            interface.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace = NMS, PLUGIN_VERSION, ""
        self.slots, self.layout = slots, output_layout(slots)
        self.num_outputs = len(self.layout)
        # TensorRT keeps pointers into these, so they live as long as the plugin.
        self._slots = np.array([slots], np.int32)
        self._fields = trt.PluginFieldCollection([_slots_field(self._slots)])

    def get_capability_interface(self, kind: Any) -> "NmsPlugin":
        return self

    def clone(self) -> "NmsPlugin":
        return NmsPlugin(self.slots)

    def attach_to_context(self, context: Any) -> "NmsPlugin":
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return self._fields

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        return [getattr(trt, dtype) for dtype, _ in self.layout.values()]

    def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
        batch = inputs[0][0]
        return [
            trt.DimsExprs([batch, *map(builder.constant, shape)])
            for _, shape in self.layout.values()
        ]

    def supports_format_combination(self, position: int, tensors: Any, inputs: int) -> bool:
        types = ["float32", "float32", *THRESHOLD_INPUTS.values()]
        types += [dtype for dtype, _ in self.layout.values()]
        tensor = tensors[position].desc
        return bool(
            tensor.format == trt.TensorFormat.LINEAR
            and tensor.type == getattr(trt, types[position])
        )

    def configure_plugin(self, inputs: Any, outputs: Any) -> None:
        pass

    def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
        return self._problem(inputs[1].max).workspace_bytes()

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
        nms.enqueue(self._problem(input_descs[1].dims), inputs, outputs, workspace, stream)

    def _problem(self, score_dims: Any) -> nms.Problem:
        batch, classes, rows = score_dims
        return nms.Problem(batch, classes, rows, self.slots)


class NmsCreator(trt.IPluginCreatorV3One):  # type: ignore[name-defined, misc]
    def __init__(self) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = NMS, PLUGIN_VERSION, ""
        self._slots = np.zeros(1, np.int32)
        self._fields = trt.PluginFieldCollection([_slots_field(self._slots)])
        self.field_names = self._fields

    def create_plugin(self, name: str, fields: Any, phase: Any) -> NmsPlugin:
        return NmsPlugin(next(int(field.data[0]) for field in fields if field.name == "slots"))


def _slots_field(value: Any) -> Any:
    return trt.PluginField("slots", value, trt.PluginFieldType.INT32)


@functools.cache  # registers once, and keeps the creator alive for the registry
def register() -> NmsCreator:
    creator = NmsCreator()
    if not trt.get_plugin_registry().register_creator(creator, ""):
        raise BuildError(f"TensorRT would not register the {NMS} plugin.{tensorrt.recent_errors()}")
    return creator
