"""The graphs that a plan becomes, and the steps that make the plan."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from boxforge.calib import calibrate
from boxforge.calib.observe import Extremes, Histogram, Moments
from boxforge.calib.ranges import METHODS
from boxforge.calib.rounding import round_weights
from boxforge.errors import ModelError
from boxforge.graph.edit import add_constant
from boxforge.graph.int8.cpu import quantize_for_cpu
from boxforge.graph.int8.layers import Layer
from boxforge.graph.int8.plan import stored_plan
from boxforge.graph.int8.tensorrt import check_rules
from boxforge.graph.lower import Target, lower
from boxforge.runtime.model_file import read_model
from tests.models import write_probes


@pytest.fixture(scope="module")
def calibrated(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("patterns")
    return calibrate(
        tiny, write_probes(folder / "pictures", 8), folder / "m.onnx", max_drop=50
    ).path


def for_tensorrt(path):
    model, spec = read_model(path)
    for node in (node for node in model.graph if node.op_type == "Conv"):
        node.attributes.pop("kernel_shape", None)  # optional in ONNX, but not to TensorRT 10.3
    return lower(model, Target(spec.recipe.size, "int8", 1, 300, half_input=True))


def quantizers(graph, of_weights):
    nodes = (node for node in graph if node.op_type == "QuantizeLinear")
    return [node for node in nodes if node.inputs[0].is_initializer() == of_weights]


def test_tensorrts_pattern_has_fp16_around_it_and_nothing_after_the_heads(calibrated):
    lowered = for_tensorrt(calibrated)
    onnx.checker.check_model(ir.to_proto(lowered), full_check=True)
    graph = lowered.graph
    convs = [node for node in graph if node.op_type == "Conv"]
    assert all(conv.inputs[1].is_initializer() for conv in convs[:2])  # they have only 8 channels
    for conv in convs[2:]:
        assert [value.producer().op_type for value in conv.inputs[:2]] == ["DequantizeLinear"] * 2
        assert conv.inputs[2].dtype == ir.DataType.FLOAT16
        assert len(conv.attributes.get_ints("kernel_shape")) == 2
    for node in quantizers(graph, of_weights=False):
        assert "Conv" in {user.op_type for user in node.successors()[0].successors()}


def test_tensorrts_float_weights_round_back_to_the_plans_integers(calibrated):
    plan = stored_plan(read_model(calibrated)[0], "tensorrt")
    for node in quantizers(for_tensorrt(calibrated).graph, of_weights=True):
        weights, scales = (
            value.const_value.numpy().astype(np.float32) for value in node.inputs[:2]
        )
        layer = node.successors()[0].successors()[0].name
        rounded = np.rint(weights.reshape(len(scales), -1) / scales[:, None])
        np.testing.assert_array_equal(rounded, plan.layers[layer].integers)


@pytest.mark.parametrize(
    ("of_weights", "index", "array", "message"),
    [
        (False, 2, np.uint8(0), "not symmetric INT8"),
        (False, 2, np.int8(3), "not symmetric INT8"),
        (False, 1, np.float16(0), "not a positive constant"),
        (False, 1, np.float32(1), "not of its input's type"),
        (False, 1, np.ones(3, np.float16), "one scale"),
        (True, None, None, "by output channel"),
    ],
)
def test_what_tensorrt_would_take_wrongly_is_refused(calibrated, of_weights, index, array, message):
    graph = for_tensorrt(calibrated).graph
    node = quantizers(graph, of_weights)[0]
    if index:
        node.replace_input_with(index, add_constant(graph, "wrong", np.asarray(array)))
    else:
        node.attributes["axis"] = ir.AttrInt64("axis", 1)
    with pytest.raises(ModelError, match=message):
        check_rules(graph)


def test_the_cpus_pattern_runs_on_integer_kernels_that_cannot_saturate(calibrated, tmp_path):
    model, _ = read_model(calibrated)
    quantize_for_cpu(model, plan := stored_plan(model, "cpu"))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    kinds = Counter(node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node)
    assert (kinds["QLinearConv"], kinds["MatMulIntegerToFloat"]) == (2, 2)
    # Without VNNI, two products are summed in 16 bits.
    assert (
        2 * 255 * max(abs(weights.integers).max().item() for weights in plan.layers.values())
        < 2**15
    )


def test_rounding_leaves_less_error_in_the_outputs_than_the_nearest_would():
    random = np.random.default_rng(0)
    inputs = np.float32(random.normal(size=(4096, 12)) @ random.normal(size=(12, 100)) + 3)
    weights = np.float32(random.normal(size=(20, 100)))
    graph = ir.Graph([], [], nodes=[])
    parameters = [add_constant(graph, "p", array) for array in (weights, np.zeros(20, np.float32))]
    moments = Moments(layer := Layer(ir.node("Gemm", [ir.val("x"), *parameters], {"transB": 1})))
    for part in np.split(inputs, 16):
        moments.add(moments.patches(part, seed=0))
    integers, scales, bias = round_weights(layer, moments)
    ours = inputs @ (integers * scales[:, None] - weights).T + bias
    nearest = inputs @ (np.rint(weights / scales[:, None]) * scales[:, None] - weights).T
    assert ours.std() < 0.5 * (nearest - nearest.mean(axis=0)).std()
    assert abs(ours.mean(axis=0)).max() < 0.01 * abs(nearest.mean(axis=0)).max()


@pytest.mark.parametrize(
    ("method", "least", "most"),
    [("minmax", 20, np.inf), ("percentile", 4.2, 4.7), ("entropy", 2.5, 6), ("mse", 3.7, 4.2)],
)
def test_each_method_treats_an_outlier_in_its_own_way(method, least, most):
    values = np.float32(np.append(np.random.default_rng(0).normal(size=2_000_000), 20))
    histogram = Histogram(Extremes(values.min(keepdims=True), values.max(keepdims=True), 1))
    histogram.counts += histogram.count(values)
    assert histogram.counts.sum() == len(values)
    order = np.abs(histogram.centres).argsort()
    assert (
        least <= METHODS[method](np.abs(histogram.centres)[order], histogram.counts[order]) <= most
    )
