"""Builds CUDA sources into a shared library that has PTX, and a stub in place of each CUDA function that it calls.

As in `compilers/nvcc.py`, nvcc sees only copies with fixed names, and paths reach the host's compiler in a file.
"""

import hashlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from workbench.compilers.headers import where_to_get
from workbench.compilers.nvcc import for_preprocessor, named_as, nvcc_settings, require_nvcc, response_file, run_nvcc
from workbench.core.cache import entry_for, read_entry, write_entry
from workbench.core.errors import CompileError, Unavailable
from workbench.core.progress import Task, shown
from workbench.dropin.programs.command import Command

PROGRAM, BRIDGE = "program.so", "libworkbench_bridge.so"
_GLUE = Path(__file__).with_name("glue")
_CUDA_12 = Path(__file__).with_name("cuda12")
_NEEDS_CUDA_12 = re.compile(
    r"error: .*(cudaDeviceProp. has no member|cudaThread[SE]|cudaMemLocation|cudaGraphEdgeData"
    r"|cub.*\b(Sum|Max|Min|Equality)\b|(un|bin)ary_function)|nvToolsExt\.h: No such file"
)
_REGISTER_LINKED = "__cudaRegisterLinkedBinary"  # With -rdc, each file calls a function whose name starts so.
_LIBRARIES = "blas|rand|fft|sparse|solver|dnn|tensor|File"
_CUDA_FUNCTION = re.compile(rf"__cuda\w+|(cu(da|{_LIBRARIES})?|nccl|nvrtc|nvJitLink|nvjpeg|nvml|npp[is]?)[A-Z]\w+")
_SHARED = ("--shared", "--cudart=none", "--cudadevrt=none", "--no-device-link", "--compiler-options=-fPIC")
# The PTX is read back from the library, so it must not be compressed. It is assembled when a kernel is first launched.
_DEVICE = ("-lineinfo", "--no-compress", "--expt-relaxed-constexpr", "--extended-lambda", "--ptxas-options=--version")
# A report finds the user's line on the stack, where a tail call would leave no frame. With DWARF 5, binutils can name
# the wrong file. -H lists the headers that are read, which nvcc's own -MD does not do for every path.
# These come after the user's options, which may be meant for an executable.
_HOST = ("-fPIC", "-fvisibility=default", "-gdwarf-4", "-fno-optimize-sibling-calls", "-H")
_HEADER_LIST = re.compile(r"^(\.+ .*|Multiple include guards.*(\n(?!.*(: |\(\d+\):))\S.*)*)\n", re.MULTILINE)
# The program's names must not give way to those of the process that loads it.
_LINKER = ("-Bsymbolic", "--wrap=exit")


def build(command: Command, into: Path) -> None:
    """Puts PROGRAM and BRIDGE into a folder. The cache serves them while no source or header has changed."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise Unavailable("CUDA host code runs only on Linux for x86-64. Elsewhere, launch kernels with wb.Kernel.")
    if "release 13." not in require_nvcc()[1]:
        raise Unavailable("CUDA host code needs the nvcc of CUDA 13. It comes with this project's `nvcc` extra.")
    words = [for_preprocessor(command.flags._replace(included=()), source.parent) for source in command.sources]
    own = _digests([*command.sources, Path(__file__), *sorted([*_GLUE.iterdir(), *_CUDA_12.iterdir()])])
    path = entry_for((command, words, own, nvcc_settings()))
    entry = read_entry(path, "headers", PROGRAM, BRIDGE)
    if not entry or _digests(headers := json.loads(entry[0])) != headers:
        task = Task(
            f"compiling {command.sources[0].name}, once", (60 if command.is_extension else 5) * len(command.sources)
        )
        with tempfile.TemporaryDirectory() as scratch, shown(task):
            try:
                headers = _digests(_for_either_toolkit(command, words, Path(scratch)))
            except CompileError as error:
                hint = where_to_get(log := _HEADER_LIST.sub("", str(error)))
                raise Unavailable(f"{hint}.") if hint else CompileError(log) from None
            entry = [json.dumps(headers).encode(), *(Path(scratch, name).read_bytes() for name in (PROGRAM, BRIDGE))]
        write_entry(path, dict(zip(("headers", PROGRAM, BRIDGE), entry, strict=True)))
    for name, content in zip((PROGRAM, BRIDGE), entry[1:], strict=True):
        (into / name).write_bytes(content)


def binutil(*command: str | Path) -> str:
    """The output of one of the tools that come with the host's linker."""
    try:
        done = subprocess.run(command, env=os.environ | {"LC_ALL": "C"}, capture_output=True, check=True)
    except FileNotFoundError:
        raise Unavailable(f"{command[0]} is not installed. It comes with binutils.") from None
    return os.fsdecode(done.stdout)


def _digests(files: Iterable[str | Path]) -> dict[str, str | None]:
    return {str(x): hashlib.sha256(x.read_bytes()).hexdigest() if x.is_file() else None for x in map(Path, files)}


def _for_either_toolkit(command: Command, words: Sequence[Sequence[str]], folder: Path) -> list[str]:
    """What CUDA 13 removed comes back only for code that needs it, since other code may define those names itself."""
    try:
        return _compile_and_link(command, words, folder)
    except CompileError as error:
        if not ((is_too_old := "requires at least C++" in str(error)) or _NEEDS_CUDA_12.search(str(error))):
            raise
    included = str(_CUDA_12 / "removed.h"), *command.flags.included
    others = (re.sub(r"c\+\+(03|11|14)$", "c++17", x) if is_too_old else x for x in command.flags.others)
    flags = command.flags._replace(included=included, others=tuple(others))
    return _compile_and_link(command._replace(flags=flags), [[*x, f"-idirafter{_CUDA_12}"] for x in words], folder)


def _compile_and_link(command: Command, words: Sequence[Sequence[str]], folder: Path) -> list[str]:
    """Returns the headers that were read."""
    objects, headers = [], set[str]()
    # As an option, -include would also reach the host's compiler when that gets the text that is already preprocessed.
    first = "".join(f"#include <{x}>\n" if '"' in x else f'#include "{x}"\n' for x in command.flags.included)
    for number, (source, own_words) in enumerate(zip(command.sources, words, strict=True)):
        copy = f"workbench{number}{source.suffix if source.suffix in ('.c', '.cpp', '.cc', '.cxx') else '.cu'}"
        text = first + named_as(str(source), source.read_text("utf-8-sig", "surrogateescape"))
        (folder / copy).write_text(text, "utf-8", "surrogateescape")
        only_lines = ["-g1"] * command.is_extension  # Describing torch's types would take long.
        (folder / "flags").write_text(response_file([*own_words, *_HOST, *only_lines]), "utf-8")
        objects.append(f"workbench{number}.o")
        options = [*_DEVICE, f"-gencode=arch={command.arch},code={command.arch}", *command.language]
        options += [*["-rdc=true"] * command.is_relocatable, *command.flags.others, "--compiler-options=@flags"]
        log = run_nvcc([*options, "-c", copy, "-o", objects[-1]], folder, copy, str(source))
        headers.update(re.findall(r"(?m)^\.+ (/.*)", log))
    _link(command, objects, folder)
    return sorted(headers)


def _link(command: Command, objects: Sequence[str], folder: Path) -> None:
    symbols = [line.split()[:2] for line in binutil("nm", "-gP", *(folder / x for x in objects)).splitlines()]
    undefined = {x[0] for x in symbols if x[1:] == ["U"]} - {x[0] for x in symbols if x[1:] != ["U"]}
    called = {*filter(_CUDA_FUNCTION.fullmatch, undefined), "cuTensorMapEncodeTiled"}
    for glue in _GLUE.iterdir():
        (folder / glue.name).write_bytes(glue.read_bytes())
    linked = {name for name in called if name.startswith(_REGISTER_LINKED)}
    stubs = (f"LINKED({name}, {len(linked)})" if name in linked else f"STUB({name})" for name in sorted(called))
    (folder / "calls.inc").write_text("\n".join(stubs))
    run_nvcc([*_SHARED, "bridge.cpp", f"-Xlinker=-soname={BRIDGE}", "-o", BRIDGE], folder, "bridge.cpp", "the bridge")
    searched = [word for path in command.library_folders for word in (f"-L{path}", f"-rpath={path}")]
    resolved = ["--no-undefined"] * (not command.is_extension)
    words = [word for option in (*_LINKER, *resolved, *searched) for word in ("-Xlinker", option)]
    (folder / "flags").write_text(response_file(["-fPIC", *words]), "utf-8")
    options = [*_SHARED, *command.flags.others, "--compiler-options=@flags", *objects, "stubs.cpp", BRIDGE]
    run_nvcc([*options, *command.libraries, "-o", PROGRAM], folder, PROGRAM, "the program")
