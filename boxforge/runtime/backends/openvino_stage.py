"""One stage of a model on OpenVINO, compiled for the shapes that it meets."""

import functools
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from boxforge.errors import ModelError
from boxforge.runtime.backends import openvino_library as library

Arrays = Mapping[str, NDArray[Any]]
Shapes = tuple[tuple[int, ...], ...]

_KEPT_SHAPES = 8
_USES_BEFORE_SPECIALISING = 8
_WORTH_SPECIALISING = 0.1  # seconds for a run; it saves a millisecond or two, whatever the model


class Stage:
    """Compiled once, with whatever sizes the graph leaves free."""

    def __init__(self, graph: bytes, threads: int, bf16: bool) -> None:
        self._settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # it would pin the application's own thread too
        }
        try:
            self._model = library.core().read_model(graph)
            self._prepare()
        except RuntimeError as error:
            raise ModelError(
                f"OpenVINO cannot run this model. Use the onnxruntime backend.\n{error}"
            ) from error
        self._inputs = [port.any_name for port in self._model.inputs]
        self._outputs = [port.any_name for port in self._model.outputs]

    def __call__(self, values: Arrays) -> Arrays:
        """The next call overwrites the results."""
        # ONNX Runtime gives int64 as C's long long, a dtype that OpenVINO does not recognise.
        arrays = [values[name].view(values[name].dtype.str) for name in self._inputs]
        results = self._run(arrays, tuple(array.shape for array in arrays))
        return dict(zip(self._outputs, results, strict=True))

    def _prepare(self) -> None:
        self._general = _compile(self._model, self._settings)

    def _run(self, arrays: list[NDArray[Any]], shapes: Shapes) -> list[NDArray[Any]]:
        return _infer(self._general, arrays)


class SpecialisingStage(Stage):
    """Also compiles each shape that keeps coming, in the background, which runs up to 25% faster.

    No call waits for that. The new form is used only if its results equal those of the general one
    bit for bit, so an image's detections do not depend on what came before it.
    """

    def _prepare(self) -> None:
        super()._prepare()
        self._specialised: dict[Shapes, Any] = {}
        self._uses: Counter[Shapes] = Counter()
        self._attempts_left = _KEPT_SHAPES if self._model.is_dynamic() else 0
        self._thread: threading.Thread | None = None

    def wait(self) -> None:
        """Until any compilation in the background has ended."""
        if self._thread:
            self._thread.join()

    def _run(self, arrays: list[NDArray[Any]], shapes: Shapes) -> list[NDArray[Any]]:
        if request := self._specialised.get(shapes):
            return _infer(request, arrays)
        started = perf_counter()
        results = _infer(self._general, arrays)
        idle = self._attempts_left and not (self._thread and self._thread.is_alive())
        if idle and perf_counter() - started < _WORTH_SPECIALISING and self._is_frequent(shapes):
            self._attempts_left -= 1
            example = [array.copy() for array in arrays], [each.tobytes() for each in results]
            self._thread = threading.Thread(
                target=self._specialise, args=(shapes, *example), name="boxforge compiler"
            )
            self._thread.start()
        return results

    def _is_frequent(self, shapes: Shapes) -> bool:
        if len(self._uses) > 1000:  # a model that pads nothing has as many shapes as its images
            self._uses.clear()
        self._uses[shapes] += 1
        return self._uses[shapes] >= _USES_BEFORE_SPECIALISING and shapes not in self._specialised

    def _specialise(
        self, shapes: Shapes, arrays: list[NDArray[Any]], expected: list[bytes]
    ) -> None:
        # With free sizes OpenVINO generates no fused kernels, and they round differently.
        settings = self._settings | {"SNIPPETS_MODE": "DISABLE"}
        with suppress(RuntimeError):
            request = _compile(self._model, settings, shapes)
            if [each.tobytes() for each in _infer(request, arrays)] == expected:
                self._specialised[shapes] = request
                return
        self._attempts_left = 0


class FixedShapeStage(Stage):
    """Never compiled with a free size, so the first call with each shape waits for the compiler."""

    def _prepare(self) -> None:
        compile_for = functools.partial(_compile, self._model, self._settings)
        self._request_for = functools.lru_cache(2 * _KEPT_SHAPES)(compile_for)

    def _run(self, arrays: list[NDArray[Any]], shapes: Shapes) -> list[NDArray[Any]]:
        return _infer(self._request_for(shapes), arrays)


def _compile(model: Any, settings: Mapping[str, object], shapes: Shapes = ()) -> Any:
    if shapes:
        model = model.clone()
        model.reshape(dict(enumerate(map(list, shapes))))
    return library.core().compile_model(model, "CPU", settings).create_infer_request()


def _infer(request: Any, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    return list(request.infer(arrays, share_inputs=True, share_outputs=True).values())
