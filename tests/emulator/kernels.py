"""The product's `.cu` files, compiled for the CPU."""

import ctypes
import functools
import re
import subprocess
from pathlib import Path

from boxforge.files import cache_folder
from boxforge.kernels.compiler import FOLDER

_HERE = Path(__file__).parent
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(")
# The fibers jump between stacks, which fortified longjmp and shadow stacks forbid.
_FLAGS = "-std=c++17 -O2 -ffp-contract=off -U_FORTIFY_SOURCE -fcf-protection=none -shared -fPIC"


class Kernel:
    def __init__(self, name):
        file = next(f for f in FOLDER.glob("*.cu") if name in _KERNEL.findall(f.read_text()))
        library, sizes = _compile(file), (ctypes.c_int * 64)()
        self.name, self._launch = name, library[f"launch_{name}"]
        self._launch.restype = ctypes.c_bool
        self._sizes = sizes[: library[f"sizes_{name}"](sizes)]

    def bind(self, grid, threads, parameters, backwards):
        """A launch with its arguments copied now, as the driver copies them."""
        addresses = (ctypes.c_void_p * len(self._sizes)).from_address(parameters)
        copies = [
            ctypes.create_string_buffer(ctypes.string_at(address, size))
            for address, size in zip(addresses, self._sizes, strict=True)
        ]

        def run():
            arguments = (ctypes.c_void_p * len(copies))(*map(ctypes.addressof, copies))
            shape = (ctypes.c_uint * 4)(*grid, threads, backwards)
            assert self._launch(shape, arguments), f"{self.name} deadlocked"

        return run


@functools.cache
def _compile(file):
    exports = "".join(f"EMULATE({name})\n" for name in _KERNEL.findall(file.read_text()))
    source = f'#include "cuda_on_cpu.h"\n#include "{file}"\n{exports}'
    library = cache_folder("emulated") / f"{file.stem}.so"
    command = ["g++", *_FLAGS.split(), f"-I{_HERE}", f"-I{FOLDER}", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(str(library))
