"""Compile our `.cu` files with NVRTC, once for each GPU architecture, and load their kernels."""

import functools
from contextlib import suppress
from pathlib import Path
from typing import Any

from boxforge.errors import (
    INSTALL_JETPACK,
    BuildError,
    UnavailableError,
    install_advice,
    needs_extra,
    on_jetson,
)
from boxforge.files import cache_folder, digest, write_atomically
from boxforge.kernels import cuda

FOLDER = Path(__file__).parent
_OPTIONS = ("--std=c++17", "--fmad=false", "--generate-line-info", "-default-device")


def kernel(file: str, name: str) -> Any:
    """A kernel in the current context. The first call may compile, so make it before capturing."""
    return _kernel(cuda.current_context(), file, name)


def cubin(file: str, sm: int) -> bytes:
    name = f"{Path(file).stem}-sm{sm}-{digest(b'', _sources(file), _OPTIONS, cuda.toolkit())}.cubin"
    with suppress(OSError):
        return (cache_folder("kernels") / name).read_bytes()
    binary, _ = compile_file(file, sm)
    with suppress(OSError):  # without a cache it only starts more slowly
        write_atomically(cache_folder("kernels") / name, binary)
    return binary


def compile_file(file: str, sm: int, *more: str) -> tuple[bytes, str]:
    """The cubin and the compiler's log."""
    with needs_extra("cuda", "Compiling kernels"):
        from cuda.bindings import nvrtc

    source, headers = _sources(file)
    options = [option.encode() for option in (f"--gpu-architecture=sm_{sm}", *_OPTIONS, *more)]
    try:
        _, program = nvrtc.nvrtcCreateProgram(
            source, file.encode(), len(headers), list(headers.values()), list(headers)
        )
    except RuntimeError as error:
        remedy = INSTALL_JETPACK if on_jetson() else install_advice("cuda")
        raise UnavailableError(f"NVRTC could not be loaded: {error}\n{remedy}") from error
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        text = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, text)
        log = text.decode().rstrip("\0")
        if status != 0:
            raise BuildError(f"NVRTC could not compile {file} for sm_{sm} ({status.name}):\n{log}")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _sources(file: str) -> tuple[bytes, dict[bytes, bytes]]:
    headers = {path.name.encode(): path.read_bytes() for path in sorted(FOLDER.glob("*.cuh"))}
    return (FOLDER / file).read_bytes(), headers


@functools.cache
def _module(context: int, file: str) -> Any:
    return cuda.load_module(cubin(file, cuda.current_sm()))


@functools.cache
def _kernel(context: int, file: str, name: str) -> Any:
    return cuda.find_function(_module(context, file), name)
