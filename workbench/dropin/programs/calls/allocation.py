"""Allocating and freeing device, managed and pinned memory."""

from workbench.core.errors import Unavailable
from workbench.core.layouts import round_up
from workbench.dropin.programs.calls.device import choose_device
from workbench.dropin.programs.calls.registry import Field, Int, serves, store
from workbench.dropin.programs.context import Context
from workbench.dropin.programs.memory import CAPACITY, Kind
from workbench.dropin.programs.status import Misuse, Status, require
from workbench.dropin.properties import PITCH_ALIGNMENT
from workbench.dropin.timeline import Stream

_FREED_BY = {"device": "cudaFree", "managed": "cudaFree", "pinned": "cudaFreeHost", "registered": "cudaHostUnregister"}
# The values of cudaMemoryType. Both sides can reach an array that is passed to a library, as they can managed memory.
_MEMORY_TYPES = {"pinned": 1, "registered": 1, "device": 2, "variable": 2, "managed": 3, "argument": 3}
_POOL = 1  # the handle of the device's default pool
_NO_DEVICE = -2  # cudaInvalidDeviceId


def _allocate(context: Context, kind: Kind, out: int, size: int) -> None:
    store(out, "P", 0)
    store(out, "P", context.memory.allocate(kind, size, context.stack))


def _refuse_in_graph(context: Context, stream: Stream) -> None:
    if context.captures.position(stream):
        raise Unavailable("the emulator does not model memory that a graph allocates or frees.")


@serves("cudaMalloc")
def malloc(context: Context, out: int, size: int) -> None:
    context.captures.forbid_allocating()
    _allocate(context, "device", out, size)


@serves("cudaMallocAsync")
def malloc_in_stream(context: Context, out: int, size: int, stream: Stream) -> None:
    _refuse_in_graph(context, stream)
    _allocate(context, "device", out, size)


@serves("cudaDeviceGetDefaultMemPool", "cudaDeviceGetMemPool")
def default_pool(context: Context, out: int, device: Int) -> None:
    choose_device(context, device)
    store(out, "P", _POOL)


@serves("cudaMemPoolSetAttribute", "cudaMemPoolTrimTo")
def tune_pool(context: Context, pool: int) -> None:
    """No address is used twice, so a pool keeps nothing."""
    require(pool == _POOL)


@serves("cudaMallocFromPoolAsync")
def malloc_from_pool(context: Context, out: int, size: int, pool: int, stream: Stream) -> None:
    require(pool == _POOL)
    malloc_in_stream(context, out, size, stream)


@serves("cudaMallocPitch")
def malloc_pitch(context: Context, out: int, pitch_out: int, width: int, height: int) -> None:
    store(pitch_out, "N", pitch := round_up(width, PITCH_ALIGNMENT) % 2**64)
    malloc(context, out, pitch * height)


@serves("cudaMalloc3D")
def malloc_3d(context: Context, out: int, width: Field, height: Field, depth: Field) -> None:
    store(out, "4N", 0, 0, width, height)  # a cudaPitchedPtr, which starts with the address and the pitch
    malloc_pitch(context, out, out + 8, width, height * depth)


@serves("cudaMallocManaged")
def malloc_managed(context: Context, out: int, size: int) -> None:
    _allocate(context, "managed", out, size)


@serves("cudaMallocHost", "cudaHostAlloc")
def malloc_host(context: Context, out: int, size: int) -> None:
    _allocate(context, "pinned", out, size)


def _free(context: Context, address: int, call: str) -> None:
    if not address:
        return
    allocation = context.memory.find(address)
    if not allocation or allocation.kind not in _FREED_BY:
        raise Misuse("invalid_free", f"was given {address:#x}, which CUDA did not allocate.")
    if allocation.freed is not None:
        raise Misuse("double_free", f"was given {allocation.name}, which has been freed already.")
    if offset := address - allocation.address:
        raise Misuse("invalid_free", f"was given byte {offset:,} of {allocation.name}. Pass its start.")
    if (right := _FREED_BY[allocation.kind]) != call:
        raise Misuse("invalid_free", f"was given {allocation.name}, which is {allocation.kind} memory. Use {right}.")
    context.timeline.wait_for_all()
    context.memory.free(allocation, context.stack)


@serves("cudaFree")
def free(context: Context, address: int) -> None:
    _free(context, address, "cudaFree")


@serves("cudaFreeAsync")
def free_in_stream(context: Context, address: int, stream: Stream) -> None:
    _refuse_in_graph(context, stream)
    free(context, address)


@serves("cudaFreeHost")
def free_host(context: Context, address: int) -> None:
    _free(context, address, "cudaFreeHost")


@serves("cudaHostRegister")
def register(context: Context, address: int, size: int) -> None:
    require(size)
    spans = (allocation.span for allocation in context.memory.live.values())
    overlaps = any(span.start < address + size and address < span.stop for span in spans)
    require(not overlaps, Status.HOST_MEMORY_ALREADY_REGISTERED)
    context.memory.adopt("registered", context.memory.piece(address, size, write=False).data, context.stack)


@serves("cudaHostUnregister")
def unregister(context: Context, address: int) -> None:
    live = context.memory.live
    require(address in live and live[address].kind == "registered", Status.HOST_MEMORY_NOT_REGISTERED)
    context.timeline.wait_for_all()
    context.memory.remove(live[address])


@serves("cudaHostGetDevicePointer")
def device_pointer(context: Context, out: int, address: int) -> None:
    allocation = context.memory.find(address)
    require(allocation and allocation.is_on_host)
    store(out, "P", address)


@serves("cudaPointerGetAttributes")
def pointer_attributes(context: Context, out: int, address: int) -> None:
    allocation = context.memory.find(address)
    if allocation and allocation.freed is None and address in allocation.span:
        store(out, "iiPP", _MEMORY_TYPES[allocation.kind], 0, address, address * allocation.is_on_host)
    else:
        store(out, "iiPP", 0, _NO_DEVICE, 0, address)


@serves("cudaMemPrefetchAsync", "cudaMemAdvise")
def advise(context: Context, address: int, size: int) -> None:
    """Managed memory is always where it is needed, so only the range is checked."""
    allocation = context.memory.piece(address, size, write=False).allocation
    require(allocation and _MEMORY_TYPES[allocation.kind] == _MEMORY_TYPES["managed"])


@serves("cudaStreamAttachMemAsync")
def attach(context: Context, stream: Stream, address: int, size: int, flags: Int) -> None:
    advise(context, address, size)


@serves("cudaMemGetInfo")
def memory_info(context: Context, available_out: int, total_out: int) -> None:
    store(available_out, "N", context.memory.available)
    store(total_out, "N", CAPACITY)
