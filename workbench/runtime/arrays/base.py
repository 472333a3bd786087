"""`Array`, which describes any library's array, and `Library`, which reads and makes those of one library."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import DType, NDArray, integer_type
from workbench.core.layouts import VECTOR_BYTES, Layout, Scalar, Shape, alignment_of, shared_layout
from workbench.gpu.driver import DEFAULT_STREAM

BASE_ALIGNMENT = 256  # cudaMalloc aligns to this, and a host array's base counts as if it did.


@dataclass(frozen=True)
class Array:
    """An operand, whichever library it came from."""

    layout: Layout
    address: int  # Where element 0 is. For a Scalar, this holds its bits.
    library: "Library"
    owner: Any  # This keeps the memory alive, and is normally the caller's own object.
    device: int | None = None  # None on the host
    host: NDArray | None = None  # A host array's elements, aligned and in native byte order.
    offset: int = 0  # The bytes from the last address that counts as aligned to element 0.
    writable: bool = True
    original: NDArray | None = None  # the caller's array, if `host` had to be a copy

    @property
    def byte_span(self) -> range:
        span, size = self.layout.span, self.layout.dtype.itemsize
        return range(self.address + span.start * size, self.address + span.stop * size)

    @property
    def place(self) -> str:
        return "the host" if self.device is None else f"GPU {self.device}"

    @property
    def overlaps_itself(self) -> bool:
        if (data := self.original) is None:
            return self.layout.overlaps_itself
        return Layout((*data.shape, data.itemsize), (*data.strides, 1), np.dtype(np.uint8)).overlaps_itself

    @property
    def callers(self) -> NDArray | None:
        """The memory that the caller sees, if it is on the host."""
        return self.host if self.original is None else self.original

    @property
    def is_hidden_copy(self) -> bool:
        """Whether its owner handed over a copy, in which anything that is written would be lost."""
        if self.callers is None or not self.layout.size or not self.library.may_copy(self.owner):
            return False
        return not np.may_share_memory(self.callers, self.library.describe(self.owner, "an array").callers)

    def refuse_hidden_copy(self, name: str) -> None:
        if self.is_hidden_copy:
            raise TypeError(
                f"{name} is a {type(self.owner).__name__}, which hands over a copy of its elements, so what the kernel "
                "writes is lost. Pass an array, such as the one that it holds."
            )

    def mark_written(self) -> None:
        if self.original is not None:
            self.original[...] = self.host
        self.library.mark_written(self.owner)


class KeptAlive(NamedTuple):
    """In place of the caller's own array, for a view that an earlier launch has published."""

    owner: Any
    storage: Any


class Root(NamedTuple):
    """The object that owns a host array's memory, of which the array may be a view."""

    owner: Any
    measure: Callable[[Any], range]  # gives the addresses that the owner holds now


class Library:
    """How one family of arrays is read and made. This base class is NumPy, which also takes lists and numbers."""

    def describe(self, array: Any, name: str) -> Array:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, and its mask would be lost. Pass {name}.filled(value).")
        if array is None:
            raise TypeError(f"{name} is None. Pass an array.")
        try:
            data = np.asarray(array)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None
        return self._on_host(data, array)

    def is_intercepted(self, array: Any) -> bool:
        return False

    def pin(self, array: Any) -> None:
        """Keeps a host array's memory where it is, for one who holds its description beyond a call."""

    def may_copy(self, array: Any) -> bool:
        """Whether `describe` gets its memory from a method of the array, which is free to copy."""
        return not isinstance(array, np.ndarray | KeptAlive)

    def root_of(self, array: Array) -> Root:
        assert array.callers is not None
        return _root_of(array.callers)

    def _on_host(self, data: NDArray, owner: Any) -> Array:
        size = max(data.itemsize, 1)
        if not (data.dtype.isnative and data.flags.aligned) or any(stride % size for stride in data.strides):
            clean = self._on_host(_native_copy(data), owner)
            return replace(clean, original=data, writable=data.flags.writeable)
        address, (root_owner, measure) = data.ctypes.data, _root_of(data)
        start = address if root_owner is data and data.flags.owndata else measure(root_owner).start
        # Allocators align to 16 bytes. A root that starts elsewhere is itself a view, made by another library.
        offset = (
            address - start + start % VECTOR_BYTES * (not getattr(getattr(root_owner, "flags", None), "owndata", False))
        )
        offset -= offset % size
        strides = tuple(stride // size for stride in data.strides)
        layout = shared_layout(data.shape, strides, data.dtype, alignment_of(offset))
        return Array(layout, address, self, owner, None, data, offset, data.flags.writeable)

    def _on_device(self, owner: Any, address: int, device: int, shape: Shape, strides: Shape, dtype: DType) -> Array:
        """Describes an array on a GPU. `strides` count bytes."""
        size = dtype.itemsize
        if not dtype.isnative or any(count % size for count in (address, *strides)):
            raise ValueError(f"a device array of {dtype} is not aligned to its {size}-byte elements. Copy it first.")
        layout = Layout(shape, tuple(stride // size for stride in strides), dtype, alignment_of(address))
        return Array(layout, address, self, owner, device, offset=address)

    def allocator(self, layout: Layout, device: int | None) -> Callable[[], Any]:
        """Makes new arrays of a dense layout."""
        strides = [stride * layout.dtype.itemsize for stride in usual_strides(layout)]
        return lambda: np.ndarray(layout.shape, layout.dtype, strides=strides)

    def empty(self, layout: Layout, device: int | None) -> Array:
        return self.describe(self.allocator(layout, device)(), "the result")

    def address_of(self, array: Any) -> int:
        """The address of an array from `allocator`."""
        return self.describe(array, "the result").address

    def deliver(self, result: Array) -> Any:
        """What the caller gets for an array that `empty` made."""
        return result.owner

    def recogniser(self, a: Any, b: Any, out: Any, more: tuple[Any, ...]) -> Callable[..., bool]:
        """A quick test that another call's operands look like these, apart from their addresses."""
        expected = [GLANCES[type(operand)](operand) for operand in (a, b, out, *more)]

        def recognise(a: Any, b: Any, out: Any, more: tuple[Any, ...]) -> bool:
            try:
                return [GLANCES[type(operand)](operand) for operand in (a, b, out, *more)] == expected
            except (KeyError, RuntimeError):  # The full path knows what to say of an unusual array.
                return False

        return recognise

    def address_reader(self, array: Any) -> Callable[[Any], int | None] | None:
        """A quick way to the address of another dense device array of this one's type, device and alignment.

        It gives None for any other array of the same class.
        """
        return None

    def current_stream(self, device: int) -> int:
        return DEFAULT_STREAM

    def keep_until_done(self, array: Array, stream: int) -> None:
        """Keeps the memory from reuse while work on `stream` needs it. A stream-ordered pool does so by itself."""

    def mark_written(self, array: Any) -> None:
        pass


NUMPY = Library()

# For each exact type of operand: a summary of all that a call's checks and launches depend on, apart from addresses.
GLANCES: dict[type, Callable[[Any], Hashable]] = {int: integer_type, type(None): lambda _: None}


def scalar_bits(value: int) -> int:
    return value % 2**64


def as_scalar(value: int) -> Array:
    return Array(Scalar((), (), integer_type(value)), scalar_bits(value), NUMPY, value)


def common_device(arrays: Sequence[Array], names: Sequence[str]) -> int | None:
    placed = [(name, array) for name, array in zip(names, arrays, strict=False) if not isinstance(array.layout, Scalar)]
    for name, array in placed[1:]:
        first_name, first = placed[0]
        if array.device != first.device:
            raise ValueError(f"{first_name} is on {first.place}, but {name} is on {array.place}. Move them together.")
    return placed[0][1].device if placed else None


def _native_copy(data: NDArray) -> NDArray:
    """An aligned copy in native byte order. Broadcast axes stay broadcast, or a small operand could become huge."""
    native = data.dtype.newbyteorder("=")
    if data.flags.writeable:
        return data.astype(native, order="C")
    distinct = data[(*(slice(None if stride else 1) for stride in data.strides), ...)]
    return np.broadcast_to(distinct.astype(native, order="C"), data.shape)


def _root_of(data: NDArray) -> Root:
    base: Any = data
    while (base := base.obj if isinstance(base, memoryview) else getattr(base, "base", None)) is not None:
        if isinstance(base, np.ndarray):
            data = base
        elif hasattr(base, "untyped_storage"):
            return storage_root(base)
    return Root(data, bytes_spanned)


def bytes_spanned(data: NDArray) -> range:
    return range(*np.lib.array_utils.byte_bounds(data))


def storage_root(tensor: Any) -> Root:
    """torch keeps a storage's Python object for as long as any tensor uses it."""
    return Root(
        tensor.untyped_storage(), lambda storage: range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    )


def usual_strides(layout: Layout) -> Shape:
    """A dense layout's strides, with what libraries expect in place of the zeros that address nothing."""
    strides, following = list(layout.strides), 1
    for axis in reversed(range(len(strides))):
        strides[axis] = strides[axis] or following
        following = strides[axis] * max(layout.shape[axis], 1)
    return tuple(strides)
