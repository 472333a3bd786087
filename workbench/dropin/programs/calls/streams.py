"""Streams and events. Work is carried out as it is issued, so a wait only changes what may race with it."""

import ctypes
import time

from workbench.core.errors import Unavailable
from workbench.dropin.programs.calls.registry import Int, serves, store
from workbench.dropin.programs.context import Context, Event
from workbench.dropin.programs.status import Status, require
from workbench.dropin.timeline import Stream

_LEAST_PRIORITY, _GREATEST_PRIORITY = 0, -5
_DISABLE_TIMING = 2  # cudaEventDisableTiming


@serves("cudaStreamCreateWithPriority")
def create_stream_with_priority(context: Context, out: int, flags: Int, priority: Int) -> None:
    require(flags in (0, 1))
    store(out, "P", handle := next(context.handles))
    context.streams[handle] = Stream(flags, max(_GREATEST_PRIORITY, min(priority, _LEAST_PRIORITY)))


@serves("cudaStreamCreateWithFlags")
def create_stream_with_flags(context: Context, out: int, flags: Int) -> None:
    create_stream_with_priority(context, out, flags, Int(0))


@serves("cudaStreamCreate")
def create_stream(context: Context, out: int) -> None:
    create_stream_with_flags(context, out, Int(0))


@serves("cudaStreamDestroy")
def destroy_stream(context: Context, handle: int) -> None:
    context.destroy_stream(handle)


@serves("cudaStreamGetFlags")
def stream_flags(context: Context, stream: Stream, out: int) -> None:
    store(out, "I", stream.flags)


@serves("cudaStreamGetPriority")
def stream_priority(context: Context, stream: Stream, out: int) -> None:
    store(out, "i", stream.priority)


@serves("cudaDeviceGetStreamPriorityRange")
def priority_range(context: Context, least_out: int, greatest_out: int) -> None:
    for out, priority in ((least_out, _LEAST_PRIORITY), (greatest_out, _GREATEST_PRIORITY)):
        if out:
            store(out, "i", priority)


@serves("cudaStreamSetAttribute")
def set_attribute(context: Context, stream: Stream) -> None:
    """A stream's attributes steer scheduling and caches, and no result depends on them."""


@serves("cudaStreamGetDevice")
def stream_device(context: Context, stream: Stream, out: int) -> None:
    store(out, "i", 0)


@serves("cudaStreamSynchronize", "cudaStreamQuery")
def wait_for_stream(context: Context, stream: Stream) -> None:
    context.captures.forbid_waiting([stream])
    context.timeline.wait_for(stream)


def _refuse_external(flags: int) -> None:
    if flags:
        raise Unavailable("the emulator does not model an event that is external to a graph.")


@serves("cudaStreamWaitEvent")
def order(context: Context, stream: Stream, handle: int, flags: Int) -> None:
    event = context.event(handle)
    _refuse_external(flags)
    if event.captured:
        context.captures.join(stream, event.captured)
    elif not (position := context.captures.position(stream)):
        context.timeline.order(stream, event.clock)
    elif event.recorded is not None:
        position.capture.fail(Status.CAPTURE_ISOLATION, "it waits for an event that was recorded outside it.")


@serves("cudaLaunchHostFunc")
def run_host_function(context: Context, stream: Stream, function: int, data: int) -> None:
    def run(stream: Stream) -> None:
        context.timeline.wait_for(stream)  # The function may tell the host that the stream has come this far.
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(data)

    require(function)
    context.issue(stream, run)


@serves("cudaStreamAddCallback")
def run_callback(context: Context, stream: int, function: int, data: int) -> None:
    wait_for_stream(context, context.stream(stream))
    require(function)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(function)(stream, Status.SUCCESS, data)


@serves("cudaEventCreateWithFlags")
def create_event_with_flags(context: Context, out: int, flags: Int) -> None:
    store(out, "P", handle := next(context.handles))
    context.events[handle] = Event(is_timed=not flags & _DISABLE_TIMING)


@serves("cudaEventCreate")
def create_event(context: Context, out: int) -> None:
    create_event_with_flags(context, out, Int(0))


@serves("cudaEventDestroy")
def destroy_event(context: Context, event: int) -> None:
    context.event(event)
    del context.events[event]


@serves("cudaEventRecord")
def record_event(context: Context, handle: int, stream: Stream) -> None:
    event = context.event(handle)
    event.captured = context.captures.position(stream)
    event.recorded, event.clock = time.perf_counter(), context.timeline.now(stream)


@serves("cudaEventRecordWithFlags")
def record_event_with_flags(context: Context, handle: int, stream: Stream, flags: Int) -> None:
    _refuse_external(flags)
    record_event(context, handle, stream)


@serves("cudaEventSynchronize", "cudaEventQuery")
def wait_for_event(context: Context, handle: int) -> None:
    event = context.event(handle)
    require(not event.captured, Status.CAPTURED_EVENT, "the host cannot wait for an event that a capture recorded.")
    context.timeline.wait(event.clock)


@serves("cudaEventElapsedTime")
def elapsed_time(context: Context, out: int, start: int, end: int) -> None:
    times = [x.recorded for x in map(context.event, (start, end)) if x.is_timed and x.recorded is not None]
    require(len(times) == 2, Status.INVALID_RESOURCE_HANDLE)
    wait_for_event(context, end)  # The call succeeds only if the work is done.
    store(out, "f", 1e3 * (times[1] - times[0]))
