"""The functions of the driver's API that programs mix with the runtime's. They need no context or module."""

from cuda.bindings.driver import CUresult

from workbench.dropin import properties
from workbench.dropin.programs.calls import allocation, device, streams
from workbench.dropin.programs.calls.registry import Int, lasting_text, serves, store
from workbench.dropin.programs.context import Context
from workbench.dropin.programs.status import Status, require

_NOT_FOUND = 500  # of CUresult, which otherwise agrees with `Status`

serves("cuInit")(device.check_device)
serves("cuCtxSynchronize")(device.wait_for_device)
serves("cuMemGetInfo")(allocation.memory_info)
serves("cuStreamSynchronize")(streams.wait_for_stream)
serves("cuDriverGetVersion", needs_device=False)(device.version)
serves("cuDeviceGetCount", needs_device=False)(device.device_count)
serves("cuDeviceGetAttribute", needs_device=False)(device.attribute)  # The two APIs number the attributes alike.


@serves("cuDeviceGet", needs_device=False)
def get_device(context: Context, out: int, number: Int) -> None:
    device.choose_device(context, number)
    store(out, "i", number)


@serves("cuDeviceGetName", needs_device=False)
def device_name(context: Context, out: int, room: Int, number: Int) -> None:
    device.choose_device(context, number)
    require(room > 0)
    name = properties.name_of(context.target).encode()[: room - 1]
    store(out, f"{len(name) + 1}s", name)


@serves("cuMemGetAddressRange")
def address_range(context: Context, start_out: int, size_out: int, address: int) -> int:
    found = context.memory.find(address)
    if not found or found.freed is not None or address not in found.span:
        return _NOT_FOUND
    for out, value in ((start_out, found.span.start), (size_out, len(found.span))):
        if out:
            store(out, "N", value)
    return Status.SUCCESS


@serves("cuGetErrorName", "cuGetErrorString", needs_device=False)
def error_name(context: Context, status: Int, out: int) -> None:
    """Only a driver has the descriptions, so the name stands for both."""
    store(out, "P", 0)
    require(status in [*CUresult])
    store(out, "P", lasting_text(CUresult(status).name))
