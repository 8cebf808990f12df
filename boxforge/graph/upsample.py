"""Apply a 1x1 convolution before a nearest upsample, and not after the Concat that follows it.

    conv(concat(upsample(coarse), skip)) = upsample(conv(coarse)) + conv(skip)

Each new convolution takes its own columns of the weights. The coarse map's share then costs a
quarter of the arithmetic, and the joined map is never written.
"""

import numpy as np
import onnx_ir as ir

from boxforge.graph.convolutions import changed, weights_of
from boxforge.graph.edit import (
    add_constant,
    append,
    constant_of,
    copy_node,
    operands,
    replace_value,
    tidy,
)

_KEEP_CHANNELS = frozenset("HardSwish LeakyRelu MaxPool Mish Relu Sigmoid Softplus Tanh".split())


def convolve_before_upsampling(model: ir.Model) -> None:
    """Needs no shapes. It leaves alone the layers that are in Q/DQ, so apply an INT8 plan first."""
    graph = model.graph
    for node in list(graph):
        if node.op_type == "Concat" and node.attributes.get_int("axis") in (1, -3):
            _rewrite(graph, node)
    graph.sort()
    tidy(model)


def _rewrite(graph: ir.Graph, concat: ir.Node) -> None:
    parts, joined = operands(concat), concat.outputs[0]
    upsampled = [part for part in parts if _is_upsampled(part)]
    if len(parts) != 2 or len(upsampled) != 1 or joined.is_graph_output():
        return
    convs, resize = joined.consumers(), upsampled[0].producer()
    assert resize is not None
    coarse = operands(resize)[0]
    if not all(map(_is_pointwise, convs)) or (count := _channels(coarse)) is None:
        return
    if parts[0] is upsampled[0]:
        skip, coarse_columns, skip_columns = parts[1], slice(count), slice(count, None)
    else:
        skip, coarse_columns, skip_columns = parts[0], slice(-count, None), slice(-count)

    for conv in convs:
        _, weights, *bias = operands(conv)
        small = copy_node(graph, conv, coarse, _columns(graph, weights, coarse_columns))
        large = copy_node(graph, conv, skip, _columns(graph, weights, skip_columns), *bias)
        total = append(
            graph,
            "Add",
            large,
            _resized(graph, resize, small, len(np.asarray(constant_of(weights)))),
        )
        replace_value(conv.outputs[0], total)


def _resized(graph: ir.Graph, resize: ir.Node, source: ir.Value, channels: int) -> ir.Value:
    """`source` through a copy of `resize`, whose sizes, if it has any, count the channels too."""
    _, roi, scales, sizes = (*resize.inputs, None)[:4]
    if sizes is None:
        return copy_node(graph, resize, source, roi, scales)
    if (known := constant_of(sizes)) is not None:
        sizes = add_constant(graph, str(sizes.name), np.array([known[0], channels, *known[2:]]))
    else:
        batch, sides = (
            append(graph, "Slice", sizes, [0], [1]),
            append(graph, "Slice", sizes, [2], [4]),
        )
        sizes = append(graph, "Concat", batch, [channels], sides, axis=0)
    return copy_node(graph, resize, source, roi, scales, sizes)


def _columns(graph: ir.Graph, weights: ir.Value, columns: slice) -> ir.Value:
    return changed(graph, weights, lambda array: array[:, columns])


def _is_upsampled(value: ir.Value) -> bool:
    """Whether a Resize makes it for one reader, only by repeating pixels."""
    node = value.producer()
    if node is None or node.op_type != "Resize" or len(value.uses()) > 1 or value.is_graph_output():
        return False
    get = node.attributes.get_string
    if get("mode", "nearest") != "nearest" or "axes" in node.attributes:
        return False
    if get("coordinate_transformation_mode") == "tf_crop_and_resize":  # it can make up values
        return False
    if len(node.inputs) > 3 and node.inputs[3] is not None:
        return get("keep_aspect_ratio_policy", "stretch") == "stretch"
    scales = constant_of(node.inputs[2])
    return scales is not None and list(scales[:2]) == [1, 1] and bool((scales[2:] > 1).all())


def _is_pointwise(node: ir.Node) -> bool:
    weights, get = weights_of(node), node.attributes.get_ints
    if weights is None or operands(node)[1].const_value is None:
        return False
    return bool(np.prod([*weights.shape[2:], *get("strides", ())]) == 1) and not any(
        get("pads", ())
    )


def _channels(value: ir.Value) -> int | None:
    """A portable model holds no inner shapes, so this goes back to a convolution."""
    if value.shape is not None and len(value.shape) == 4 and isinstance(value.shape[1], int):
        return value.shape[1]
    if (node := value.producer()) is None:
        return None
    if node.op_type == "Conv":
        return None if (weights := constant_of(node.inputs[1])) is None else len(weights)
    if node.op_type in _KEEP_CHANNELS:
        return _channels(operands(node)[0])
    if node.op_type in ("Add", "Mul"):
        counts = [_channels(operand) for operand in operands(node)]
        return None if None in counts else max(filter(None, counts))
    return None
