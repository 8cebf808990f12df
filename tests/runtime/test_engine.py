"""Builds with the real TensorRT, the cache, and engines that do not belong where they are."""

import json
import os
import shutil
import subprocess
import sys
import threading
from unittest.mock import Mock

import onnx
import onnx_ir as ir
import pytest

from boxforge import Detector, build_engine
from boxforge.errors import BuildError, CheckError, ModelError, OptionError, UnavailableError
from boxforge.kernels import tensorrt
from boxforge.runtime.engine import build, builder
from boxforge.runtime.model_file import read_model
from boxforge.runtime.options import Compiled, Options
from tests.models import spotted, write_spot_detector

pytestmark = pytest.mark.usefixtures("_tensorrt")
needs_rtx = pytest.mark.skipif(
    tensorrt.module_name() == tensorrt.MAINLINE, reason="needs TensorRT-RTX"
)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BOXFORGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def engine(spots, gpu, tmp_path):
    return build_engine(spots, tmp_path / "spots.engine").path


@needs_rtx
@pytest.mark.parametrize("name", ["yolov5n", "yolo_fastest", "detr"])
def test_each_family_builds_in_both_precisions_with_our_plugin(request, name, export):
    model = request.getfixturevalue(name)
    full, half = (build_engine(model, precision=p, sm=89) for p in ("fp32", "fp16"))
    assert b"BoxforgeNMS" in full.engine.plan
    assert b"BoxforgeNMS" in half.engine.plan
    assert len(half.engine.plan) < len(full.engine.plan)
    assert half.agreement is None


def test_a_raw_engine_has_no_plugin_and_gives_the_same_boxes(spots, gpu, tmp_path):
    built = build_engine(spots, tmp_path / "raw.engine", raw=True, batch=2)
    assert b"BoxforgeNMS" not in built.path.read_bytes()
    with Detector(built.path) as detector:
        found = detector.batch([spotted((0, 0, 0, 255)), spotted((1, 2, 2, 255))])
    assert [each.boxes.tolist() for each in found] == [[[0, 0, 8, 8]], [[16, 8, 24, 16]]]


def test_an_engine_runs_from_another_folder_without_its_model(engine, tmp_path):
    (tmp_path / "device").mkdir()
    for suffix in ("", ".json"):
        shutil.move(f"{engine}{suffix}", tmp_path / "device" / f"moved.engine{suffix}")
    with Detector(tmp_path / "device" / "moved.engine") as detector:
        assert detector(spotted((1, 2, 1, 255))).names == ["grün"]


def test_a_cached_engine_loads_without_onnx_or_polygraphy(spots, gpu, monkeypatch):
    build_engine(spots)
    for name in ("onnxruntime", "polygraphy", "boxforge.graph.lower"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delattr(build, "read_model")
    with Detector(spots, backend="tensorrt") as detector:
        assert len(detector(spotted((1, 2, 1, 255)))) == 1
    program = (
        "import sys, boxforge.runtime.engine.build, boxforge.kernels.plugins; print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"onnx", "onnx_ir", "polygraphy", "torch"} & set(imported)


@needs_rtx
def test_every_change_rebuilds_and_no_change_does_not(tiny, empty_cache, tmp_path, monkeypatch):
    model = shutil.copy(tiny, tmp_path / "m.onnx")

    def rebuilds(**options):
        return not build_engine(model, **{"sm": 89, **options}).cached

    assert rebuilds()
    assert not rebuilds()
    assert rebuilds(size="32x32")
    assert rebuilds(max_detections=10)
    assert rebuilds(sm=86)

    before, proto = model.stat(), onnx.load(model)
    weights = max(proto.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weights.raw_data = bytes(len(weights.raw_data))
    onnx.save(proto, model)
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert model.stat().st_size == before.st_size
    assert rebuilds()

    monkeypatch.setattr(build, "code_digest", lambda *packages: "a newer plugin")
    assert rebuilds()
    build_engine(model, sm=89).path.write_bytes(b"damaged")
    assert rebuilds()
    assert not rebuilds()


def test_an_engine_from_other_weights_fails_its_check_and_is_not_kept(
    spots, gpu, empty_cache, tmp_path, monkeypatch
):
    altered = build_engine(write_spot_detector(tmp_path / "altered.onnx", gain=0.7))
    assert altered.agreement.matched == altered.agreement.compared > 50
    monkeypatch.setattr(builder, "compile_plan", lambda model, order: altered.engine.plan)
    with pytest.raises(CheckError, match="differs from onnxruntime"):
        build_engine(spots, tmp_path / "spots.engine")
    assert list(tmp_path.rglob("*.engine")) == [altered.path]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("gpu", "Orin", "built for Orin"),
        ("sm", 53, "sm_53"),
        ("tensorrt", "tensorrt 10.3.0", "built by tensorrt 10.3.0"),
        ("plugins", "0", "version 0 of the plugins"),
    ],
)
def test_an_engine_from_elsewhere_says_what_differs(engine, field, value, message):
    description = engine.with_suffix(".engine.json")
    fields = json.loads(description.read_bytes())
    fields["platform"][field] = value
    description.write_text(json.dumps(fields))
    with pytest.raises(ModelError, match=f"{message}.*boxforge build"):
        Detector(engine)


def test_each_kind_of_broken_engine_file_has_its_own_message(engine, spots):
    plan, description = engine.read_bytes(), engine.with_suffix(".engine.json")
    for content, message in [
        (plan[:100], f"has 100 of its {len(plan):,} bytes"),
        (plan[::-1], "has changed"),
        (spots.read_bytes(), "is an ONNX model"),
    ]:
        engine.write_bytes(content)
        with pytest.raises(ModelError, match=message):
            Detector(engine)
    engine.write_bytes(plan)
    description.write_text("{}")
    with pytest.raises(ModelError, match="damaged"):
        Detector(engine)
    description.unlink()
    with pytest.raises(ModelError, match="copy both"):
        Detector(engine)


def test_a_plan_that_tensorrt_rejects_gives_its_words_and_leaks_nothing(
    engine, emulator, monkeypatch
):
    monkeypatch.setattr("tests.emulator.tensorrt.graphs_by_plan", {})
    tensorrt.logger().log(tensorrt.load().ILogger.Severity.ERROR, "Cannot find plugin: BoxforgeNMS")
    with pytest.raises(ModelError, match=r"Build it again on this machine\.\nCannot find plugin"):
        Detector(engine)


@pytest.mark.parametrize(
    "asked",
    [
        {"precision": "fp32"},
        {"size": 32},
        {"batch": 2},
        {"max_detections": 301},
        {"backend": "torch"},
    ],
)
def test_an_engine_does_not_pretend_to_be_what_it_is_not(engine, asked):
    with pytest.raises(OptionError, match=r"\.onnx model"):
        Detector(engine, **asked)


@needs_rtx
def test_a_parser_error_arrives_whole(spots, tmp_path):
    proto = onnx.load(spots)
    next(node for node in proto.graph.node if node.op_type == "Relu").op_type = "Hardmaxx"
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(BuildError, match=r"(?s)could not build.*Hardmaxx.*Plugin not found"):
        build_engine(tmp_path / "m.onnx", tmp_path / "m.engine", sm=89, precision="fp32")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@needs_rtx
def test_an_architecture_that_rtx_lacks_is_refused_with_the_way_there(spots):
    with pytest.raises(OptionError, match="Jetson"):
        build_engine(spots, sm=87)


@pytest.mark.parametrize(
    ("name", "version", "supported"),
    [
        ("tensorrt", "8.6.2", False),
        ("tensorrt", "10.1.0", False),
        ("tensorrt", "10.3.0", True),
        ("tensorrt", "10.16.1.11", True),
        ("tensorrt", "11.4.1", True),
        ("tensorrt", "12.0.0", False),
        ("tensorrt_rtx", "1.6.0.1", False),
    ],
)
def test_an_unsupported_version_is_named_up_front(name, version, supported):
    if supported:
        assert tensorrt.require_supported(name, version) is None
    else:
        with pytest.raises(UnavailableError, match=f"{name} {version} is not supported"):
            tensorrt.require_supported(name, version)


def test_spelling_out_a_default_finds_the_same_engine(spots, gpu):
    build_engine(spots)
    assert build_engine(spots, size="64x96", max_detections=300).cached


def test_a_cached_engine_that_fails_its_check_is_dropped(spots, gpu, empty_cache, monkeypatch):
    built = build_engine(spots)
    monkeypatch.setattr(build, "check", Mock(side_effect=CheckError("differs")))
    with pytest.raises(CheckError):
        build_engine(spots)
    assert not built.path.exists()


@needs_rtx
def test_rtx_builds_for_graph_capture_and_without_tf32(spots, tmp_path):
    model, spec = read_model(spots)
    ir.save(Compiled.choose(spec, Options()).lower(model, 1), tmp_path / "model.onnx")
    program = """
from polygraphy.backend import trt as polygraphy
from boxforge.kernels import tensorrt
from boxforge.runtime.engine import builder
flags = tensorrt.load().BuilderFlag
def report(network, config, cache):
    print(config.get_flag(flags.REQUIRE_USER_ALLOCATION), config.get_flag(flags.TF32))
    return b""
polygraphy.engine_bytes_from_network = report
builder._build(builder.Order(1, None, 89, None))
"""
    command, environment = [sys.executable, "-c", program], builder._environment(tmp_path)
    assert b"True False" in subprocess.check_output(command, cwd=tmp_path, env=environment)


def test_a_build_that_is_killed_names_memory_and_spoils_nothing(
    spots, engine, empty_cache, tmp_path, monkeypatch
):
    class Doomed(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            threading.Timer(0.1, self.kill).start()

    before = {path: path.read_bytes() for path in engine.parent.glob("*.engine*")}
    monkeypatch.setattr(subprocess, "Popen", Doomed)
    with pytest.raises(BuildError, match="killed, most likely for lack of memory"):
        build_engine(spots, engine, batch=7)
    assert {path: path.read_bytes() for path in engine.parent.glob("*.engine*")} == before != {}
    assert not list(tmp_path.rglob(".*"))


def test_a_driver_too_old_for_the_packages_is_named(spots, emulator):
    emulator.do_cuDriverGetVersion = lambda: 12060
    with pytest.raises(
        UnavailableError, match=r"for CUDA 13, and the NVIDIA driver only for 12\.6"
    ):
        Detector(spots)
    assert Detector(spots, device="cpu")(spotted((0, 0, 0, 255))).names == ["red"]


@pytest.mark.parametrize(
    ("version", "fused"),
    [("10.3.0", False), ("10.5.0.18", False), ("10.6.0", True), ("11.0.0", True)],
)
def test_norms_stay_fused_from_tensorrt_10_6(monkeypatch, version, fused):
    monkeypatch.setattr(tensorrt, "module_name", lambda: tensorrt.MAINLINE)
    monkeypatch.setattr(tensorrt, "load", lambda: Mock(__version__=version))
    assert tensorrt.parses_fused_norms() is fused


@needs_rtx
def test_an_old_parser_is_given_no_fused_norm_of_detrs(detr, empty_cache, monkeypatch):
    monkeypatch.setattr(tensorrt, "parses_fused_norms", lambda: False)
    monkeypatch.setattr(builder, "compile_plan", compile_plan := Mock(return_value=b"a plan"))
    build_engine(detr, size=256, batch=2, sm=89)
    operators = {node.op_type for node in compile_plan.call_args.args[0].graph}
    assert operators & {"LayerNormalization", "Sqrt"} == {"Sqrt"}


@pytest.mark.parametrize(
    ("precision", "error"), [("fp16", BuildError), ("int8", builder.KilledError)]
)
def test_a_failure_that_scales_cannot_explain_is_not_tried_again(monkeypatch, precision, error):
    monkeypatch.setattr(builder, "compile_plan", compile_plan := Mock(side_effect=error("no")))
    with pytest.raises(error):
        build._compile(Mock(), precision, builder.Order(1, None, 89, None))
    assert compile_plan.call_count == 1
