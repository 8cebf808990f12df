"""What calibration decides, and how a model file holds it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from boxforge.errors import ModelError
from boxforge.graph.operators import DOMAIN, OPSET
from boxforge.spec import Pattern

PATTERN_NAMES: dict[Pattern, str] = {"tensorrt": "TensorRT", "cpu": "the CPU"}

# A function that nothing calls: it can hold tensors, and runtimes pass over it in silence.
_HOLDER = (DOMAIN, "Int8Plan", "")
_CHOICES = "choices"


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
    """The plan as one pattern follows it.

    The patterns share their weights. TensorRT's symmetric grid is coarser, so it clips sooner and
    leaves more layers in float.
    """

    layers: Mapping[str, Weights]
    """The layers that run in INT8, by the name of their node."""
    ranges: Mapping[str, Range]
    """By the name of the tensor."""

    def only(self, names: Iterable[str]) -> "Plan":
        return replace(self, layers={name: self.layers[name] for name in names})


def store_plans(model: ir.Model, plans: Mapping[Pattern, Plan]) -> None:
    choices = {
        name: {"layers": list(plan.layers), "ranges": plan.ranges} for name, plan in plans.items()
    }
    arrays = {_CHOICES: np.frombuffer(json.dumps(choices, sort_keys=True).encode(), np.uint8)}
    for plan in plans.values():
        for name, weights in plan.layers.items():
            arrays |= {f"{name}:{field}": array for field, array in weights._asdict().items()}
    nodes = [
        ir.node("Constant", [], {"value": ir.tensor(array)}, outputs=[ir.val(key)])
        for key, array in arrays.items()
    ]
    body = ir.Graph([], nodes[0].outputs, nodes=nodes, opset_imports={"": OPSET})
    model.functions[_HOLDER] = ir.Function(*_HOLDER, graph=body, attributes=[])


def planned_patterns(model: ir.Model) -> dict[Pattern, Any]:
    """The choices of each pattern that the model has a plan for."""
    arrays = _arrays(model)
    return dict(json.loads(arrays[_CHOICES].tobytes())) if arrays else {}


def stored_plan(model: ir.Model, pattern: Pattern) -> Plan:
    arrays, chosen = _arrays(model), planned_patterns(model).get(pattern)
    if chosen is None:
        raise ModelError(
            f"The model has no INT8 plan for {PATTERN_NAMES[pattern]}. "
            "Make one: boxforge calibrate MODEL --images DIR"
        )
    return Plan(
        {
            name: Weights._make(arrays[f"{name}:{field}"] for field in Weights._fields)
            for name in chosen["layers"]
        },
        {name: Range(*bounds) for name, bounds in chosen["ranges"].items()},
    )


def _arrays(model: ir.Model) -> dict[str | None, NDArray[Any]]:
    nodes = model.functions.get(_HOLDER, ())
    return {node.outputs[0].name: node.attributes["value"].as_tensor().numpy() for node in nodes}
