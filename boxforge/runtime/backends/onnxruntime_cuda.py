"""ONNX Runtime on a GPU, where onnxruntime-gpu is installed in the place of onnxruntime.

The network runs on the GPU. Only the rows that hold a candidate come back, for NMS on the CPU.
"""

from pathlib import Path
from typing import Any

import onnxruntime

from boxforge.errors import UnavailableError
from boxforge.graph.for_onnxruntime_gpu import prefer_older_opset, split_off_nms
from boxforge.runtime.backends.onnxruntime import CUDA, SessionBackend, open_session
from boxforge.runtime.backends.simulation import lowered_with_functions
from boxforge.runtime.options import Options
from boxforge.spec import IMAGES, THRESHOLD_INPUTS


class CudaBackend(SessionBackend):
    name = "onnxruntime"
    dense = True

    def __init__(self, path: Path, options: Options, device: int) -> None:
        model, compiled = lowered_with_functions(path, options)
        self._nms = open_session(split_off_nms(model), threads=1)
        prefer_older_opset(model)
        self.precision, self.device, self._index = compiled.precision, f"GPU {device}", device
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN where they came as wheels
        provider = CUDA, {"device_id": device, "use_tf32": 0}
        # In opset 18, version 1.23 fails as it fuses two Reshapes, which cost nothing anyway.
        session = open_session(model, provider=provider, disabled=("ReshapeFusion",))
        if CUDA not in session.get_providers():
            raise UnavailableError(
                f"onnxruntime-gpu could not start on GPU {device}. It needs a driver, and the CUDA "
                "and cuDNN that it was built for: `boxforge doctor` shows what is here."
            )
        super().__init__(session, compiled.spec, compiled.canvas, compiled.batch)
        self._binding = session.io_binding()
        self._images: dict[int, Any] = {}

    def _run(self) -> Any:
        images, binding = self.feeds[IMAGES], self._binding
        if len(images) not in self._images:
            self._images[len(images)] = onnxruntime.OrtValue.ortvalue_from_shape_and_type(
                images.shape, images.dtype.type, "cuda", self._index
            )
        self._images[len(images)].update_inplace(images)
        binding.bind_ortvalue_input(IMAGES, self._images[len(images)])
        for name in set(self._inputs) - {IMAGES}:
            binding.bind_cpu_input(name, self.feeds[name])
        binding.clear_binding_outputs()  # their shapes follow the batch and the candidates
        for output in self._session.get_outputs():
            binding.bind_output(output.name)
        self._session.run_with_iobinding(binding)
        names = (each.name for each in self._nms.get_inputs())
        feeds = dict(zip(names, binding.copy_outputs_to_cpu(), strict=False))
        return self._nms.run(None, feeds | {name: self.feeds[name] for name in THRESHOLD_INPUTS})

    def close(self) -> None:
        self._binding, self._nms, self._images = None, None, {}
        super().close()
