"""Compiles CUDA C++ to PTX and a cubin with NVRTC, through a cache on disk. It needs no driver."""

import functools
from typing import Any

from workbench.compilers.binary import ASSEMBLER_OPTIONS, Binary, Source, c_text, cached, for_architecture
from workbench.core.errors import CompileError, Unavailable
from workbench.core.interrupts import uninterrupted

OPTIONS = ("-default-device", "-lineinfo", *ASSEMBLER_OPTIONS)


def compile_kernel(source: Source, arch: str) -> Binary:
    options, version = for_architecture((*OPTIONS, *source.options), arch), require_nvrtc()
    make = functools.partial(_run_nvrtc, source, options)
    return make() if source.included is None else cached((source, options, version), make)


@functools.cache
def require_nvrtc() -> str:
    """Returns NVRTC's version, or raises if it is missing."""
    try:
        with uninterrupted():
            from cuda.bindings import nvrtc

        return "{}.{}".format(*_checked(nvrtc.nvrtcVersion()))
    except (ImportError, RuntimeError) as error:
        raise Unavailable(
            f"NVRTC is missing ({error}). On Linux or Windows: pip install 'cuda-toolkit[nvrtc]'"
        ) from error


def _run_nvrtc(source: Source, options: tuple[str, ...]) -> Binary:
    from cuda.bindings import nvrtc

    names, texts = ([header[part].encode() for header in source.headers] for part in (0, 1))
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(source.text.encode(), source.file.encode(), len(names), texts, names)
    )

    def output(size_of: Any, read: Any) -> bytes:
        buffer = bytearray(*_checked(size_of(program)))
        if buffer:  # a virtual architecture gives no cubin
            _checked(read(program, buffer))
        return bytes(buffer)

    try:
        for expression in source.expressions:
            _checked(nvrtc.nvrtcAddNameExpression(program, expression.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = c_text(output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if status:
            raise CompileError(f"{source.file} does not compile:\n{log}")
        mangled = (_checked(nvrtc.nvrtcGetLoweredName(program, x.encode()))[0].decode() for x in source.expressions)
        ptx = c_text(output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
        return Binary(tuple(mangled), ptx, log, output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise CompileError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]
