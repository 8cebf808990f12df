"""The arithmetic of a benchmark, on a clock that only the stub backend moves."""

import pytest

from boxforge import Detector
from boxforge.errors import PictureError
from boxforge.measure import latency, measure_latency
from boxforge.runtime import detector as detector_module
from tests.models import spotted


@pytest.mark.parametrize("batch", [1, 2])
def test_fps_is_end_to_end_and_the_first_call_is_apart(spots, monkeypatch, batch):
    now, first = [0.0], [1.0]
    for module in (latency, detector_module):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    detector = Detector(spots, backend="onnxruntime", batch=batch)

    def takes(method, seconds):
        real = getattr(detector._backend, method)

        def timed(*arguments):
            now[0] += seconds + (first.pop() if first else 0)
            return real(*arguments)

        monkeypatch.setattr(detector._backend, method, timed)

    for method, seconds in {"stage": 0.010, "infer": 0.002, "require_finite": 0.003}.items():
        takes(method, seconds)
    report = measure_latency(detector, [spotted((0, 0, 0, 255))], runs=10, score=0.4).to_dict()

    assert report["fps"] == pytest.approx(batch * 66.67, abs=0.01)
    assert report["latency_ms"] == pytest.approx({"p50": 15, "p90": 15, "p99": 15})
    stages = {name: times["p50"] for name, times in report["stages_ms"].items()}
    assert stages == pytest.approx({"prepare": 10, "infer": 2, "finish": 3})
    assert (report["first_call_ms"], report["runs"]) == (pytest.approx(1015), 10)
    assert [verdict["met"] for verdict in report["paper"].values()] == [True, False]
    conditions = report["conditions"]
    assert (conditions["batch"], conditions["device"]) == (batch, "CPU")
    assert (conditions["thresholds"]["score"], conditions["boxes_per_picture"]) == (0.4, 1)


@pytest.mark.parametrize("pictures", [[], spotted()], ids=["none", "one, not in a list"])
def test_there_is_no_figure_without_a_list_of_pictures(spots, pictures):
    with pytest.raises(PictureError):
        measure_latency(Detector(spots, backend="onnxruntime"), pictures)
