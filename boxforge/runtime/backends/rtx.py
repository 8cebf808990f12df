"""Execution contexts of TensorRT-RTX, which compiles an engine's kernels only when it runs."""

from contextlib import suppress
from typing import Any

from boxforge.files import cache_folder, digest, write_atomically
from boxforge.kernels import cuda, tensorrt


class RtxContexts:
    """Creates contexts that share their compiled kernels, also with later processes.

    It must outlive the contexts that it creates. Its calls come with the CUDA context current.
    """

    def __init__(self, engine: Any, plan: bytes) -> None:
        trt = tensorrt.load()
        self._engine, self._config = engine, engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        # By default RTX starts on general kernels and swaps them later, too late for a graph.
        self._config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        self._name = f"{digest(plan, cuda.current_name())}.kernels"
        self._cache, self._saved = self._config.create_runtime_cache(), digest(b"")
        with suppress(OSError):
            stored = (cache_folder("rtx") / self._name).read_bytes()
            self._saved = digest(stored)
            if not self._cache.deserialize(stored):  # it is damaged, or from another driver
                tensorrt.recent_errors()  # so that they are not blamed for a later failure
        self._config.set_runtime_cache(self._cache)

    def create(self) -> Any:
        return self._engine.create_execution_context(self._config)

    def save_kernels(self) -> None:
        """Call it after a context's first run, which compiles the kernels for its batch size."""
        if (serialized := self._cache.serialize()) is None:
            return
        kernels = bytes(memoryview(serialized))
        if digest(kernels) != self._saved:
            self._saved = digest(kernels)
            with suppress(OSError):  # without a cache it only starts more slowly
                write_atomically(cache_folder("rtx") / self._name, kernels)
