"""The parts of the search: trials that share work, and the cost of a boundary."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from boxforge.calib.drift import Drift
from boxforge.calib.prepare import prepare
from boxforge.calib.sample import gather
from boxforge.calib.savings import Savings
from boxforge.graph.int8.layers import weighted_layers
from boxforge.graph.int8.plan import Plan
from boxforge.runtime.model_file import read_model
from tests.models import write_probes
from tests.test_released import FOLDER


@pytest.mark.parametrize("pattern", ["cpu", "tensorrt"])
@pytest.mark.parametrize("name", ["yolo", "faster-rcnn"])
def test_trials_that_share_their_first_layers_drift_as_whole_runs_do(name, pattern, tmp_path):
    model, spec = read_model(FOLDER / f"format1-{name}.onnx")
    samples = gather(write_probes(tmp_path / "images", 4), spec, None, tmp_path).usable
    material, drift = prepare(model, spec, samples, ["mse"]), Drift(model, spec, samples)
    whole = Plan(material.weights, material.ranges["mse"])
    plans = [whole.only([layer]) for layer in whole.layers]
    alone = [drift.measure(plan, pattern, samples).sum() for plan in plans]
    expected = np.array(alone) / drift.evidence(samples).sum()
    assert expected.max() > 1e-6
    for first in range(len(plans) - 1):
        shared = drift.overall(plans[first : first + 2], pattern, samples)
        np.testing.assert_allclose(shared, expected[first : first + 2], rtol=0.05, atol=1e-9)


def test_a_float_layer_costs_least_beside_another():
    steps = " ".join(f"[c{n}] y{n} = Conv (x{n}, w) x{n + 1} = Relu (y{n})" for n in range(5))
    text = f"""<ir_version: 9, opset_import: ["": 19]>
        g (float[1, 1, 4, 4] x0) => (float[1, 1, 4, 4] x5)
        <float[1, 1, 1, 1] w = {{1}}> {{ {steps} }}"""
    layers = weighted_layers(ir.from_proto(onnx.parser.parse_model(text)).graph)
    work, sizes = {f"c{n}": 10_000 for n in range(5)}, {f"y{n}": 100 for n in range(5)}
    saved = Savings(layers, work, sizes).of
    boundary = 40_000 - saved({"c1", "c2", "c3", "c4"})
    assert saved(set(work)) == 50_000 > boundary > 0
    assert saved({"c2", "c3", "c4"}) == 30_000 - boundary
    assert saved({"c1", "c2", "c4"}) == 30_000 - 3 * boundary
