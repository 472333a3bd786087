"""CUDA C++ to PTX and a cubin, through NVRTC and a cache on disk. Needs no driver."""

import dataclasses
import enum
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.cache import digest, read_entry, write_entry
from workbench.plan.display import name_of
from workbench.plan.errors import CompileError, Unavailable
from workbench.plan.launch import Constant, constant_text

KERNELS = Path(__file__).with_name("kernels")

# Left to itself, the assembler fuses multiplies and adds that the PTX keeps apart, which changes bits.
ASSEMBLER_OPTIONS = ("--ptxas-options=--fmad=false", "--ptxas-options=-v")
OPTIONS = ("-default-device", "-lineinfo", *ASSEMBLER_OPTIONS)


class Binary(NamedTuple):
    names: tuple[str, ...]  # mangled: one for each of the source's expressions
    ptx: str
    log: str  # with the assembler's report of registers and spills
    cubin: bytes

    @property
    def entry(self) -> str:
        return self.names[0]

    @property
    def registers(self) -> int:
        """Of one thread of the entry."""
        found = re.search(rf"entry function '{re.escape(self.entry)}'.*?Used (\d+) registers", self.log, re.DOTALL)
        return int(found[1]) if found else 0

    @property
    def spills(self) -> tuple[int, int]:
        """The bytes that a thread of the entry stores to its stack for want of registers, and loads."""
        found = re.search(rf"for {re.escape(self.entry)}\s.*?(\d+) bytes spill stores, (\d+)", self.log, re.DOTALL)
        return (int(found[1]), int(found[2])) if found else (0, 0)


class Source(NamedTuple):
    """One kernel to compile. The first expression names it, with its template arguments."""

    file: str
    text: str
    expressions: tuple[str, ...]
    headers: tuple[tuple[str, str], ...]  # (name, text): no path of this machine reaches the PTX or the cache key
    options: tuple[str, ...] = ()
    included: str | None = ""  # a digest of what the compiler will read from the user's folders; None if not known


def shipped_source(kernel: str, constants: Mapping[str, Constant], folder: Path = KERNELS) -> Source:
    """The kernel "file.function", with its template parameters filled in by name."""
    *path, function = kernel.split(".")
    file = f"{'/'.join(path)}.cu"
    text, parameters = _template(folder / file, function)
    if set(parameters) != set(constants):
        raise TypeError(f"{kernel} takes the constants {sorted(parameters)}, not {sorted(constants)}")
    records = {name: value for name, value in constants.items() if dataclasses.is_dataclass(value)}
    text += "".join(f"{line}\n" for name, record in records.items() for line in _declaration([name], record))
    arguments = ", ".join(name if name in records else constant_text(constants[name]) for name in parameters)
    return Source(file, text, (f"{function}<{arguments}>",), _shipped_headers())


def _declaration(path: list[str], value: Any) -> Iterator[str]:
    """A constant in C++. A record becomes a struct, None is void, and a string names an enumerator."""
    name = path[-1]
    if callable(value):
        raise Unavailable(
            f"the {' '.join(path[1:])} {name_of(value)} is Python code, so it has no CUDA twin. "
            "Use backend='spec', or a shipped one."
        )
    if value is None or isinstance(value, np.dtype):
        yield f"using {name} = {'void' if value is None else constant_text(value)};"
    elif isinstance(value, int | str | enum.Enum):
        yield f"static constexpr auto {name} = {value.upper() if isinstance(value, str) else constant_text(value)};"
    else:
        fields = value._fields if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
        properties = inspect.getmembers_static(type(value), lambda member: isinstance(member, property))
        yield f"struct {name} {{"
        for member in (*fields, *dict(properties)):
            yield from (f"  {line}" for line in _declaration([*path, member], getattr(value, member)))
        yield "};"


@functools.cache
def _template(path: Path, function: str) -> tuple[str, list[str]]:
    text = path.read_text("utf-8")
    (parameters,) = re.findall(rf"template <([^<>]*)>\s*__global__[^{{;]*\b{function}\(", text)
    return text, [parameter.split()[-1] for parameter in parameters.split(",")]


@functools.cache
def _shipped_headers() -> tuple[tuple[str, str], ...]:
    paths = sorted(KERNELS.rglob("*.cuh"))
    return tuple((path.relative_to(KERNELS).as_posix(), path.read_text("utf-8")) for path in paths)


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("WORKBENCH_CACHE_DIR") or user_cache / "warp-workbench")


def for_architecture(options: tuple[str, ...], arch: str) -> tuple[str, ...]:
    """Unless they name one."""
    named = any(option.startswith(("-arch", "--gpu-architecture", "-gencode", "--generate-code")) for option in options)
    return options if named else (*options, f"--gpu-architecture={arch}")


def compile_kernel(source: Source, arch: str) -> Binary:
    options, version = for_architecture((*OPTIONS, *source.options), arch), require_nvrtc()
    make = functools.partial(_run_nvrtc, source, options)
    return make() if source.included is None else cached((source, options, version), make)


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
            return Binary((entry,), ptx, _text(log), bytes(cubin))
        except nvjitlink.nvJitLinkError as error:
            nvjitlink.get_error_log(linker, log := bytearray(nvjitlink.get_error_log_size(linker)))
            raise CompileError(f"the PTX does not assemble for {arch} ({error}):\n{_text(log)}") from None
        finally:
            nvjitlink.destroy(linker)

    return cached((ptx, entry, options, version), link)


def _text(data: bytes | bytearray) -> str:
    return data.rstrip(b"\0").decode(errors="replace")


def cached(inputs: object, make: Callable[[], Binary]) -> Binary:
    path = cache_folder() / f"{digest(inputs)}.zip"
    if members := read_entry(path, *Binary._fields):
        names, ptx, log, cubin = members
        return Binary(tuple(names.decode().split()), ptx.decode(), log.decode(), cubin)
    binary = make()
    write_entry(path, binary._asdict() | {"names": " ".join(binary.names)})
    return binary


@functools.cache
def require_nvrtc() -> str:
    """Its version."""
    try:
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
        log = _text(output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if status:
            raise CompileError(f"{source.file} does not compile:\n{log}")
        mangled = (_checked(nvrtc.nvrtcGetLoweredName(program, x.encode()))[0].decode() for x in source.expressions)
        ptx = _text(output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
        return Binary(tuple(mangled), ptx, log, output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise CompileError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]
