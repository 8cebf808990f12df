"""Two small detectors with random weights. Between them, their engines use every plugin."""

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from boxforge.graph.edit import forget_shapes, tidy
from boxforge.graph.fold import fold_constants
from boxforge.graph.operators import DOMAIN, IR_VERSION, OPSET, attach_functions
from boxforge.graph.tail import end_with_nms
from boxforge.recipe import Recipe, Size
from boxforge.spec import Regions, Spec


def _conv_silu(result: str, source: str, attributes: str = "group = 1") -> str:
    return f"""
    [{result}] {result}_sum = Conv <{attributes}> ({source}, {result}_weights, {result}_bias)
    {result}_gate = Sigmoid ({result}_sum)
    {result} = Mul ({result}_sum, {result}_gate)"""


# These are the patterns that TensorRT fuses in real detectors, each into a kernel that can fail to
# build: SiLU, a split, a residual Add, pooling, a depthwise layer, upsampling and a Concat.
_BACKBONE = f"""
    {_conv_silu("stem", "images", "strides = [4, 4]")}
    {_conv_silu("wide", "stem")}
    left, right = Split <axis = 1, num_outputs = 2> (wide)
    {_conv_silu("branch", "right", "pads = [1, 1, 1, 1]")}
    residual = Add (right, branch)
    coarse = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (residual)
    [deep] deep = Conv <group = 32, pads = [1, 1, 1, 1]> (coarse, deep_weights, deep_bias)
    active = Relu (deep)
    upsampled = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
        (active, , doubling)
    merged = Concat <axis = 1> (upsampled, left, residual)
    [neck] features = Conv (merged, neck_weights, neck_bias)
"""
_CONVOLUTIONS = {
    "stem": (32, 3, 4, 4),
    "wide": (64, 32, 1, 1),
    "branch": (32, 32, 3, 3),
    "deep": (32, 1, 3, 3),
    "neck": (32, 96, 1, 1),
    "dense": (8, 32, 1, 1),
}

_ONE_STAGE = """
    [dense] outputs = Conv (features, dense_weights, dense_bias)
    cells = Reshape (outputs, by_cell)
    logits = Slice (cells, zero, four, one)
    rated = Sigmoid (logits)
    shifts = Slice (cells, four, eight, one)
    corners = Add (shifts, cell_boxes)
    found = Transpose <perm = [0, 2, 1]> (corners)
"""

# Its proposals do not depend on the pixels, so that every precision has the same.
_TWO_STAGES = f"""
    size = Cast <to = 1> (valid_size)
    zeros = Sub (size, size)
    zero = ReduceSum (zeros, one)
    logits = Add (zero, fixed_logits)
    deep_zero = Unsqueeze (zero, one)
    anchors = Add (deep_zero, fixed_anchors)
    regions, rows, taint = {DOMAIN}.BoxforgeProposals <considered = 64, slots = 32, iou = 0.7,
        least_side = 1.0> (anchors, proposal_score, logits)
    aligned = {DOMAIN}.BoxforgeRoiAlign <rows = 2, columns = 2, scales = [0.25],
        least_areas = [0.0], samples = 2, aligned = 0> (regions, features)
    pooled = {DOMAIN}.BoxforgeRoiPool <rows = 2, columns = 2, scale = 0.25> (regions, features)
    warped = {DOMAIN}.BoxforgeWarp <rows = 2, columns = 2> (regions, images)
    joined = Concat <axis = 2> (aligned, pooled, warped)
    flat = Reshape (joined, by_region)
    [head] margins = MatMul (flat, head_weights)
    faint = Sub (margins, offset)
    likelihoods = Sigmoid (faint)
    found = Relu (regions)
    rated = Transpose <perm = [0, 2, 1]> (likelihoods)
"""


def yolo() -> ir.Model:
    """It has a box and four scores for each cell of 4 pixels."""
    starts = np.mgrid[0:64:4, 0:96:4][::-1].reshape(1, 2, -1)
    constants = {"zero": [0], "four": [4], "eight": [8], "by_cell": [0, 8, 384]}
    cell_boxes = np.concatenate([starts, starts + 12.0], axis=1)
    return _model(_ONE_STAGE, "", {**constants, "cell_boxes": cell_boxes}, None)


def rcnn() -> ir.Model:
    random = np.random.default_rng(1)
    constants = {
        "head_weights": random.normal(0, 0.07, (268, 4)),
        "offset": 4.0,  # a faint score shows any error in its margin in full
        "fixed_logits": random.normal(0, 1, (1, 200)),
        "fixed_anchors": np.sort(random.random((200, 2, 2)) * 60, axis=1).reshape(1, 200, 4),
        "by_region": [0, 0, 268],
    }
    return _model(_TWO_STAGES, ", float[1] proposal_score", constants, Regions(32))


def _model(head: str, inputs: str, constants: dict[str, Any], regions: Regions | None) -> ir.Model:
    """`inputs` declares those that not every model has."""
    proto = onnx.parser.parse_model(
        f"""<ir_version: {IR_VERSION}, opset_import: ["": {OPSET}, "{DOMAIN}": 1]>
        small (float[batch, 3, 64, 96] images, int32[batch, 2] valid_size {inputs})
            => (float[batch, ?, 4] found, float[batch, 4, ?] rated) {{ {_BACKBONE} {head} }}"""
    )
    random = np.random.default_rng(0)
    constants = {**constants, "one": [1], "doubling": [1.0, 1.0, 2.0, 2.0]}
    for name, shape in _CONVOLUTIONS.items():
        constants[f"{name}_weights"] = random.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        constants[f"{name}_bias"] = random.normal(0, 0.07, shape[0])
    for name, values in constants.items():
        array = np.asarray(values, np.float32 if np.asarray(values).dtype == float else np.int64)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    model = ir.from_proto(proto)
    end_with_nms(model.graph)
    attach_functions(model)
    tidy(model)
    fold_constants(model)  # which also gives each value its type
    forget_shapes(model.graph)
    spec = Spec("doctor", tuple("abcd"), Recipe(Size(64, 96)), regions=regions)
    model.metadata_props.update(spec.to_metadata())
    return model
