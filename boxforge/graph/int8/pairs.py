"""Making Q/DQ pairs."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from boxforge.graph.edit import add_constant


def dequantize(graph: ir.Graph, inputs: list[ir.Value], axis: int | None = None) -> ir.Value:
    """`inputs` are the integers, their scale and their zero point."""
    result = ir.val(f"{inputs[0].name}/dequantized", inputs[1].dtype)
    attributes = {} if axis is None else {"axis": axis}
    graph.append(ir.node("DequantizeLinear", inputs, attributes, outputs=[result]))
    return result


def through_integers(
    graph: ir.Graph,
    value: ir.Value,
    scale: NDArray[Any],
    zero: NDArray[Any],
    axis: int | None = None,
) -> ir.Value:
    """`value`, quantised and dequantised. Sort the graph afterwards."""
    grid = constants(graph, str(value.name), scale=scale, zero=zero)
    integers = ir.val(f"{value.name}/quantized", grid[1].dtype)
    attributes = {} if axis is None else {"axis": axis}
    graph.append(ir.node("QuantizeLinear", [value, *grid], attributes, outputs=[integers]))
    return dequantize(graph, [integers, *grid], axis)


def constants(graph: ir.Graph, owner: str, **arrays: NDArray[Any]) -> list[ir.Value]:
    return [add_constant(graph, f"{owner}/{name}", np.asarray(a)) for name, a in arrays.items()]
