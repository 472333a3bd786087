"""The source of a shipped CUDA kernel, with a launch's constants written out as C++."""

import dataclasses
import enum
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workbench.compilers.binary import Source
from workbench.core.checks import name_of
from workbench.core.errors import Unavailable
from workbench.core.launch import Constant, constant_text

KERNELS = Path(__file__).parents[1] / "gpu" / "kernels"


def shipped_source(kernel: str, constants: Mapping[str, Constant], folder: Path = KERNELS) -> Source:
    """The source of the kernel "file.function", with its template parameters filled in by name."""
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
    """Declares a constant in C++. A record becomes a struct, None becomes void, and a string names an enumerator."""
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
