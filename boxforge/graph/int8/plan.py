"""What calibration decides, and how a model file holds it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from boxforge.errors import ModelError
from boxforge.graph.operators import DOMAIN, OPSET

# A function that nothing calls: it can hold tensors, and runtimes pass over it in silence.
_HOLDER = (DOMAIN, "Int8Plan", "")
_RANGE = "range"


class Range(NamedTuple):
    """The values of a tensor that must be representable. It always holds zero."""

    low: float
    high: float


class Weights(NamedTuple):
    integers: NDArray[np.int8]
    """[outputs, inputs]"""
    scales: NDArray[np.float32]
    """[outputs]. FP16 holds each exactly."""
    bias: NDArray[np.float32]
    """[outputs], in place of the layer's own if it has one."""


@dataclass(frozen=True)
class Plan:
    layers: Mapping[str, Weights]
    """The layers that run in INT8, by the name of their node."""
    ranges: Mapping[str, Range]
    """By the name of the tensor."""

    def only(self, names: Iterable[str]) -> "Plan":
        return replace(self, layers={name: self.layers[name] for name in names})

    def store_in(self, model: ir.Model) -> None:
        arrays: dict[str, NDArray[Any]] = {
            f"{field}:{name}": array
            for name, weights in self.layers.items()
            for field, array in weights._asdict().items()
        }
        arrays |= {f"{_RANGE}:{name}": np.array(r, np.float32) for name, r in self.ranges.items()}
        nodes = [
            ir.node("Constant", [], {"value": ir.tensor(array)}, outputs=[ir.val(key)])
            for key, array in arrays.items()
        ]
        body = ir.Graph([], nodes[0].outputs, nodes=nodes, opset_imports={"": OPSET})
        model.functions[_HOLDER] = ir.Function(*_HOLDER, graph=body, attributes=[])

    @classmethod
    def stored_in(cls, model: ir.Model) -> "Plan":
        if _HOLDER not in model.functions:
            raise ModelError("The model has no INT8 plan. Make one: boxforge calibrate MODEL --images DIR")
        fields: dict[str, dict[str, NDArray[Any]]] = {name: {} for name in (*Weights._fields, _RANGE)}
        for node in model.functions[_HOLDER]:
            field, _, name = str(node.outputs[0].name).partition(":")
            fields[field][name] = node.attributes["value"].as_tensor().numpy()
        layers = {n: Weights._make(fields[f][n] for f in Weights._fields) for n in fields["integers"]}
        return cls(layers, {name: Range(*pair.tolist()) for name, pair in fields[_RANGE].items()})
