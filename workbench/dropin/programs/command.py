"""Reads an nvcc command line: its sources, the architecture that the target would run, and the other options."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from workbench.compilers.flags import Flags
from workbench.compilers.nvcc import require_plain
from workbench.core.errors import InvalidConfig
from workbench.core.targets import Target

SOURCE_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
_ARCHITECTURE = ("-arch", "--gpu-architecture", "-gencode", "--generate-code", "-code", "--gpu-code")
_LINKING = ("-rdc", "--relocatable-device-code")
_IGNORED = ("-o", "--output-file", "-cudart", "--cudart")
_PASSED_ON = ("-Xcompiler", "--compiler-options", "-Xlinker", "--linker-options", "-Xptxas", "--ptxas-options")
_AT_LINK_TIME = ("-dlto", "--dlink-time-opt")  # The device code is wanted as PTX.
_LANGUAGE = ("-x", "--x")
_FOLDER, _LIBRARY = ("-L", "--library-path"), ("-l", "--library")
_NO_PROGRAM = re.compile(r"--?(c|compile|dc|device-c|ptx|cubin|fatbin|E|preprocess|lib|run|dlink|device-link)")
_NVIDIAS = re.compile(
    r"(cu(da|dart|dadevrt|blas|blasLt|rand|fft|sparse|solver|dnn|libos)|nvrtc|nccl|nvidia-ml|nvToolsExt)(_static)?"
)
_OLDEST = 75  # nvcc compiles for no older architecture.


class Command(NamedTuple):
    sources: tuple[Path, ...]
    flags: Flags
    arch: str  # of the PTX, such as "compute_90a"
    language: tuple[str, ...]  # the option -x, which the linking step must not see
    library_folders: tuple[Path, ...]
    libraries: tuple[str, ...]  # without NVIDIA's, whose functions are served or refused by name
    is_relocatable: bool  # Device code may use that of other files.
    is_extension: bool = False  # of Python, whose functions are found when it is loaded

    @staticmethod
    def of(options: str | Sequence[str], target: Target, *first: Path) -> "Command":
        flags = Flags.of(options)
        sources, others, named, folders, libraries = [*first], [], [], [], []
        words, language, is_relocatable = iter(flags.others), list[str](), False
        for word in words:
            option, _, value = word.partition("=")
            if word.startswith(("-L", "-l")) and word not in ("-lineinfo", "-lib", "-link"):
                option, value = word[:2], word[2:].removeprefix("=")
            if option in (*_ARCHITECTURE, *_LINKING, *_IGNORED, *_LANGUAGE, *_FOLDER, *_LIBRARY):
                if not (value := value or next(words, "")):
                    raise ValueError(f"the option {word} needs a value after it.")
                is_relocatable = value != "false" if option in _LINKING else is_relocatable
                language = [f"--x={value}"] if option in _LANGUAGE else language
                named += [value] * (option in _ARCHITECTURE)
                folders += [Path(value).absolute()] * (option in _FOLDER)
                libraries += [f"-l{x}" for x in value.split(",") if option in _LIBRARY and not _NVIDIAS.fullmatch(x)]
            elif option in _PASSED_ON:  # nvcc takes the words that it passes on with either spaces or commas between.
                others.append(f"{option}={','.join((value or next(words, '')).split())}")
            elif _NO_PROGRAM.fullmatch(word) or (word.endswith((".o", ".a")) and not word.startswith("-")):
                raise ValueError(f"the program is built from its sources in one step. Name them, and leave {word} out.")
            elif word.endswith(SOURCE_SUFFIXES) and not word.startswith("-"):
                sources.append(Path(word))
            elif word not in _AT_LINK_TIME:
                others.append(word)
        if not sources:
            raise ValueError(f"there is no source to build. Name a file that ends in {', '.join(SOURCE_SUFFIXES)}.")
        if missing := [source for source in sources if not source.is_file()]:
            raise FileNotFoundError(f"there is no file {missing[0]}.")
        require_plain([*others, *libraries, *language])
        paths, flags = tuple(source.absolute() for source in sources), flags._replace(others=tuple(others))
        arch = _architecture(named, target)
        return Command(paths, flags, arch, tuple(language), tuple(folders), tuple(libraries), is_relocatable)


def _architecture(named: Sequence[str], target: Target) -> str:
    """The newest of the architectures named that the target can run. Without any, as with `native`, the target's."""
    found = {
        (max(int(sm), _OLDEST), suffix)
        for sm, suffix in re.findall(r"(?:sm|compute|lto)_(\d+)([af]?)", " ".join(named))
    }
    if not found:
        return target.arch.replace("sm_", "compute_")
    if runnable := [x for x in found if target.can_run("sm_{}{}".format(*x))]:
        return "compute_{}{}".format(*max(runnable))
    raise InvalidConfig(
        f"{target.name} cannot run code for {' '.join(named)}. Compile for {target.arch}, or choose another target."
    )
