"""Give NMS a head's FP16 logits as its convolutions wrote them, in the place of FP32 scores.

Otherwise every logit is read, widened, written as a score and read again, though few can pass. The
boxes are still decoded by the graph, from only their own channels. This applies when a score is the
sigmoid of a logit, or the product of two, as in YOLO since v3. Any other head is left as it is.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from boxforge.graph.convolutions import weights_of, with_outputs
from boxforge.graph.edit import append, operands, shape_for_one, tidy
from boxforge.graph.half import FLOAT, HALF, feeding_weighted_layers
from boxforge.graph.origins import Numbers, Origins, Planes
from boxforge.graph.tail import nms_node
from boxforge.kernels.nms import MAX_LEVELS, LogitNms
from boxforge.kernels.operator import pitch


@dataclass(frozen=True)
class _Level:
    conv: ir.Node
    anchors: int
    channels: list[int]
    """Those that the scores come from, in the order that `LogitNms` takes them."""


def give_logits_to_nms(model: ir.Model) -> None:
    """It follows the conversion to FP16, and needs every side but the batch size."""
    graph, nms = model.graph, nms_node(model.graph)
    boxes, scores, *thresholds = operands(nms)
    origins = Origins(graph, _last_convolutions(graph))
    if nms.attributes.get_int("own_boxes") or not (factors := origins.sigmoids.get(scores)):
        return
    levels, box_inputs = _levels(origins, factors), _box_inputs(origins, boxes)
    if not levels or box_inputs is None:
        return

    maps = {}
    for conv in dict.fromkeys([*(v.conv for v in levels), *(p.conv for p in box_inputs.values())]):
        for_scores = next((level.channels for level in levels if level.conv is conv), [])
        for_boxes = {v: planes.channels for v, planes in box_inputs.items() if planes.conv is conv}
        maps[conv] = _rearrange(graph, conv, for_scores, for_boxes)

    inputs = [boxes, *(maps[level.conv] for level in levels), *thresholds]
    nms.op_type = LogitNms.name
    nms.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        nms.replace_input_with(index, value)
    del nms.attributes["own_boxes"]
    nms.attributes.add(ir.AttrInt64("classes", factors[0].shape[1]))
    nms.attributes.add(ir.AttrFloat32s("anchors", [float(level.anchors) for level in levels]))
    nms.attributes.add(ir.AttrInt64("objectness", len(factors) - 1))
    graph.sort()
    tidy(model)


def _last_convolutions(graph: ir.Graph) -> list[ir.Node]:
    inner = feeding_weighted_layers(graph)
    last = (node for node in graph if node in inner and inner.isdisjoint(node.successors()))
    convs = (node for node in last if weights_of(node) is not None)
    return [n for n in convs if n.outputs[0].dtype == HALF and shape_for_one(n.outputs[0])]


def _levels(origins: Origins, factors: list[Numbers]) -> list[_Level]:
    """None at all, unless the scores, [1, classes, rows], have the form that the kernel takes."""
    classes = factors[0].shape[1]
    if len(factors) == 2 and (factors[1] != factors[1][:, :1]).any():
        factors = factors[::-1]
    if len(factors) > 2 or any((factor != factor[:, :1]).any() for factor in factors[1:]):
        return []
    levels: list[_Level] = []
    start = 0
    for _, run in groupby(origins.owners(factors[0][0, 0]).tolist()):
        rows = slice(start, start := start + len(list(run)))
        by_class = [origins.planes(row) for row in factors[0][0, :, rows]]
        shared = [origins.planes(factor[0, 0, rows]) for factor in factors[1:]]
        found = [planes for planes in (*by_class, *shared) if planes]
        if len(found) < classes + len(shared) or len({planes.conv for planes in found}) > 1:
            return []
        table = np.array([planes.channels for planes in found])  # a column for each anchor
        channels = [*table[:classes].T.ravel().tolist(), *table[classes:].ravel().tolist()]
        levels.append(_Level(found[0].conv, table.shape[1], channels))
    distinct = len({level.conv for level in levels}) == len(levels)
    return levels if distinct and len(levels) <= MAX_LEVELS else []


def _box_inputs(origins: Origins, boxes: ir.Value) -> dict[ir.Value, Planes] | None:
    """The outputs of the convolutions where arithmetic on boxes first reads them."""
    found: dict[ir.Value, Planes] = {}
    pending, seen = [boxes], {boxes}
    while pending:
        if (value := pending.pop()) in origins.copies:
            if value.dtype != FLOAT or not (planes := origins.planes(origins.copies[value])):
                return None
            found[value] = planes
        elif (node := value.producer()) is not None:
            pending += [source for source in operands(node) if source not in seen]
            seen.update(operands(node))
    return found


def _rearrange(
    graph: ir.Graph, conv: ir.Node, for_scores: list[int], for_boxes: dict[ir.Value, NDArray[Any]]
) -> ir.Value:
    """A map that starts with the scores' channels. The boxes' inputs are read from the rest."""
    order = for_scores + [int(each) for channels in for_boxes.values() for each in channels]
    start, end, result = len(for_scores), len(order), conv.outputs[0]
    if for_scores:  # with no spare channel in memory, TensorRT-RTX hands the map over as it is
        order += order[-1:] * (pitch(end, "float16") - end)
    assert result.shape is not None
    batch, count, *grid = result.shape
    if len(order) != count or order != list(range(len(order))):
        result = with_outputs(graph, conv, order)
        result.shape = ir.Shape([batch, len(order), *grid])

    def channels_of(source: ir.Value, first: int, last: int, total: int) -> ir.Value:
        whole = last - first == total
        return source if whole else append(graph, "Slice", source, [first], [last], [1])

    wide, first = append(graph, "Cast", channels_of(result, start, end, len(order)), to=FLOAT), 0
    for value, channels in for_boxes.items():
        part = channels_of(wide, first, first := first + len(channels), end - start)
        shaped = append(graph, "Reshape", part, [-1, *(shape_for_one(value) or ())[1:]])
        shaped.type, shaped.shape = value.type, value.shape
        value.replace_all_uses_with(shaped)
    return result
