"""Compiles CUDA C++ that has host code to PTX and a cubin, with nvcc and the host's preprocessor. It needs no driver.

nvcc runs its stages through a shell, and does not escape their arguments. So it runs in a temporary folder, on files
with fixed names. Paths and macros reach the preprocessor in a response file, and other options must need no quoting.
"""

import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from workbench.compilers.binary import ASSEMBLER_OPTIONS, Binary, Source, cached, for_architecture
from workbench.compilers.flags import Flags
from workbench.compilers.headers import OURS, TORCH, in_package
from workbench.core.errors import CompileError, Unavailable

_OPTIONS = ("-lineinfo", "--expt-relaxed-constexpr", "--extended-lambda", *ASSEMBLER_OPTIONS)
_FOR_TORCH = ("-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", "-DTORCH_EXTENSION_NAME=extension")  # CPU builds need the first
# torch's builds define these and many projects undefine them. Some files compile only with them, and some only without.
_NO_HALF_OPERATORS = tuple(
    f"-D__CUDA_NO_{x}__" for x in ("HALF_OPERATORS", "HALF2_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS")
)
_SETTINGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")  # that nvcc reads from the environment
_KEPT = re.compile(r"^.*\bworkbench_kept\b.*=(.*)", re.MULTILINE)


@functools.cache
def require_nvcc() -> tuple[str, str]:
    """Returns nvcc's path and version, or raises if there is none.

    The wheel's nvcc takes precedence over the system's.
    """
    wheels = [str(folder) for folder in in_package("nvidia", "cu13/bin")]
    toolkits = [str(Path(home, "bin")) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    if not (path := shutil.which("nvcc", path=os.pathsep.join([*wheels, *toolkits, *os.get_exec_path()]))):
        raise Unavailable("nvcc is not installed. On Linux it comes with this project's `nvcc` extra.")
    return str(Path(path).absolute()), subprocess.run([path, "--version"], capture_output=True, text=True).stdout


def compile_with_nvcc(source: Source, flags: Flags, folder: Path, headers: Collection[str], arch: str) -> Binary:
    """Compiles a source that lies in `folder` and includes `headers`. The cubin has just the kernels asked for."""
    require_plain(flags.others)
    options = for_architecture((*_OPTIONS, *flags.others), arch)
    words = for_preprocessor(flags, folder, "cuda_runtime.h", OURS / "describe_types.h")
    if with_torch := any(map(TORCH.match, headers)):
        options += ("-std=c++20",) * (not any(option.startswith(("-std", "--std")) for option in options))
        words[:0] = _FOR_TORCH
    with tempfile.TemporaryDirectory() as scratch:
        job = _Job(Path(scratch), source, options)

        def make() -> Binary:
            try:
                return job.compile(words)
            except CompileError as error:
                if not (with_torch and re.search("__half|__nv_bfloat16|c10::(Half|BFloat16)", str(error))):
                    raise
            return job.compile([*_NO_HALF_OPERATORS, *words])

        return cached((source, options, words, nvcc_settings(), job.preprocess(words)), make)


def nvcc_settings() -> tuple[str | None, ...]:
    """What decides nvcc's output beside its arguments and its files, for the key of a cache."""
    return require_nvcc()[1], *map(os.environ.get, _SETTINGS)


def require_plain(options: Sequence[str]) -> None:
    if odd := [option for option in options if shlex.quote(option) != option]:
        raise ValueError(
            f"nvcc would hand the option {odd[0]!r} to a shell. Give each word as an item of its own; only -D, -U, -I "
            "and -include may hold spaces, quotes and the like."
        )


def response_file(words: Sequence[str]) -> str:
    """The text of a file from which the host's compiler reads these words as they are."""
    return "\n".join(re.sub(r"""[\s'"\\]""", r"\\\g<0>", word) for word in words)


def named_as(file: str, text: str) -> str:
    """A copy of a source, whose messages and line information name the original."""
    return f"#line 1 {json.dumps(file, ensure_ascii=False)}\n{text}"


def run_nvcc(arguments: Sequence[str], folder: Path, copy: str, file: str) -> str:
    """Runs nvcc in a temporary `folder`, and returns its log, in which `file` is named in place of its `copy`."""
    command, environment = [require_nvcc()[0], *arguments], os.environ | {"TMPDIR": ".", "LC_ALL": "C"}
    done = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    log = (done.stdout + done.stderr).decode(errors="replace").replace(copy, file)
    if "Failed to preprocess host compiler properties" in log:
        raise Unavailable(f"nvcc needs a C++ compiler for the host, such as g++:\n{log}")
    if done.returncode:
        raise CompileError(f"{file} does not compile:\n{log}")
    return log


def for_preprocessor(flags: Flags, folder: Path, *first: str | Path) -> list[str]:
    """The options for a source that lies in `folder`. The headers `first` are included ahead of the user's."""
    libraries = in_package("nvidia", "cu13/include", "cudnn/include", "nccl/include")
    libraries += in_package("cutlass_library", "source/include", "source/tools/util/include")
    libraries += in_package("torch", "include", "include/torch/csrc/api/include")
    pairs = [
        ("-iquote", folder),
        *(("-I", path) for path in flags.folders),
        *(("-idirafter", path) for path in (*libraries, sysconfig.get_path("include"))),
        *(("-include", path) for path in (*first, *flags.included)),
    ]
    return [*flags.macros, *(str(word) for pair in pairs for word in pair)]


class _Job:
    def __init__(self, folder: Path, source: Source, options: Sequence[str]) -> None:
        self._folder, self._file, self._options = folder, source.file, options
        # Taking a kernel's address instantiates it, and storing the address puts its mangled name in the PTX.
        kept = ", ".join(f"(void*){expression}" for expression in source.expressions)
        text = named_as(source.file, source.text)
        self._write("cu", text + f"__device__ void* workbench_kept[] = {{{kept}}};\n" * bool(kept))

    def preprocess(self, words: Sequence[str]) -> bytes:
        """The preprocessed source. It is part of the cache key, so that an edit to any header is noticed."""
        self._on_source(words, "--preprocess", "--output-file=workbench.ii")
        return self._read("ii")

    def compile(self, words: Sequence[str]) -> Binary:
        is_virtual = any(option.startswith("--gpu-architecture=compute_") for option in self._options)
        unchecked = ["--ptxas-options=--version"] * is_virtual  # nvcc has the assembler read even PTX that stays PTX.
        log, ptx = self._on_source(words, "--ptx", *unchecked), self._read("ptx").decode()
        if not (kept := _KEPT.search(ptx)):
            return Binary((), ptx, log, b"")
        names, ptx = tuple(re.findall(r"[\w$]+", kept[1])), ptx.replace(kept[0], "")
        if is_virtual:
            return Binary(names, ptx, log, b"")
        self._write("ptx", ptx)
        self._write("entry", f"--entry {','.join(names)}")
        log += self._run("--cubin", "--ptxas-options=--options-file=workbench.entry", "workbench.ptx")
        return Binary(names, ptx, log, self._read("cubin"))

    def _on_source(self, words: Sequence[str], *args: str) -> str:
        self._write("flags", response_file(words))
        return self._run(*args, "--compiler-options=@workbench.flags", "workbench.cu")

    def _run(self, *args: str) -> str:
        return run_nvcc([*self._options, *args], self._folder, "workbench.cu", self._file)

    def _write(self, suffix: str, text: str) -> None:
        (self._folder / f"workbench.{suffix}").write_text(text, "utf-8")

    def _read(self, suffix: str) -> bytes:
        return (self._folder / f"workbench.{suffix}").read_bytes()
