"""Cut a model into stages, so that OpenVINO runs the heavy parts and ONNX Runtime the rest.

| Role    | Holds                                               | Precision          |
|---------|-----------------------------------------------------|--------------------|
| network | Weighted layers, and what lies between them         | FP32, BF16 or INT8 |
| pooling | RoIAlign over a feature pyramid                     | FP32               |
| rest    | Decoding, the sparse heads, proposals and NMS       | FP32               |

A one-stage detector is a network and then the rest. An R-CNN has a second network, for its regions.
"""

from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from boxforge.graph.cut import extract, producers
from boxforge.graph.edit import append, operands, replace_value, tidy
from boxforge.graph.half import is_layer
from boxforge.graph.int8.layers import Layer, is_plain
from boxforge.graph.operators import SHORTLIST
from boxforge.graph.whole_sizes import keep_sizes_whole
from boxforge.kernels.roi import RoiAlign
from boxforge.spec import IMAGES

Role = Literal["network", "pooling", "rest"]

# These, like our own operators, rank scores or read coordinates, so no network may hold them.
_BARRIERS = frozenset("If Loop Scan NonZero NonMaxSuppression TopK RoiAlign MaxRoiPool".split())
_REARRANGES = frozenset(["Reshape", "Transpose", "ReduceMax"])


class Stage(NamedTuple):
    role: Role
    model: ir.Model


def split_into_stages(model: ir.Model) -> list[Stage]:
    """Each stage reads, by name, the model's inputs and the outputs of earlier stages."""
    graph = model.graph
    common.InlinePass(lambda function: function.name == RoiAlign.name)(model)
    tidy(model)
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    keep_sizes_whole(model)
    depths = _depths(graph)
    feeding = _feeding_layers(graph, depths)
    network = _network_nodes(graph, depths, feeding)
    roles: dict[ir.Node, Role] = dict.fromkeys(graph, "rest")
    roles |= dict.fromkeys(_pooling_nodes(graph, depths, feeding - network), "pooling")
    roles |= dict.fromkeys(network, "network")

    def order(node: ir.Node) -> tuple[int, int]:
        """At each depth: pooling, barriers and what feeds the network, the network, the others."""
        rest = 1 if _is_barrier(node) or node in feeding else 3
        return depths[node], {"pooling": 0, "rest": rest, "network": 2}[roles[node]]

    runs = groupby(sorted(graph, key=order), roles.__getitem__)
    stages = [Stage(role, extract(model, list(nodes))) for role, nodes in runs]
    for role, part in stages:
        if role == "network":
            _declare_channels(part.graph)
            _keep_results_unrounded(part.graph)
        elif role == "pooling":
            _pool_channels_last(part.graph)
    return stages


def _is_barrier(node: ir.Node) -> bool:
    return bool(node.domain) or node.op_type in _BARRIERS


def _depths(graph: ir.Graph) -> dict[ir.Node, int]:
    """The most barriers on any path up to each node, itself included."""
    depths: dict[ir.Node, int] = {}
    for node in graph:
        depths[node] = max(map(depths.__getitem__, producers(node)), default=0) + _is_barrier(node)
    return depths


def _feeding_layers(graph: ir.Graph, depths: dict[ir.Node, int]) -> set[ir.Node]:
    """The weighted layers that no candidate filter precedes, and what feeds them at their depth."""
    sparse: set[ir.Node] = set()
    for node in graph:
        if node.op_type == SHORTLIST or not sparse.isdisjoint(producers(node)):
            sparse.add(node)
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if is_layer(node) and node not in sparse and not _decodes_distances(node):
            found.add(node)
        if node in found:
            found.update(each for each in producers(node) if depths[each] == depths[node])
    return found


def _decodes_distances(node: ir.Node) -> bool:
    """Whether it is DFL's weighted sum, which Ultralytics' own export writes as a convolution."""
    producer = operands(node)[0].producer()
    while producer is not None and producer.op_type in ("Reshape", "Transpose"):
        producer = operands(producer)[0].producer()
    return node.op_type == "Conv" and producer is not None and producer.op_type == "Softmax"


def _network_nodes(
    graph: ir.Graph, depths: dict[ir.Node, int], feeding: set[ir.Node]
) -> set[ir.Node]:
    """The first network starts at the image. A later one starts at its first weighted layer."""
    network: set[ir.Node] = set()
    for node in filter(feeding.__contains__, graph):
        follows = any(each in network and depths[each] == depths[node] for each in producers(node))
        if depths[node] == 0 or is_layer(node) or follows:
            network.add(node)
    # These change no value, and are quicker on all cores, while the map is still in their caches.
    for node in graph:
        follows = bool(producers(node)) and network.issuperset(producers(node))
        if follows and depths[node] == 0 and node.op_type in _REARRANGES:
            network.add(node)
    for node in [node for node in graph if node.op_type == "Shape" and node not in network]:
        readers = (each for each in operands(node)[0].consumers() if each.op_type != "Shape")
        if operands(node)[0].producer() in network and network.issuperset(readers):
            network.add(_tell_shape(graph, node, depths))
    return network


def _tell_shape(graph: ir.Graph, shape: ir.Node, depths: dict[ir.Node, int]) -> ir.Node:
    """The node for the network to run, so that a whole map is not handed over for its shape.

    One channel is handed over if that will do. A Shape would make OpenVINO choose precisions
    differently for fixed and for free sizes.
    """
    if shape.attributes.get_int("start", 0) < 2:
        return shape
    source = operands(shape)[0]
    channel = append(graph, "Slice", source, [0], [1], [1])
    graph.insert_before(shape, sliced := graph[-1])
    channel.type, depths[sliced] = source.type, depths[shape]
    shape.replace_input_with(0, channel)
    return sliced


def _pooling_nodes(
    graph: ir.Graph, depths: dict[ir.Node, int], before_network: set[ir.Node]
) -> set[ir.Node]:
    """Each level's RoIAlign, and what then arranges their results for the network."""
    pooling: set[ir.Node] = set()
    for node in graph:
        if node.op_type == "RoiAlign" and node.attributes.get_string("mode", "avg") == "avg":
            pooling.add(node)
        elif node in before_network and not _is_barrier(node):
            near = [each for each in producers(node) if depths[each] == depths[node]]
            if near and pooling.issuperset(near):
                pooling.add(node)
    return pooling


def _declare_channels(graph: ir.Graph) -> None:
    """OpenVINO must know a layer's input channels, which inference loses at a Reshape."""
    for node in graph:
        if node.op_type in ("Conv", "Gemm") and is_plain(node):
            layer = Layer(node)
            if layer.input.is_graph_input() and layer.input.name != IMAGES:
                channels = layer.weights.shape[1 - layer.axis] * layer.groups
                layer.input.shape = ir.Shape([None, channels, *[None] * (layer.weights.ndim - 2)])


def _keep_results_unrounded(graph: ir.Graph) -> None:
    """End each last convolution in an activation that changes nothing.

    In BF16, OpenVINO rounds the sums of a convolution that ends in its bias, and otherwise not.
    """
    for result in [node.outputs[0] for node in graph if node.op_type == "Conv"]:
        if all(node.op_type in _REARRANGES | {"Shape"} for node in result.consumers()):
            replace_value(result, append(graph, "LeakyRelu", None, alpha=1.0))
            graph[-1].replace_input_with(0, result)
    graph.sort()


def _pool_channels_last(graph: ir.Graph) -> None:
    """Put an identity convolution before each RoIAlign.

    OpenVINO pools ten times as fast from a channels-last map, and only a convolution gives it one.
    """
    for node in [node for node in graph if node.op_type == "RoiAlign"]:
        source, regions, images = operands(node)
        regions.shape, images.shape = ir.Shape([None, 4]), ir.Shape([None])
        if source.shape is not None and isinstance(channels := source.shape[1], int):
            ones = np.ones((channels, 1, 1, 1), np.float32)
            node.replace_input_with(0, append(graph, "Conv", source, ones, group=channels))
    graph.sort()
