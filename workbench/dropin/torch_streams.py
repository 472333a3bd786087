"""Works out what one of torch's own operations reads and writes, so that it can be checked against other streams.

An operation that may use only part of a tensor, such as `index_add_`, is not checked for that tensor.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from workbench.dropin.residence import place_of, tensors_in
from workbench.dropin.streams import STREAMS, Memory, Use
from workbench.emulator.sanitizer.footprint import READ, WRITTEN, Piece

_FETCHES = re.compile(r"item|tolist|equal|allclose|is_nonzero|__(bool|int|float|index|repr|format)__")
# The host waits for these too, since it sends their data or needs the size of their result.
_WAITS = re.compile(r"tensor|as_tensor|nonzero|argwhere|masked_select|unique.*|bincount|repeat_interleave|linalg.*")
_IN_PLACE = re.compile(r".*[^_]_|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor)__")
_MOVES_NO_DATA = re.compile(
    r".*empty.*|__[gs]et__|(requires_grad|\w*squeeze|t|transpose|as_strided|detach|set|resize.*)_"
)
_READS_NO_INPUT = re.compile(r".*_like|new_.*")
_IN_PART = re.compile(r".*(index|gather|scatter|embedding|masked|take|put|getitem|diag).*")
_COPIES = ("to", "cuda", "cpu", "type_as", "copy_")


def memory_of(tensor: Tensor) -> Memory:
    storage = tensor.untyped_storage()
    return Memory(storage, range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()))


def _shared(values: Sequence[Any]) -> Iterator[Tensor]:
    """The tensors whose memory a stream can reach."""
    for tensor in tensors_in(values):
        is_plain = tensor.layout == torch.strided and not tensor.is_nested and torch._C._has_storage(tensor)
        if is_plain and not is_fake(tensor) and tensor.numel() and place_of(tensor) in ("device", "pinned"):
            yield tensor


def _use(kind: int, tensor: Tensor) -> Use:
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    piece = Piece.of_view(tensor.data_ptr(), tensor.shape, strides, tensor.itemsize, kind)
    return Use(kind, f"a tensor of {tensor.dtype}{list(tensor.shape)}", memory_of(tensor), piece)


def note(function: Any, args: Sequence[Any], keywords: dict[str, Any], result: Any) -> None:
    """Call it after the operation, with torch functions disabled."""
    __tracebackhide__ = True
    name = getattr(function, "__name__", "").partition(".")[0]
    if (
        _MOVES_NO_DATA.fullmatch(name)
        or getattr(function, "namespace", getattr(function, "_qualified_op_name", "aten"))[:4] != "aten"
    ):
        return
    inputs = [*tensors_in(args), *tensors_in([x for key, x in keywords.items() if key != "out"])]
    storages = {id(tensor.untyped_storage()) for tensor in _shared(inputs)}
    written = [x for x in tensors_in([result]) if not any(id(y.untyped_storage()) in storages for y in _shared([x]))]
    read = [] if _READS_NO_INPUT.fullmatch(name) or _IN_PART.fullmatch(name) else inputs
    indices = [*tensors_in(args[1:2])] if name.endswith("etitem__") else []
    if name == "__setitem__":
        written, read = [x for x in [args[0][args[1]]] if x._base is not None], [*tensors_in(args[2:])]
    elif _IN_PLACE.fullmatch(name):
        written = [] if _IN_PART.fullmatch(name) else [*tensors_in(args[:1])]
    elif name in _COPIES:
        read = read[:1]
    if not written and not _FETCHES.fullmatch(name):  # It gives a view or a size.
        return
    places = {place_of(tensor) for tensor in (*read, *written)}
    uses = [*(_use(WRITTEN, x) for x in _shared(written)), *(_use(READ, x) for x in _shared(read))]
    stream = STREAMS.now() if "device" in places else None
    STREAMS.operate(f"torch's {name.strip('_')}", stream, uses)
    crosses = len(places) > 1 and name in (*_COPIES, "__setitem__")
    is_blocking = crosses and not (is_asynchronous(args, keywords) and ("host" not in map(place_of, written)))
    has_mask = any(index.dtype == torch.bool for index in indices)
    if stream and (is_blocking or has_mask or _FETCHES.fullmatch(name) or _WAITS.fullmatch(name)):
        STREAMS.wait(stream)


def is_asynchronous(args: Sequence[Any], keywords: dict[str, Any]) -> bool:
    """Whether a copy has `non_blocking` set, which is its first flag."""
    return bool(keywords.get("non_blocking", next((x for x in args if isinstance(x, bool)), False)))
