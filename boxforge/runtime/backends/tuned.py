"""The graph that a CPU runs: the file's, rewritten for speed, and maybe in INT8.

Making it takes a second, and importing onnx most of that, so it is cached.
"""

import os
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import cv2

from boxforge.files import cache_folder, code_digest, digest, write_atomically

_AVX2, _AVX512 = 11, 13  # as OpenCV numbers them
_KEPT_BYTES = 2 << 30  # in the cache; the least recently used go
_LARGEST_FLOAT = 600 << 20  # a larger model's time is in its last layers, which nothing here helps


def tuned_model(path: Path, content: bytes, int8: bool) -> bytes:
    if len(content) > _LARGEST_FLOAT and not int8:
        return content
    name = f"{digest(content, int8, _block(), code_digest('onnx', 'onnx-ir'))}.graph"
    with suppress(OSError):
        cached = cache_folder("cpu") / name
        seal, _, tuned = cached.read_bytes().partition(b"\n")
        with suppress(OSError):
            os.utime(cached)
        if seal == digest(tuned).encode():
            return tuned
    tuned = _tune(path, content, int8)
    with suppress(OSError):  # without a cache it only starts more slowly
        write_atomically(cache_folder("cpu") / name, b"%s\n%s" % (digest(tuned).encode(), tuned))
        files = sorted(cache_folder("cpu").glob("[!.]*.graph"), key=os.path.getmtime, reverse=True)
        for file, total in zip(files, accumulate(map(os.path.getsize, files)), strict=True):
            if total > _KEPT_BYTES:
                file.unlink()
    return tuned


def _block() -> int:
    """The channels that ONNX Runtime packs together on this CPU."""
    return 16 if cv2.checkHardwareSupport(_AVX512) else 8 if cv2.checkHardwareSupport(_AVX2) else 1


def _tune(path: Path, content: bytes, int8: bool) -> bytes:
    import onnx_ir as ir

    from boxforge.graph.channels import widen_narrow_channels
    from boxforge.graph.int8.cpu import quantize_for_cpu
    from boxforge.graph.int8.plan import stored_plan
    from boxforge.graph.sparse import gather_before_convolving
    from boxforge.graph.winograd import use_winograd
    from boxforge.runtime.model_file import read_model

    model, spec = read_model(path, content)
    plan = stored_plan(model, "cpu") if int8 else None
    gather_before_convolving(model)
    if plan:
        quantize_for_cpu(model, plan)
    else:
        widen_narrow_channels(model, _block())
        use_winograd(model, spec.recipe.canvas(None))
    return bytes(ir.to_proto(model).SerializeToString())
