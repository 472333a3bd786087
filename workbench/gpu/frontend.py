"""Users' CUDA C++: the headers that it may include, the kernel that is meant, and that kernel's parameters."""

import functools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from workbench.gpu.compiler import Binary, Source, compile_kernel, require_nvrtc
from workbench.plan.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, INTEGERS, DType
from workbench.plan.errors import CompileError, Unavailable
from workbench.plan.signature import Nesting, Parameter, Type, source_name

_INCLUDE = Path(__file__).with_name("include")
_NUMBERED: tuple[DType | None, ...] = (None, F16, BF16, F32, F64, BOOL, *INTEGERS)  # as in describe_types.h
_IN_STD = "#include <cuda/std/{}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
# Headers that are another under a second name, or whose contents NVRTC has built in.
_ALIASES = {
    "cstdint": "stdint.h",
    "inttypes.h": "stdint.h",
    "cstddef": "stddef.h",
    "cmath": "math.h",
    "cfloat": "float.h",
    "stdbool.h": "stddef.h",
    **dict.fromkeys(("climits", "limits.h"), "cuda/std/climits"),
    **dict.fromkeys(
        ("stdio.h", "cstdio", "stdlib.h", "cstdlib", "string.h", "cstring", "assert.h", "cassert"), "stddef.h"
    ),
}
# What every file has under nvcc: INFINITY and M_PI, and on Linux __int128. Our own header goes before the
# user's macros.
_IMPLICIT = ("--pre-include=math.h", "--pre-include=describe_types.h", *["--device-int128"] * (sys.platform == "linux"))
_COMMENT = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_KERNEL = re.compile(rf"\b__global__\b(?:[^(;{{]*?\b__\w+__\s*{_PARENTHESES})*[^(;{{]*?(\w+)\s*({_PARENTHESES})")


class CudaSource:
    def __init__(self, text: str, file: str, name: str | None, options: Sequence[str], folder: Path | None) -> None:
        self.text, self.file = text, file
        self._options = (*_IMPLICIT, *options, *(f"-I{path}" for path in _toolkit_folders()))
        given = [option[2:].strip() for option in options if option.startswith("-I")]
        given += [option.partition("=")[2] for option in options if option.startswith("--include-path=")]
        self._options += (f"-I{folder}",) if folder else ()
        self._included = tuple(_included_files(text, [*([folder] if folder else []), *map(Path, given)], set()))
        self._declared = {found[1]: found[2] for found in _KERNEL.finditer(_COMMENT.sub(" ", text))}
        self._name = name

    @functools.cached_property
    def name(self) -> str:
        return self._name or self._only_kernel()

    def _compile(self, arch: str, *expressions: str, more: str = "") -> Binary:
        text = f"{self.text}\n{more}\n"
        source = Source(self.file, text, expressions, _stand_in_headers(), self._options, self._included)
        try:
            return compile_kernel(source, arch)
        except CompileError as error:
            if 'cannot open source file "crt/' in str(error):  # torch installs the toolkit without these
                raise Unavailable(f"{self.file} needs CUDA's crt headers: pip install 'cuda-toolkit[crt]'") from error
            raise

    def kernels(self) -> list[str]:
        """Those that the compiler makes without being asked, and the templates that the text declares."""
        made = [source_name(entry) for entry in re.findall(r"\.entry\s+([\w$]+)", self._compile("sm_90a").ptx)]
        return made + [f"{name}<...>" for name in self._declared if not any(x.split("::")[-1] == name for x in made)]

    def _only_kernel(self) -> str:
        plain = len(self._declared) == 1 and not re.search(r"\b(namespace|template|define)\b", self.text)
        found = list(self._declared) if plain else self.kernels()
        if len(found) != 1 or found[0].endswith(">"):
            raise ValueError(f"say which kernel is meant with name=. {self._listing(found)}")
        return found[0]

    def _listing(self, kernels: Sequence[str]) -> str:
        return f"{self.file} has {', '.join(kernels) or 'no __global__ function'}."

    def compile(self, arch: str) -> tuple[Binary, list[Parameter]]:
        shown = f"workbench_types::show<decltype(workbench_types::parameters(&{self.name}))>"
        try:
            binary = self._compile(arch, self.name, shown)
        except CompileError as error:
            kernels = self.kernels()  # if the fault is in the text, this raises it without our additions
            if self.name.partition("<")[0] + "<...>" * ("<" in self.name) in kernels:
                raise
            raise CompileError(f"no kernel is named {self.name}. {self._listing(kernels)}\n{error}") from None
        types = _types_in(binary.names[1])
        names = _parameter_names(self._declared.get(self.name.partition("<")[0].split("::")[-1], ""))
        if len(names) != len(types):
            names = [str(position + 1) for position in range(len(types))]
        return binary, [
            Parameter(name, declared, functools.cache(functools.partial(self._fields, arch, position)))
            for position, (name, declared) in enumerate(zip(names, types, strict=True))
        ]

    def _fields(self, arch: str, position: int, nesting: Nesting) -> list[Type]:
        """Structured bindings take the struct apart, and the compiler refuses if it has another shape."""
        bindings, names = [], []

        def bind(whole: str, shape: Nesting) -> None:
            parts = [f"{whole}_{index}" for index in range(len(shape))]
            bindings.append(f"auto& [{', '.join(parts)}] = {whole};")
            for part, inner in zip(parts, shape, strict=True):
                names.append(f"decltype({part})")
                if inner is not None:
                    bind(part, inner)

        bind("workbench_part", nesting)
        function = (
            f"template <class Subject> auto workbench_fields(Subject& workbench_part) {{ {' '.join(bindings)} "
            f"return workbench_types::Described<{', '.join(names)}>(); }}"
        )
        shown = (
            f"workbench_types::show<decltype(workbench_fields(workbench_types::parameter<{position}>(&{self.name})))>"
        )
        try:
            return _types_in(self._compile(arch, shown, more=function).names[0])
        except CompileError:
            raise TypeError(
                f"a tuple of {len(nesting)} does not match its public fields. Give each field an item, and each "
                "array or inner struct a tuple; or pass a NumPy structured scalar"
            ) from None


def _types_in(mangled: str) -> list[Type]:
    types = []
    for description in map(int, re.findall(r"Lx(\d+)E", mangled)):
        size, alignment, number = description // 10**6, description // 1000 % 1000, description % 1000
        dtype = _NUMBERED[number % 100]
        kind = "struct" if dtype is None else "float" if dtype in FLOATS else "integer"
        types.append(Type("pointer" if number >= 100 else kind, size, alignment, dtype))  # type: ignore[arg-type]
    return types


def _parameter_names(declaration: str) -> list[str]:
    text = declaration[1:-1]
    while (flat := re.sub(r"<[^<>]*>|\[[^\[\]]*\]|\([^()]*\)", " ", text)) != text:
        text = flat
    return [(re.findall(r"\w+", part.partition("=")[0]) or ["?"])[-1] for part in text.split(",")]


def _included_files(text: str, folders: Sequence[Path], seen: set[Path]) -> Iterator[bytes]:
    """The contents of the user's own headers, which the cache must tell apart."""
    for name in re.findall(r'^\s*#\s*include\s*["<]([^">\n]+)', text, re.MULTILINE):
        for path in ((folder / name).resolve() for folder in folders):
            if path not in seen and path.is_file():
                seen.add(path)
                yield (content := path.read_bytes())
                yield from _included_files(content.decode(errors="replace"), [path.parent, *folders], seen)


@functools.cache
def _stand_in_headers() -> tuple[tuple[str, str], ...]:
    files = sorted(filter(Path.is_file, _INCLUDE.rglob("*")))
    return (
        *((path.relative_to(_INCLUDE).as_posix(), path.read_text("utf-8")) for path in files),
        *((name, f"#include <{other}>\n") for name, other in _ALIASES.items()),
        *((name, _IN_STD.format(name)) for name in ("type_traits", "limits", "array", "utility", "tuple", "bit")),
    )


@functools.cache
def _toolkit_folders() -> tuple[str, ...]:
    """Those of the wheels, which go before any toolkit that CUDA_HOME names."""
    require_nvrtc()
    from cuda.pathfinder import find_nvidia_header_directory

    folders = tuple(map(find_nvidia_header_directory, ("cudart", "cccl")))
    if None in folders:
        raise Unavailable("CUDA's headers are missing: pip install 'cuda-toolkit[cudart,cccl,crt]'")
    return folders
