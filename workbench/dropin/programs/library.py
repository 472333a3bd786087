"""`wb.Library`: the host functions of a CUDA file, called from Python with arrays."""

import contextlib
import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.cxx import full_name, source_name
from workbench.core.signature import Buffer, encode_arguments, require_count
from workbench.core.targets import Target, as_target
from workbench.dropin.ledger import Ledger
from workbench.dropin.programs import bridge
from workbench.dropin.programs.build import PROGRAM, build
from workbench.dropin.programs.command import Command
from workbench.dropin.programs.prototypes import Prototype, Prototypes
from workbench.dropin.programs.server import CallServer
from workbench.dropin.settings import Settings
from workbench.runtime.arguments import buffers_in, describe_all, device_of


class Library:
    """The host functions of a CUDA file, whose kernels run on the `ptx` backend with the sanitizer.

    `library.scale(x, 2.0, x.size)` calls `scale`. `library["ns::scale<float>"]` takes any C++ name, and with the
    parameters' types it chooses among overloads. An array stands for a pointer that both host and device can use.

    options: for nvcc. They may name more source files.
    target: the GPU to model.
    check: as for a launch.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: str | Sequence[str] = (),
        *,
        target: Target | str = "H100",
        check: bool = True,
    ) -> None:
        self._path, folder = Path(path), Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        build(Command.of(options, as_target(target), self._path), folder)
        self._server = CallServer(Ledger(Settings(as_target(target), check), names_site=False))
        self._native = bridge.load(folder, self._server)
        self._server.raise_first_error()
        self._prototypes = Prototypes(folder / PROGRAM, {x.symbol for x in self._server.context.functions.values()})

    def __repr__(self) -> str:
        return f"Library({str(self._path)!r})"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __getitem__(self, name: str) -> Callable[..., Any]:
        symbols = self._prototypes.named(name)
        if symbols[1:]:
            raise KeyError(f"{name} names several functions. Index with one of: {'; '.join(map(full_name, symbols))}")
        if not symbols:
            raise KeyError(
                f"{self._path.name} exports no host function {name}. It must not be static or inline, and a template "
                "must be instantiated. To launch a kernel itself, use wb.Kernel.from_cuda."
            )
        return functools.partial(self._call, self._prototypes.of(symbols[0]))

    def _call(self, prototype: Prototype, *args: Any) -> Any:
        name, names = source_name(prototype.symbol), [parameter.name for parameter in prototype.parameters]
        require_count(name, names, len(args))
        described = describe_all(names, args)
        if device_of(described) is not None:
            raise ValueError(f"{name} runs on the emulator, so its arrays must be on the host.")
        written = [x for x, writes in zip(described, prototype.writes, strict=True) if writes and isinstance(x, Buffer)]
        lending = self._server.context.memory.lending
        with lending([*buffers_in(described)], written) as address_of, contextlib.ExitStack() as tables:

            def place(name: str, data: bytes) -> int:
                [table] = describe_all([name], [np.frombuffer(bytearray(data), np.uint8)])
                return tables.enter_context(lending([table], []))(table)

            values = [
                (x.type.kind == "float", _widened(argument.filled(address_of, _no_tensor_map, place), x.type.dtype))
                for x, argument in zip(
                    prototype.parameters, encode_arguments(name, prototype.parameters, described), strict=True
                )
            ]
            ending, integer, real = bridge.call(self._native[prototype.symbol], values)
            self._server.raise_first_error(ending.fault(self._server.image))
        result = prototype.result
        return None if result is None else np.frombuffer(real if result.kind == "f" else integer, result)[0].item()


def _widened(data: bytes, dtype: Any) -> bytes:
    """A callee may rely on a narrow integer being extended to fill its register."""
    is_negative = dtype is not None and dtype.kind == "i" and data[-1] >= 0x80
    return data.ljust(8, b"\xff" if is_negative else b"\0")


def _no_tensor_map(*_: object) -> bytes:
    raise TypeError("a host function cannot take a wb.TensorMap. Pass the array, and let the host code make the map.")
