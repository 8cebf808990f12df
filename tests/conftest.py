import functools
from importlib.util import find_spec

import pytest

from boxforge.kernels import compiler, cuda, tensorrt
from tests import models
from tests.emulator import install
from tests.outside import data_file, missing

REAL_GPU = cuda.has_gpu()


def pytest_report_header():
    return f"device: {cuda.open_device(0).name if REAL_GPU else 'emulated'}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if not find_spec("torch"):  # the runtime alone, as a device has it
        items[:] = [i for i in items if "export" not in i.fixturenames and "torch" not in i.name]
        items[:] = [i for i in items if "openvino" not in i.nodeid or find_spec("openvino")]
    for item in items:
        # What shares a slow export goes to one worker.
        group = "detr" if "detr" in item.nodeid else item.path.name
        item.add_marker(pytest.mark.xdist_group(group))
        if "gpu" in item.fixturenames:
            item.add_marker("device")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOXFORGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _one_onnx_registry():
    """For each export, torch would parse the source of all its operators again."""
    if find_spec("torch"):
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


@pytest.fixture
def emulator(monkeypatch):
    """The emulated driver, for a test that looks inside it."""
    if REAL_GPU:
        pytest.skip("this test needs the emulated device, and a real one is present")
    driver = install(monkeypatch)
    yield driver
    for cached in (cuda._open_device, compiler._module, compiler._kernel):
        cached.cache_clear()
    cuda._started_in.clear()
    assert not driver.contexts, "a context was left current"
    driver.require_all_freed()


@pytest.fixture
def gpu(request):
    """The real GPU if there is one, and the emulated one otherwise."""
    if not REAL_GPU:
        request.getfixturevalue("emulator")
    return cuda.open_device(0)


@pytest.fixture
def _tensorrt():
    if not tensorrt.module_name():
        missing("TensorRT is not installed")


@pytest.fixture(params=["tensorrt", "torch"])
def gpu_backend(request, gpu):
    if request.param == "tensorrt":
        request.getfixturevalue("_tensorrt")
    return request.param


@pytest.fixture(
    params=[
        "onnxruntime",
        "openvino",
        *(pytest.param(n, marks=pytest.mark.device) for n in ("tensorrt", "torch")),
    ]
)
def backend(request):
    if request.param == "tensorrt":
        request.getfixturevalue("_tensorrt")
    if request.param in ("tensorrt", "torch"):
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """For models that many tests share."""
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def spots(folder):
    return models.write_spot_detector(folder / "spots.onnx")


@pytest.fixture(scope="session")
def export():
    from boxforge.export import export_model

    return export_model


@pytest.fixture(scope="session")
def tiny_weights(folder, export):
    from tests.darknet_files import write_darknet

    return write_darknet(folder / "tiny", models.TINY_CFG)


@pytest.fixture(scope="session")
def tiny(folder, tiny_weights, export):
    return export(tiny_weights, folder / "tiny.onnx", names=["cat", "dog", "Bär"]).path


@pytest.fixture(scope="session")
def export_once(export, tmp_path_factory, pytestconfig):
    """For all the workers. A model appears whole, so at worst two make the same one at once."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if hasattr(pytestconfig, "workerinput") else own

    def once(source, **options):
        path = shared / f"{source.stem}.onnx"
        return path if path.exists() else export(source, path, **options).path

    return once


@pytest.fixture(scope="session")
def yolov5n(export_once):
    return export_once(data_file("weights/yolov5n.pt"))


def _trained_darknet(name, export_once):
    return export_once(data_file(f"weights/{name}.weights"), names=data_file("weights/coco.names"))


@pytest.fixture(scope="session")
def yolo_fastest(export_once):
    return _trained_darknet("yolo-fastest-1.1", export_once)


@pytest.fixture(scope="session")
def yolo_fastest_xl(export_once):
    return _trained_darknet("yolo-fastest-1.1-xl", export_once)


@pytest.fixture(scope="session")
def detr(folder, export):
    return export(models.trained_detr(), folder / "detr.onnx").path
