"""What takes the place of `torch.cuda`'s functions and classes."""

import contextlib
import itertools
import types
from typing import Any, NoReturn

import torch

from workbench.core.errors import Unavailable
from workbench.core.targets import MAX_STATIC_SHARED, MAX_THREADS, RESERVED_SHARED, WARP_SIZE, Target
from workbench.dropin import streams
from workbench.dropin.streams import STREAMS
from workbench.dropin.timeline import NON_BLOCKING
from workbench.dropin.torch_mode import CUDA
from workbench.dropin.torch_random import DeviceGenerator

# Tests size their problems by the card's memory, so it has little.
_MEMORY_BYTES = 8 << 30
_handles = itertools.count()


class Event(streams.Event):
    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._is_timed = enable_timing

    def record(self, stream: Any = None) -> None:
        self._record_in((stream or _current()).own)

    def wait(self, stream: Any = None) -> None:
        self._hold_up((stream or _current()).own)

    def elapsed_time(self, end_event: Any) -> float:
        if not (self._is_timed and end_event._is_timed and self._time and end_event._time):
            raise ValueError("Both events must be created with enable_timing=True, and recorded.")
        return super().elapsed_time(end_event)


class Stream:
    device, device_index = CUDA, 0

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self.priority = priority
        self.cuda_stream = self.stream_id = next(_handles)
        self.own = STREAMS.new(NON_BLOCKING) if self.stream_id else STREAMS.default

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        STREAMS.order(self.own, stream.own)

    def synchronize(self) -> None:
        STREAMS.wait(self.own)

    def query(self) -> bool:
        return self.record_event().query()

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> "Stream":
        STREAMS.current.streams.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        STREAMS.current.streams.pop()


_default_stream = Stream()


def _current() -> Any:
    return (STREAMS.current.streams or [_default_stream])[-1]


def _set_current(stream: Stream) -> None:
    STREAMS.current.streams[-1:] = [stream]


class DeviceGuard(contextlib.nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()
        self.idx = 0


def _no_graphs(*_: Any, **__: Any) -> NoReturn:
    raise Unavailable("CUDA graphs are not emulated. Run the launches without capturing them.")


def properties_of(target: Target) -> Any:
    major, minor = divmod(target.capability, 10)
    return types.SimpleNamespace(
        name=f"NVIDIA {target.name} (emulated)",
        gcnArchName=f"NVIDIA {target.name} (emulated)",
        major=major,
        minor=minor,
        multi_processor_count=target.multiprocessors,
        warp_size=WARP_SIZE,
        total_memory=_MEMORY_BYTES,
        L2_cache_size=40 << 20,
        shared_memory_per_block=MAX_STATIC_SHARED,
        shared_memory_per_block_optin=target.shared_bytes,
        shared_memory_per_multiprocessor=target.shared_bytes + RESERVED_SHARED,
        regs_per_multiprocessor=target.architecture.registers,
        max_threads_per_multi_processor=target.architecture.resident_threads,
        max_threads_per_block=MAX_THREADS,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def replacements(target: Target) -> dict[str, Any]:
    """By their names in `torch.cuda`. Tensors on the host and on the device draw from one generator."""
    properties, generator = properties_of(target), DeviceGenerator(host=torch.default_generator)
    answers = {
        "device_count": 1,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "get_arch_list": [f"sm_{target.capability}"],
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "default_stream": _default_stream,
        "is_current_stream_capturing": False,
        **dict.fromkeys(("is_available", "is_bf16_supported", "is_tf32_supported"), True),
        **dict.fromkeys(("current_device", "current_device_index", "memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), 0),
        **dict.fromkeys(("init", "set_device", "set_device_index", "empty_cache", "ipc_collect")),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats")),
    }
    return {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()} | {
        "synchronize": lambda device=None: STREAMS.wait(),
        "current_stream": lambda device=None: _current(),
        "set_stream": lambda stream: _set_current(stream),
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "manual_seed": lambda seed: generator.manual_seed(seed) and None,
        "manual_seed_all": lambda seed: generator.manual_seed(seed) and None,
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state) and None,
        "default_generators": (generator,),
        "Stream": Stream,
        "Event": Event,
        **dict.fromkeys(("device", "device_of"), DeviceGuard),
        **dict.fromkeys(("CUDAGraph", "graph"), type("CUDAGraph", (), {"__init__": _no_graphs})),
    }
