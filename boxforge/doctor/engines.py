"""A small model that uses every plugin, through each GPU backend that is installed."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from boxforge.calib import calibrate
from boxforge.doctor.finding import Finding, attempt
from boxforge.graph.edit import forget_shapes, tidy
from boxforge.graph.fold import fold_constants
from boxforge.graph.operators import DOMAIN, IR_VERSION, OPSET, attach_functions
from boxforge.graph.tail import end_with_nms
from boxforge.kernels import cuda, tensorrt
from boxforge.recipe import Recipe, Size
from boxforge.runtime.backends.choice import open_backend, torch_sees_gpu
from boxforge.runtime.backends.onnxruntime import OnnxRuntimeBackend, has_cuda
from boxforge.runtime.check import Agreement, check, check_frames, probe
from boxforge.runtime.options import BackendName, Options
from boxforge.runtime.pictures import save_picture
from boxforge.spec import Precision, Regions, Spec


def _conv_silu(result: str, source: str, attributes: str = "group = 1") -> str:
    return f"""
    [{result}] {result}_sum = Conv <{attributes}> ({source}, {result}_weights, {result}_bias)
    {result}_gate = Sigmoid ({result}_sum)
    {result} = Mul ({result}_sum, {result}_gate)"""


# The backbone has the patterns that TensorRT fuses in real detectors, each in a kernel that can
# fail to build: SiLU, a split, a residual Add, pooling, a depthwise layer, upsampling and a Concat.
# The proposals do not depend on the pixels, so that every precision has the same.
_MODEL = f"""<ir_version: {IR_VERSION}, opset_import: ["": {OPSET}, "{DOMAIN}": 1]>
small (float[batch, 3, 64, 96] images, int32[batch, 2] valid_size, float[1] proposal_score)
    => (float[batch, ?, 4] found, float[batch, 4, ?] rated) {{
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
}}"""
_CONVOLUTIONS = {
    "stem": (32, 3, 4, 4),
    "wide": (64, 32, 1, 1),
    "branch": (32, 32, 3, 3),
    "deep": (32, 1, 3, 3),
    "neck": (32, 96, 1, 1),
}


def check_engines(gpu: cuda.Device) -> Iterator[Finding]:
    runs: list[tuple[BackendName, Precision]] = []
    runs += [("tensorrt", "fp16"), ("tensorrt", "int8")] if tensorrt.module_name() else []
    runs += [("torch", "fp16")] if torch_sees_gpu() else []
    runs += [("onnxruntime", "fp16")] if has_cuda() else []
    if not runs:
        yield Finding("backends", "absent", "Nothing here can run a model on the GPU.")
    with tempfile.TemporaryDirectory(prefix="boxforge-") as folder:
        for backend, precision in runs:
            run = partial(_run, Path(folder), backend, precision, gpu)
            yield attempt(f"{backend}, {precision}", run)


def _run(folder: Path, backend: BackendName, precision: Precision, gpu: cuda.Device) -> Agreement:
    ir.save(_small_model(), model := folder / "small.onnx")
    if precision == "int8":
        for index in range(8):
            save_picture(probe(Size(64, 96 + index)), folder / f"{index}.png")
        calibrate(model, folder, max_drop=100, target="tensorrt", method="minmax")
    with closing(open_backend(model, backend, Options(precision, batch=2), gpu.index)) as tested:
        return check(tested, OnnxRuntimeBackend(model), check_frames())


def _small_model() -> ir.Model:
    random, proto = np.random.default_rng(0), onnx.parser.parse_model(_MODEL)
    arrays: dict[str, Any] = {"head_weights": random.normal(0, 0.07, (268, 4))}
    for name, shape in _CONVOLUTIONS.items():
        arrays[f"{name}_weights"] = random.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        arrays[f"{name}_bias"] = random.normal(0, 0.07, shape[0])
    arrays["doubling"] = np.array([1, 1, 2, 2])
    arrays["offset"] = np.array(4)  # a faint score shows any error in its margin in full
    arrays["fixed_logits"] = random.normal(0, 1, (1, 200))
    arrays["fixed_anchors"] = np.sort(random.random((200, 2, 2)) * 60, axis=1).reshape(1, 200, 4)
    arrays = {name: array.astype(np.float32) for name, array in arrays.items()}
    arrays |= {"one": np.array([1], np.int64), "by_region": np.array([0, 0, 268], np.int64)}
    for name, array in arrays.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    model = ir.from_proto(proto)
    end_with_nms(model.graph)
    attach_functions(model)
    tidy(model)
    fold_constants(model)  # which also gives each value its type
    forget_shapes(model.graph)
    spec = Spec("doctor", tuple("abcd"), Recipe(Size(64, 96)), regions=Regions(32))
    model.metadata_props.update(spec.to_metadata())
    return model
