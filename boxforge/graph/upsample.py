"""Apply a 1x1 convolution before a nearest upsample, and not after the Concat that follows it.

    conv(concat(upsample(coarse), skip)) = upsample(conv(coarse)) + conv(skip)

Each new convolution takes its own columns of the weights. The coarse map's share then costs a
quarter of the arithmetic, and the joined map is never written.
"""

import math

import numpy as np
import onnx_ir as ir

from boxforge.graph.convolutions import weights_of
from boxforge.graph.edit import (
    add_constant,
    append,
    constant_of,
    copy_node,
    operands,
    replace_value,
    shape_for_one,
    tidy,
)

_KEEP_CHANNELS = frozenset("HardSwish LeakyRelu MaxPool Mish Relu Sigmoid Softplus Tanh".split())


def convolve_before_upsampling(
    model: ir.Model, least_values: int = 0, together: bool = False
) -> None:
    """Rewrite every such Concat, but for those of a map known to hold fewer than `least_values`.

    With `together`, the convolutions that read one Concat share one convolution of the coarse map
    and one upsample. Layers in Q/DQ are left alone, so apply an INT8 plan first.
    """
    graph = model.graph
    for node in list(graph):
        if node.op_type == "Concat" and node.attributes.get_int("axis") in (1, -3):
            shape = shape_for_one(node.outputs[0])
            if shape is None or math.prod(shape) >= least_values:
                _rewrite(graph, node, together)
    graph.sort()
    tidy(model)


def _rewrite(graph: ir.Graph, concat: ir.Node, together: bool) -> None:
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

    for group in [convs] if together else [[conv] for conv in convs]:
        matrices = [np.asarray(constant_of(conv.inputs[1])) for conv in group]
        stacked = np.concatenate([matrix[:, coarse_columns] for matrix in matrices])
        small = copy_node(graph, group[0], coarse, add_constant(graph, f"{coarse.name}/w", stacked))
        large, end = _resized(graph, resize, small, len(stacked)), 0
        for conv, matrix in zip(group, matrices, strict=True):
            start, end = end, end + len(matrix)
            share = append(graph, "Slice", large, [start], [end], [1]) if group[1:] else large
            weights = add_constant(graph, f"{skip.name}/w", matrix[:, skip_columns].copy())
            rest = copy_node(graph, conv, skip, weights, *conv.inputs[2:])
            replace_value(conv.outputs[0], append(graph, "Add", rest, share))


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
