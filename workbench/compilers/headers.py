"""Finding the headers that a user's CUDA C++ includes: their own, our stand-ins for NVRTC, and those in wheels."""

import functools
import importlib.util
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from workbench.compilers.nvrtc import require_nvrtc
from workbench.core.errors import Unavailable

OURS = Path(__file__).with_name("include")
TORCH = re.compile(r"(torch|ATen|c10|pybind11)/")
_IN_STD = "#include <cuda/std/{}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
# Headers that just include another: second names for one, and those whose contents NVRTC has built in.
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
# The wheel that provides a header, by a pattern for the start of the header's name.
_WHEELS = {
    "(crt|cublas|cufft|curand|cusolver|cusparse|nvtx)": r"'cuda-toolkit[\1]'",
    r"cuda_(profiler)_api\.h": r"'cuda-toolkit[\1]'",
    "(cudnn|nccl)": r"nvidia-\1-cu13",
    "(cutlass|cute)/": "nvidia-cutlass",
    TORCH.pattern: "torch",
}
_NAMED = re.compile(r'include(?:_next)?[\s(]*["<]([^">\n]+)')  # also in __has_include
_COMPUTED = re.compile(r'^[ \t]*#[ \t]*include(?:_next)?[ \t]+[^"<\s]', re.MULTILINE)
_MISSING = re.compile(r'open source file "([^"]+)"|fatal error: (.+): No such file')


class Included(NamedTuple):
    """Every header that a source may include, directly or not, whichever way its #ifs go."""

    files: dict[Path, bytes]  # those in the user's folders
    names: set[str]  # every name as written, whether or not it is in those folders
    complete: bool  # False if a macro names a header


def included_by(text: str, folder: Path, folders: Sequence[Path]) -> Included:
    """Follows the #includes of `text`, which lies in `folder`, through the user's include `folders`."""
    files: dict[Path, bytes] = {}
    names, complete, due = set(), True, [(text, folder)]
    while due:
        text, beside = due.pop()
        complete &= not _COMPUTED.search(text)
        for name in _NAMED.findall(text):
            names.add(name)
            for path in (place / name for place in (beside, folder, *folders)):
                if os.path.isfile(path) and path.resolve() not in files:  # noqa: PTH113 (it takes any name)
                    files[path.resolve()] = content = path.read_bytes()
                    due.append((content.decode("utf-8-sig", "replace"), path.parent))
    return Included(files, names, complete)


def own_texts(text: str, folder: Path, files: Mapping[Path, bytes]) -> dict[str, str]:
    """The texts, by path, of the headers that count as the user's own, so that reports may point into them.

    Those lie beside the source, are included by it directly, or hold a kernel. The rest count as a library's.
    """
    named, folder = {Path(name).name for name in _NAMED.findall(text)}, folder.resolve()
    return {
        str(path): data.decode("utf-8-sig", "replace")
        for path, data in files.items()
        if path.parent == folder or path.name in named or b"__global__" in data
    }


def in_memory(text: str, folder: Path, folders: Sequence[Path], files: Mapping[Path, bytes]) -> dict[str, str]:
    """The texts to hand NVRTC: each header by its path, and the source itself under "".

    NVRTC looks such headers up by the name as written, so each #include is rewritten to name the full path.
    """

    def with_paths(text: str, beside: Path) -> str:
        def directive(found: re.Match[str]) -> str:
            places = [*[beside] * (found[2] == '"'), *folders, folder]
            path = next((path for place in places if (path := (place / found[3]).resolve()) in files), None)
            return f'{found[1]}"{path}"' if path else found[0]

        return re.sub(r'(#[ \t]*include[ \t]*)(["<])([^">\n]+)[">]', directive, text)

    decoded = {str(path): with_paths(data.decode("utf-8-sig", "replace"), path.parent) for path, data in files.items()}
    return decoded | {"": with_paths(text, folder)}


def where_to_get(log: str) -> str | None:
    """If a compiler's log reports a missing header that we know, says how to install it."""
    missing = _MISSING.search(log)
    name = missing[1] or missing[2] if missing else ""
    for pattern, wheel in _WHEELS.items():
        if found := re.match(pattern, name):
            return f"{name} is not installed: pip install {found.expand(wheel)}"
    return "Python.h is not installed. It comes with python3-dev or the like" if name == "Python.h" else None


@functools.cache
def stand_ins() -> tuple[tuple[str, str], ...]:
    """The names and texts of our replacements for the host's standard headers, which NVRTC cannot read."""
    files = sorted(filter(Path.is_file, OURS.rglob("*")))
    return (
        *((path.relative_to(OURS).as_posix(), path.read_text("utf-8")) for path in files),
        *((name, f"#include <{other}>\n") for name, other in _ALIASES.items()),
        *((name, _IN_STD.format(name)) for name in ("type_traits", "limits", "array", "utility", "tuple", "bit")),
    )


@functools.cache
def toolkit_folders() -> tuple[str, ...]:
    """CUDA's include folders. Installed wheels take precedence over a toolkit that CUDA_HOME names."""
    require_nvrtc()
    from cuda.pathfinder import find_nvidia_header_directory

    folders = tuple(map(find_nvidia_header_directory, ("cudart", "cccl")))
    if None in folders:
        raise Unavailable("CUDA's headers are missing: pip install 'cuda-toolkit[cudart,cccl,crt]'")
    return folders


def in_package(package: str, *patterns: str) -> list[Path]:
    """Finds the paths that match `patterns` inside an installed package, without importing it."""
    spec = importlib.util.find_spec(package)
    roots: Iterable[str] = (spec and spec.submodule_search_locations) or ()
    return [path for root in roots for pattern in patterns for path in sorted(Path(root).glob(pattern))]
