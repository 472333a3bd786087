"""PTX to a cubin, through nvJitLink. Its log gives the registers that a kernel needs."""

from workbench.compilers.binary import Binary, c_text, cached
from workbench.core.errors import CompileError, Unavailable


def assemble(ptx: str, entry: str, arch: str) -> Binary:
    """PTX from elsewhere, through nvJitLink."""
    try:
        from cuda.bindings import nvjitlink

        version = nvjitlink.version()
    except (ImportError, RuntimeError) as error:
        raise Unavailable(f"nvJitLink is missing ({error}): pip install 'cuda-toolkit[nvjitlink]'") from error

    options = [f"-arch={arch}", "-Xptxas=--fmad=false", "-verbose"]

    def link() -> Binary:
        data = ptx.encode("ascii", "replace") + b"\0"  # the assembler refuses all but ASCII, even in comments
        linker = nvjitlink.create(len(options), options)
        try:
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), "kernel.ptx")
            nvjitlink.complete(linker)
            nvjitlink.get_linked_cubin(linker, cubin := bytearray(nvjitlink.get_linked_cubin_size(linker)))
            nvjitlink.get_info_log(linker, log := bytearray(nvjitlink.get_info_log_size(linker)))
            return Binary((entry,), ptx, c_text(log), bytes(cubin))
        except nvjitlink.nvJitLinkError as error:
            nvjitlink.get_error_log(linker, log := bytearray(nvjitlink.get_error_log_size(linker)))
            raise CompileError(f"the PTX does not assemble for {arch} ({error}):\n{c_text(log)}") from None
        finally:
            nvjitlink.destroy(linker)

    return cached((ptx, entry, options, version), link)
