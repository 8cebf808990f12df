"""The product's `.cu` files, compiled for the CPU."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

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

        arguments = (ctypes.c_void_p * len(copies))(*map(ctypes.addressof, copies))
        shape = (ctypes.c_uint * 4)(*grid, threads, backwards)

        def run():
            own = ((ctypes.addressof(c), ctypes.sizeof(c)) for c in (*copies, arguments, shape))
            spans, address = _disjoint((*own, *reachable())), ctypes.c_size_t()
            library = _library(self._file)
            launch, count = (
                getattr(library, f"launch_{self.name}"),
                ctypes.c_size_t(len(spans) // 2),
            )
            outcome = library.checked_launch(
                launch, shape, arguments, spans, count, ctypes.byref(address)
            )
            if outcome == _REFUSED:
                del _loaded[self._file]
                raise IllegalAddressError(
                    f"{self.name} touched {address.value:#x}, which the GPU cannot reach"
                )
            assert outcome == _ENDED, f"{self.name} deadlocked"

        return run


@functools.lru_cache(64)  # a graph launches the same kernels on the same memory again and again
def _disjoint(blocks):
    """The start and the end of each block in turn, in order, with overlapping blocks joined."""
    edges = []
    for start, size in sorted(blocks):
        if edges and start < edges[-1]:
            edges[-1] = max(edges[-1], start + size)
        else:
            edges += [start, start + size]
    return (ctypes.c_size_t * len(edges))(*edges)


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
