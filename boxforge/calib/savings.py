"""A rough model of what a set of INT8 layers saves in a TensorRT engine, in multiplications.

It only decides which layers are the cheapest to leave in float. Where an INT8 layer meets a float
one, TensorRT runs a kernel that does nothing but convert the tensor between them.
"""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from boxforge.graph.edit import operands
from boxforge.graph.int8.layers import Layer

# Converting a value moves 3 bytes. A small YOLO on an Orin does about 8 multiplications in the time
# of a byte, and INT8 saves at best half of each multiplication.
_CONVERSION = 3 * 8 * 2


class Savings:
    def __init__(
        self, layers: Sequence[Layer], work: Mapping[str, float], sizes: Mapping[str, float]
    ) -> None:
        """`work` has each layer's multiplications, and `sizes` each tensor's number of values."""
        self._outputs = {layer.name: sizes[str(layer.output.name)] for layer in layers}
        self._work, self._readers = work, _readers(layers)

    def of(self, int8: Collection[str]) -> float:
        converted = (
            size
            for name, size in self._outputs.items()
            if any((reader in int8) != (name in int8) for reader in self._readers[name])
        )
        return sum(self._work[name] for name in int8) - _CONVERSION * sum(converted)


def _readers(layers: Sequence[Layer]) -> dict[str, set[str]]:
    """For each layer, the layers that its output reaches first."""
    names, inputs = {layer.node: layer.name for layer in layers}, {each.input for each in layers}
    readers: dict[str, set[str]] = {layer.name: set() for layer in layers}
    for layer in layers:
        seen: set[ir.Value] = set()
        waiting = [layer.input]
        while waiting:
            if (node := waiting.pop().producer()) in names:
                readers[names[node]].add(layer.name)
            elif node is not None and node.op_type != "Shape":
                # A residual's skip input has readers of its own, which decide its type.
                fresh = set(operands(node)) - seen - (inputs if node.op_type == "Add" else set())
                seen.update(fresh)
                waiting += fresh
    return readers
