"""cuRAND's host API. NVIDIA's library can generate on the CPU, and promises the same sequences there as on a card."""

import ctypes
import functools
from typing import Any

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from workbench.core.errors import Unavailable
from workbench.dropin.programs.calls.copies import Rows, enqueue
from workbench.dropin.programs.calls.registry import Int, Real, serves, store
from workbench.dropin.programs.context import Context, Generator
from workbench.dropin.programs.status import require
from workbench.dropin.timeline import Stream

_NOT_INITIALIZED = 101  # of curandStatus_t


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("curand").abs_path)
    except DynamicLibNotFoundError:
        raise Unavailable("cuRAND is not installed: pip install 'cuda-toolkit[curand]'.") from None


def _generator(context: Context, handle: int) -> Generator:
    require(handle in context.generators, _NOT_INITIALIZED)
    return context.generators[handle]


def _forward(name: str, handle: int, *arguments: object) -> None:
    status = _library()[name](ctypes.c_void_p(handle), *arguments)
    require(not status, status)


def _create(context: Context, out: int, kind: Int, generator: Generator) -> None:
    handle = ctypes.c_size_t()
    _forward("curandCreateGeneratorHost", ctypes.addressof(handle), kind)
    store(out, "P", handle.value)
    context.generators[handle.value] = generator


@serves("curandCreateGenerator")
def create(context: Context, out: int, kind: Int) -> None:
    _create(context, out, kind, Generator(context.timeline.legacy))


@serves("curandCreateGeneratorHost")
def create_on_host(context: Context, out: int, kind: Int) -> None:
    _create(context, out, kind, Generator(None))


@serves("curandDestroyGenerator", needs_device=False)
def destroy(context: Context, handle: int) -> None:
    require(context.generators.pop(handle, None), _NOT_INITIALIZED)
    _forward("curandDestroyGenerator", handle)


@serves("curandSetStream")
def set_stream(context: Context, handle: int, stream: Stream) -> None:
    generator = _generator(context, handle)
    generator.stream = generator.stream and stream


def _serve_setting(name: str) -> None:
    @serves(name)
    def configure(context: Context, handle: int, value: int) -> None:
        _generator(context, handle)
        _forward(name, handle, ctypes.c_uint64(value))


def _serve_distribution(name: str, element_bytes: int, *parameter_types: Any) -> None:
    @serves(name)
    def generate(context: Context, handle: int, to: int, count: int, first: Real, second: Real) -> None:
        stream, size = _generator(context, handle).stream, count * element_bytes
        parameters = [kind.from_buffer_copy(x) for kind, x in zip(parameter_types, (first, second), strict=False)]
        if stream and context.captures.position(stream):
            raise Unavailable(f"the emulator does not model {name} in a graph.")
        if size:
            piece = context.memory.piece(to, size, write=True, on_device=bool(stream))
            rows = Rows(piece, size, size, 1, is_written=True)
            if stream:
                enqueue(context, stream, name, [rows])
            _forward(name, handle, ctypes.c_void_p(piece.data.ctypes.data), ctypes.c_size_t(count), *parameters)
            rows.note_write()


for _name in ("PseudoRandomGeneratorSeed", "GeneratorOffset", "GeneratorOrdering", "QuasiRandomGeneratorDimensions"):
    _serve_setting(f"curandSet{_name}")
_serve_setting("curandGenerateSeeds")
_serve_distribution("curandGenerate", 4)
_serve_distribution("curandGenerateLongLong", 8)
_serve_distribution("curandGeneratePoisson", 4, ctypes.c_double)
for _suffix, _type in (("", ctypes.c_float), ("Double", ctypes.c_double)):
    _serve_distribution(f"curandGenerateUniform{_suffix}", ctypes.sizeof(_type))
    for _name in ("Normal", "LogNormal"):
        _serve_distribution(f"curandGenerate{_name}{_suffix}", ctypes.sizeof(_type), _type, _type)
