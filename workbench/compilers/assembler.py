"""PTX to a cubin, through nvJitLink. It knows what a GPU would refuse, and how many registers a kernel needs."""

import functools
import re
from typing import Any

from workbench.compilers.binary import Binary, c_text, cached
from workbench.core.errors import CompileError, Unavailable
from workbench.core.interrupts import uninterrupted


def assemble(ptx: str, arch: str, *more: str) -> Binary:
    options = [f"-arch={arch}", "-Xptxas=--fmad=false", "-verbose", *more]
    try:
        return cached((ptx, options, _nvjitlink().version()), lambda: _link(ptx, options))
    except CompileError as error:
        # A newer compiler writes its own version, whether or not the code needs it.
        if not (known := re.search(r"Unsupported \.version [\d.]+; current version is '([\d.]+)'", str(error))):
            raise
    return cached(
        (ptx, options, known[1]),
        lambda: _link(re.sub(r"(?m)^(\s*\.version\s+)[\d.]+", rf"\g<1>{known[1]}", ptx), options),
    )


@functools.cache
def _nvjitlink() -> Any:
    try:
        with uninterrupted():
            from cuda.bindings import nvjitlink

            nvjitlink.version()
    except (ImportError, RuntimeError) as error:
        raise Unavailable(f"nvJitLink is missing ({error}): pip install 'cuda-toolkit[nvjitlink]'") from error
    return nvjitlink


def _link(ptx: str, options: list[str]) -> Binary:
    nvjitlink = _nvjitlink()
    readable = re.sub(r"(?m)^\s*\.file\s.*", lambda line: line[0].replace('\\"', r"\042"), ptx)
    data = readable.encode("ascii", "replace") + b"\0"  # The assembler refuses all but ASCII, even in comments.
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), "kernel.ptx")
        nvjitlink.complete(linker)
        nvjitlink.get_linked_cubin(linker, cubin := bytearray(nvjitlink.get_linked_cubin_size(linker)))
        nvjitlink.get_info_log(linker, log := bytearray(nvjitlink.get_info_log_size(linker)))
        return Binary((), ptx, c_text(log), bytes(cubin))
    except nvjitlink.nvJitLinkError as error:
        nvjitlink.get_error_log(linker, log := bytearray(nvjitlink.get_error_log_size(linker)))
        arch = options[0].partition("=")[2]
        raise CompileError(f"the PTX does not assemble for {arch} ({error}):\n{c_text(log)}") from None
    finally:
        nvjitlink.destroy(linker)
