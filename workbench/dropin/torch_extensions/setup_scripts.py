"""`setup.py build_ext` under emulation. In place of each binary it writes a Python module that calls `load`."""

import contextlib
import pprint
import runpy
import shlex
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from workbench.compilers.nvcc import require_nvcc
from workbench.core.errors import Unavailable

_MODULE = '''"""Stands for a compiled extension while a GPU is emulated. It is built when it is first imported."""

import sys

from torch.utils.cpp_extension import load

ARGUMENTS = {arguments}

if __spec__:
    sys.modules[__name__] = load(**ARGUMENTS)
'''
_ONLY_IN_CUDA_BUILDS = ("c10_cuda", "torch_cuda")


def install() -> None:
    with contextlib.suppress(Unavailable):  # A script takes a missing toolkit as a reason to build for the CPU alone.
        cpp_extension.CUDA_HOME = cpp_extension.CUDA_HOME or str(Path(require_nvcc()[0]).parents[1])
    builder, load_library = cpp_extension.BuildExtension, torch.ops.load_library
    build_binaries, name_of_binary = builder.build_extensions, builder.get_ext_filename

    def build(command: Any) -> None:
        if not _has_cuda(command):
            return build_binaries(command)  # type: ignore[no-any-return]
        for extension in command.extensions:
            (path := Path(command.get_ext_fullpath(extension.name))).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(_MODULE.format(arguments=pprint.pformat(_arguments(extension), width=120)), "utf-8")
        return None

    def file_name(command: Any, name: str) -> str:
        return f"{name.replace('.', '/')}.py" if _has_cuda(command) else name_of_binary(command, name)

    def load_either(path: Any) -> None:
        if Path(path).suffix == ".py":
            cpp_extension.load(**runpy.run_path(path)["ARGUMENTS"], is_python_module=False)
        else:
            load_library(path)

    builder.build_extensions, builder.get_ext_filename, torch.ops.load_library = build, file_name, load_either


def _is_cuda(extension: Any) -> bool:
    return "torch_cuda" in extension.libraries


def _has_cuda(command: Any) -> bool:
    return any(map(_is_cuda, command.distribution.ext_modules or ()))


def _arguments(extension: Any) -> dict[str, Any]:
    """The keywords of `load` that build a setuptools.Extension."""

    def absolute(paths: list[str]) -> list[str]:
        return [str(Path(path).absolute()) for path in paths]

    def options(compiler: str) -> list[str]:
        own = extension.extra_compile_args
        words = [*map(str, own.get(compiler, ()) if isinstance(own, dict) else own)]
        words += [f"-D{name}" + f"={value}" * (value is not None) for name, value in extension.define_macros]
        words += [f"-U{name}" for name in extension.undef_macros]
        return [shlex.quote(f"-I{Path(x[2:]).absolute()}" if x.startswith("-I") and x[2:] else x) for x in words]

    libraries = [f"-l{name}" for name in extension.libraries if name not in _ONLY_IN_CUDA_BUILDS]
    return {
        "name": extension.name.rpartition(".")[2],
        "sources": absolute(extension.sources),
        "extra_cflags": options("cxx"),
        "extra_cuda_cflags": options("nvcc"),
        "extra_ldflags": [*(shlex.quote(f"-L{x}") for x in absolute(extension.library_dirs)), *libraries],
        "extra_include_paths": absolute(extension.include_dirs),
        "with_cuda": _is_cuda(extension),
    }
