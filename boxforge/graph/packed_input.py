"""Take the images as the first convolution reads them: channels last, and padded to four.

From planes, a compiler adds a kernel that only copies the images into that layout. The
preprocessing kernel can write it in the first place.
"""

import numpy as np
import onnx_ir as ir

from boxforge.graph.convolutions import QDQ, changed, weights_of
from boxforge.graph.edit import append, operands, tidy
from boxforge.graph.half import HALF
from boxforge.kernels.preprocess import PACKED_CHANNELS

_TO_PLANES = (0, 3, 1, 2)


def pack_input(model: ir.Model) -> None:
    """The first input becomes [batch, height, width, 4]. Its fourth channel must be zero."""
    graph, images = model.graph, model.graph.inputs[0]
    assert images.shape is not None
    batch, channels, height, width = images.shape
    assert isinstance(channels, int)
    uses, convs = list(images.uses()), _first_convolutions(images)
    planes = append(graph, "Transpose", images, perm=_TO_PLANES)
    if convs is None:
        planes = append(graph, "Slice", planes, [0], [channels], [1])
    planes.type = images.type
    for node, index in uses:
        node.replace_input_with(index, planes)
    padding = [(0, 0), (0, PACKED_CHANNELS - channels), (0, 0), (0, 0)]
    for conv in convs or ():
        conv.replace_input_with(1, changed(graph, operands(conv)[1], lambda w: np.pad(w, padding)))
    images.shape = ir.Shape([batch, height, width, PACKED_CHANNELS])
    graph.sort()
    tidy(model)


def without_transpose(model: ir.Model) -> ir.Model:
    """A copy that declares a packed input as [batch, 4, height, width], and has no Transpose.

    It is for a compiler that is told the input's layout in another way: the memory is the same.
    """
    model = model.clone()
    images = model.graph.inputs[0]
    if images.dtype == HALF and images.shape and images.shape[-1] == PACKED_CHANNELS:
        (transpose,) = images.consumers()
        images.shape = ir.Shape(images.shape[axis] for axis in _TO_PLANES)
        transpose.outputs[0].replace_all_uses_with(images)
        model.graph.remove(transpose, safe=True)
    return model


def _first_convolutions(value: ir.Value) -> list[ir.Node] | None:
    """Those that read `value`, maybe through Q/DQ. None if anything else needs its channels."""
    found = []
    for node in value.consumers():
        sides = range(4)[node.attributes.get_int("start") : node.attributes.get_int("end")]
        if weights_of(node) is not None:
            found.append(node)
        elif node.op_type in QDQ and (later := _first_convolutions(node.outputs[0])) is not None:
            found += later
        elif node.op_type != "Shape" or 1 in sides:
            return None
    return found
