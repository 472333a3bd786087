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

from workbench.compilers.binary import cache_folder
from workbench.compilers.headers import included_by, where_to_get
from workbench.compilers.nvcc import for_preprocessor, named_as, nvcc_settings, require_nvcc, response_file, run_nvcc
from workbench.core.cache import digest, read_entry, write_entry
from workbench.core.errors import CompileError, Unavailable
from workbench.dropin.programs.command import Command

PROGRAM, BRIDGE = "program.so", "libworkbench_bridge.so"
_GLUE = Path(__file__).with_name("glue")
_LIBRARIES = "blas|rand|fft|sparse|solver|dnn|tensor|File"
_CUDA_FUNCTION = re.compile(rf"__cuda\w+|(cu(da|{_LIBRARIES})?|nccl|nvrtc|nvJitLink|nvjpeg|nvml|npp[is]?)[A-Z]\w+")
_SHARED = ("--shared", "--cudart=none", "--cudadevrt=none", "--no-device-link", "--compiler-options=-fPIC")
# The PTX is read back from the library, so it must not be compressed. It is assembled when a kernel is first launched.
_DEVICE = ("-lineinfo", "--no-compress", "--expt-relaxed-constexpr", "--extended-lambda", "--ptxas-options=--version")
# A report finds the user's line on the stack, where a tail call would leave no frame. With DWARF 5, binutils can name
# the wrong file. -H lists the headers that are read, which nvcc's own -MD does not do for every path.
_HOST = ("-fPIC", "-gdwarf-4", "-fno-optimize-sibling-calls", "-H")
_HEADER_LIST = re.compile(r"^(\.+ .*|Multiple include guards.*(\n(?!.*(: |\(\d+\):))\S.*)*)\n", re.MULTILINE)
# The program's names must not give way to those of the process that loads it.
_LINKER = ("-Bsymbolic", "--wrap=exit")


def build(command: Command, into: Path) -> None:
    """Puts PROGRAM and BRIDGE into a folder. The cache serves them while no source or header has changed."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise Unavailable("CUDA host code runs only on Linux for x86-64. Elsewhere, launch kernels with wb.Kernel.")
    if "release 13." not in require_nvcc()[1]:
        raise Unavailable("CUDA host code needs the nvcc of CUDA 13. It comes with this project's `nvcc` extra.")
    words = [for_preprocessor(command.flags, source.parent) for source in command.sources]
    own = _digests([*command.sources, Path(__file__), *sorted(_GLUE.iterdir())])
    path = cache_folder() / f"{digest((command, words, own, nvcc_settings()))}.zip"
    entry = read_entry(path, "headers", PROGRAM, BRIDGE)
    if not entry or _digests(headers := json.loads(entry[0])) != headers:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                headers = _digests(_compile_and_link(command, words, Path(scratch)))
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


def _compile_and_link(command: Command, words: Sequence[Sequence[str]], folder: Path) -> list[str]:
    """Returns the headers that were read."""
    objects, headers = [], set[str]()
    for number, (source, own_words) in enumerate(zip(command.sources, words, strict=True)):
        copy = f"workbench{number}{source.suffix if source.suffix in ('.c', '.cpp', '.cc', '.cxx') else '.cu'}"
        text = named_as(str(source), source.read_text("utf-8-sig", "surrogateescape"))
        (folder / copy).write_text(text, "utf-8", "surrogateescape")
        only_lines = ["-g1"] * command.is_extension  # Describing torch's types would take long.
        (folder / "flags").write_text(response_file([*own_words, *_HOST, *only_lines]), "utf-8")
        objects.append(f"workbench{number}.o")
        options = [*_DEVICE, f"-gencode=arch={command.arch},code={command.arch}", "--compiler-options=@flags"]
        options += [*command.language, *command.flags.others]
        log = run_nvcc([*options, "-c", copy, "-o", objects[-1]], folder, copy, str(source))
        headers.update(re.findall(r"(?m)^\.+ (/.*)", log))
    _link(command, objects, folder)
    for name in command.flags.included:  # -H leaves out what -include brings in.
        for source in command.sources:
            headers.update(map(str, included_by(f'#include "{name}"', source.parent, command.flags.folders).files))
    return sorted(headers)


def _link(command: Command, objects: Sequence[str], folder: Path) -> None:
    symbols = [line.split()[:2] for line in binutil("nm", "-gP", *(folder / x for x in objects)).splitlines()]
    undefined = {x[0] for x in symbols if x[1:] == ["U"]} - {x[0] for x in symbols if x[1:] != ["U"]}
    called = {*filter(_CUDA_FUNCTION.fullmatch, undefined), "cuTensorMapEncodeTiled"}
    for glue in _GLUE.iterdir():
        (folder / glue.name).write_bytes(glue.read_bytes())
    (folder / "calls.inc").write_text("".join(f"STUB({name})\n" for name in sorted(called)))
    run_nvcc([*_SHARED, "bridge.cpp", f"-Xlinker=-soname={BRIDGE}", "-o", BRIDGE], folder, "bridge.cpp", "the bridge")
    searched = [word for path in command.library_folders for word in (f"-L{path}", f"-rpath={path}")]
    resolved = ["--no-undefined"] * (not command.is_extension)
    words = [word for option in (*_LINKER, *resolved, *searched) for word in ("-Xlinker", option)]
    (folder / "flags").write_text(response_file(words), "utf-8")
    options = [*_SHARED, *command.flags.others, "--compiler-options=@flags", *objects, "stubs.cpp", BRIDGE]
    run_nvcc([*options, *command.libraries, "-o", PROGRAM], folder, PROGRAM, "the program")
