"""A cache of what the CPU backends work out when a model is first opened.

Rewriting a graph takes a second, and importing onnx most of that.
"""

import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from boxforge.files import cache_folder, code_digest, digest, replacing
from boxforge.runtime.model_file import read_spec
from boxforge.spec import Spec

_KEPT_BYTES = 2 << 30  # the least recently used entries go


class ModelBytes(NamedTuple):
    """A model file as it was read once. The file may change while an entry is made from it."""

    path: Path
    content: bytes
    digest: str
    spec: Spec

    @classmethod
    def read(cls, path: Path) -> "ModelBytes":
        content = path.read_bytes()
        return cls(path, content, digest(content), read_spec(content, path))


def cached(make: Callable[[], dict[str, bytes]], *key: object) -> dict[str, bytes]:
    """What `make` gives. A cache that is damaged or cannot be written only costs time."""
    libraries = code_digest("onnx", "onnx-ir", "onnxruntime", "openvino")
    name = f"{digest(b'', libraries, *key)}.graph"
    with suppress(Exception), zipfile.ZipFile(path := cache_folder("cpu") / name) as entry:
        with suppress(OSError):
            os.utime(path)
        return {part: entry.read(part) for part in entry.namelist()}
    parts = make()
    with suppress(OSError):
        with replacing(cache_folder("cpu") / name) as draft, zipfile.ZipFile(draft, "w") as entry:
            for part, content in parts.items():
                entry.writestr(part, content)
        _evict()
    return parts


def _evict() -> None:
    files = sorted(cache_folder("cpu").glob("[!.]*.graph"), key=os.path.getmtime, reverse=True)
    for file, total in zip(files, accumulate(map(os.path.getsize, files)), strict=True):
        if total > _KEPT_BYTES:
            file.unlink()
