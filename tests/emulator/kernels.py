"""The product's `.cu` files, compiled for the CPU."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from boxforge.files import cache_folder
from boxforge.kernels.compiler import FOLDER

_HERE = Path(__file__).parent
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(")
# The fibers jump between stacks, which fortified longjmp and shadow stacks forbid.
_FLAGS = "-std=c++17 -O2 -ffp-contract=off -U_FORTIFY_SOURCE -fcf-protection=none -shared -fPIC"
# These call memory_check.h's hooks, and no sanitizer's runtime.
_CHECKS = "-fsanitize=kernel-address --param asan-instrumentation-with-call-threshold=0"
_SELF_CONTAINED = ("-fno-gnu-unique", "-Wl,-Bsymbolic")  # its own statics, and its own `new`
_ENDED, _REFUSED = 1, -1
_loaded = {}


class IllegalAddressError(AssertionError):
    pass


class Kernel:
    def __init__(self, name):
        file = next(f for f in FOLDER.glob("*.cu") if name in _KERNEL.findall(f.read_text()))
        self.name, self._file, sizes = name, file, (ctypes.c_int * 64)()
        self._sizes = sizes[: _library(file)[f"sizes_{name}"](sizes)]

    def bind(self, grid, threads, parameters, backwards, reachable):
        """A launch with its arguments copied now, as the driver copies them.

        `reachable` gives the start and size of each block of memory that the kernel may touch.
        """
        addresses = (ctypes.c_void_p * len(self._sizes)).from_address(parameters)
        copies = [
            ctypes.create_string_buffer(ctypes.string_at(address, size))
            for address, size in zip(addresses, self._sizes, strict=True)
        ]

        def run():
            arguments = (ctypes.c_void_p * len(copies))(*map(ctypes.addressof, copies))
            shape = (ctypes.c_uint * 4)(*grid, threads, backwards)
            own = [(ctypes.addressof(c), ctypes.sizeof(c)) for c in (*copies, arguments, shape)]
            spans, address = _disjoint([*own, *reachable()]), ctypes.c_size_t()
            library = _library(self._file)
            outcome = library.checked_launch(
                *(library[f"launch_{self.name}"], shape, arguments),
                *(spans.ctypes, ctypes.c_size_t(len(spans)), ctypes.byref(address)),
            )
            if outcome == _REFUSED:
                del _loaded[self._file]
                raise IllegalAddressError(
                    f"{self.name} touched {address.value:#x}, which the GPU cannot reach"
                )
            assert outcome == _ENDED, f"{self.name} deadlocked"

        return run


def _disjoint(blocks):
    """[n, 2]: the starts and ends of the blocks, in order, less those that lie within another."""
    spans = np.array(blocks, np.uintp).cumsum(axis=1)
    spans = spans[np.lexsort((~spans[:, 1], spans[:, 0]))]
    return spans[spans[:, 1] == np.maximum.accumulate(spans[:, 1])]


@functools.cache
def _compile(file):
    exports = "".join(f"EMULATE({name})\n" for name in _KERNEL.findall(file.read_text()))
    source = "".join(f'#include "{name}"\n' for name in ("memory_check.h", "cuda_on_cpu.h", file))
    library = cache_folder("emulated") / f"{file.stem}.so"
    flags = [*_FLAGS.split(), *_CHECKS.split(), *_SELF_CONTAINED, f"-I{_HERE}", f"-I{FOLDER}"]
    subprocess.run(
        ["g++", *flags, "-xc++", "-", "-o", library], input=source + exports, text=True, check=True
    )
    return library


def _library(file):
    """A copy is loaded, so that one whose launch was abandoned can be replaced by a fresh one."""
    if file not in _loaded:
        with tempfile.TemporaryDirectory(dir=cache_folder("emulated")) as folder:
            copy = shutil.copy(_compile(file), folder)
            _loaded[file] = ctypes.CDLL(copy)
    return _loaded[file]
