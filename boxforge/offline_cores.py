"""Let ONNX Runtime load on an Arm CPU with cores offline, as in most of a Jetson's power modes.

ONNX Runtime sizes a table by the number of cores that are online, and indexes it by the ids of
cores that are present. On aarch64 this aborts the process as the library loads. From 1.27 it
only pins threads to the offline cores, but 1.23 is the last version for JetPack 6's Python.

The library has no setting for this, and it reads the list of present cores before any of its
functions can be called. So it is loaded from a copy in memory, which differs only in the folder
where it looks for that list. The installed package is not changed.
"""

import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_LIBRARY = "onnxruntime.capi.onnxruntime_pybind11_state"
_PRESENT = Path("/sys/devices/system/cpu/present")


def hide_from_onnxruntime() -> None:
    """If cores are offline when ONNX Runtime is first imported, it will not see them."""
    if sys.platform == "linux" and os.uname().machine == "aarch64":
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _LIBRARY or not (cores := _cores_to_show()):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.origin = str(self._copy(Path(spec.origin), cores))
            spec.loader = ExtensionFileLoader(name, spec.origin)
        return spec

    def _copy(self, library: Path, cores: str) -> Path:
        """A link to the changed copy, beside links to the libraries that it loads later."""
        from tempfile import TemporaryDirectory

        self._links = TemporaryDirectory(prefix="boxforge-")  # it lasts as long as the process
        folder = Path(self._links.name)
        (folder / _PRESENT.name).write_text(cores)
        # The path keeps its length and its last part, which other strings in the library share.
        ours = _path_of(os.open(folder, os.O_RDONLY)).ljust(len(str(_PRESENT.parent)), "/")
        old, new = (f"{parent}/{_PRESENT.name}".encode() for parent in (_PRESENT.parent, ours))
        copy = Path(_path_of(os.memfd_create(library.name)))
        copy.write_bytes(library.read_bytes().replace(old, new))
        for file in library.parent.iterdir():
            (folder / file.name).symlink_to(copy if file == library else file.absolute())
        return folder / library.name


def _cores_to_show() -> str | None:
    """The cores before the first offline one, as Linux lists them. None if all are online."""
    try:
        present, online = (_PRESENT.with_name(name).read_text() for name in ("present", "online"))
    except OSError:
        return None
    leading = re.match(r"0(-\d+)?", online)
    return f"{leading[0]}\n" if leading and online != present else None


def _path_of(descriptor: int) -> str:
    """The descriptor is never closed, so that no other file takes this name."""
    return f"/proc/self/fd/{descriptor}"
