"""What takes the place of `torch.cuda`'s functions and classes."""

import collections
import contextlib
import secrets
import types
import uuid
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from workbench.core.errors import Unavailable
from workbench.core.targets import Target
from workbench.dropin import streams
from workbench.dropin.properties import MEMORY_BYTES, attribute, name_of
from workbench.dropin.residence import CUDA
from workbench.dropin.streams import STREAMS
from workbench.dropin.timeline import NON_BLOCKING
from workbench.dropin.torch_random import DeviceGenerator

# torch's names for the device's attributes.
_PROPERTIES = {
    "major": "ComputeCapabilityMajor",
    "minor": "ComputeCapabilityMinor",
    "multi_processor_count": "MultiProcessorCount",
    "warp_size": "WarpSize",
    "L2_cache_size": "L2CacheSize",
    "shared_memory_per_block": "MaxSharedMemoryPerBlock",
    "shared_memory_per_block_optin": "MaxSharedMemoryPerBlockOptin",
    "shared_memory_per_multiprocessor": "MaxSharedMemoryPerMultiprocessor",
    "regs_per_multiprocessor": "MaxRegistersPerMultiprocessor",
    "max_threads_per_multi_processor": "MaxThreadsPerMultiProcessor",
    "max_threads_per_block": "MaxThreadsPerBlock",
    "is_integrated": "Integrated",
    "is_multi_gpu_board": "IsMultiGpuBoard",
    "clock_rate": "ClockRate",
    "memory_clock_rate": "MemoryClockRate",
    "memory_bus_width": "GlobalMemoryBusWidth",
    "pci_bus_id": "PciBusId",
    "pci_device_id": "PciDeviceId",
    "pci_domain_id": "PciDomainId",
}


class Event(streams.Event):
    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._is_timed = enable_timing

    def record(self, stream: Any = None) -> None:
        self.record_in((stream or _current()).own)

    def wait(self, stream: Any = None) -> None:
        self.hold_up((stream or _current()).own)

    def elapsed_time(self, end_event: Any) -> float:
        if not (self._is_timed and end_event._is_timed and self._time and end_event._time):
            raise ValueError("Both events must be created with enable_timing=True, and recorded.")
        return super().elapsed_time(end_event)


class Stream:
    device, device_index, device_type = CUDA, 0, 1  # The last is the number of "cuda".

    def __init__(self, device: Any = None, priority: int = 0, stream_id: int | None = None, **_: Any) -> None:
        self.priority = priority
        self.cuda_stream = self.stream_id = STREAMS.new(NON_BLOCKING) if stream_id is None else stream_id
        self.own = STREAMS.named(self.cuda_stream)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.own is self.own

    def __hash__(self) -> int:
        return id(self.own)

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


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, device: Any = None) -> None:
        super().__init__(stream_id=stream_ptr)


_default_stream = Stream(stream_id=0)


def _current() -> Any:
    return (STREAMS.current.streams or [_default_stream])[-1]


def _set_current(stream: Stream) -> None:
    STREAMS.current.streams[-1:] = [stream]


class DeviceGuard(contextlib.nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()
        self.idx = 0


class _TensorType(type):
    """The class of `torch.cuda.FloatTensor` and its like."""

    on_host: Any

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return cls.on_host(*(x.cpu() if isinstance(x, torch.Tensor) else x for x in args)).cuda()

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.on_host) and value.is_cuda


def _tensor_types() -> Iterator[tuple[str, type]]:
    for kind in ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double"):
        on_host = getattr(torch, name := f"{kind}Tensor")
        members = {"on_host": on_host, "dtype": on_host.dtype, "is_cuda": True, "__module__": "torch.cuda"}
        yield name, _TensorType(name, (), members)


def _no_graphs(*_: Any, **__: Any) -> NoReturn:
    raise Unavailable("CUDA graphs are not emulated. Run the launches without capturing them.")


def properties_of(target: Target) -> Any:
    known = {name: attribute(target, f"cudaDevAttr{long}") for name, long in _PROPERTIES.items()}
    name = name_of(target)
    return types.SimpleNamespace(**known, name=name, gcnArchName=name, total_memory=MEMORY_BYTES, uuid=uuid.UUID(int=0))


def replacements(target: Target) -> dict[str, Any]:
    """By their names in `torch.cuda`. Tensors on the host and on the device draw from one generator."""
    properties, generator = properties_of(target), DeviceGenerator(host=torch.default_generator)
    answers = {
        "device_count": 1,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "get_arch_list": [f"sm_{target.capability}"],
        "get_allocator_backend": "native",
        "get_per_process_memory_fraction": 1.0,
        "memory_summary": "The emulated device keeps no statistics.",
        "memory_snapshot": (),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), (MEMORY_BYTES, MEMORY_BYTES)),
        "default_stream": _default_stream,
        "is_current_stream_capturing": False,
        **dict.fromkeys(("is_available", "is_bf16_supported", "is_tf32_supported"), True),
        **dict.fromkeys(("current_device", "current_device_index", "memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved", "get_sync_debug_mode"), 0),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), 0),
        **dict.fromkeys(("set_per_process_memory_fraction", "set_sync_debug_mode", "_sleep")),
        **dict.fromkeys(("init", "set_device", "set_device_index", "empty_cache", "ipc_collect")),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats")),
    }
    return {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()} | {
        "synchronize": lambda device=None: STREAMS.wait(),
        "current_stream": lambda device=None: _current(),
        "set_stream": lambda stream: _set_current(stream),
        "manual_seed": lambda seed: generator.manual_seed(seed) and None,
        "manual_seed_all": lambda seed: generator.manual_seed(seed) and None,
        **dict.fromkeys(("seed", "seed_all"), lambda: generator.manual_seed(secrets.randbits(63)) and None),
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state) and None,
        "default_generators": (generator,),
        "memory_stats": lambda device=None: collections.defaultdict(int),
        "_initialized": True,
        **dict(_tensor_types()),
        "Stream": Stream,
        "ExternalStream": ExternalStream,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "Event": Event,
        **dict.fromkeys(("device", "device_of"), DeviceGuard),
        **dict.fromkeys(("CUDAGraph", "graph"), type("CUDAGraph", (), {"__init__": _no_graphs})),
    }


def bindings() -> dict[str, Any]:
    """The functions of `torch._C` that Inductor, torch's test cases and some launchers call without `torch.cuda`."""
    absent = {"_cuda_CUDAAllocator_AllocatorState", "_set_cached_tensors_enabled"} - vars(torch._C).keys()
    return {
        **dict.fromkeys((*absent, "_cuda_setDevice", "_cuda_clearCublasWorkspaces"), lambda *_: None),
        "_cuda_getDevice": lambda: 0,
        "_cuda_getDeviceCount": lambda: 1,
        "_cuda_cudaCachingAllocator_is_enabled": lambda: True,
        "_cuda_getCurrentRawStream": lambda device: _current().cuda_stream,
        "_cuda_setStream": lambda stream_id, **_: _set_current(Stream(stream_id=stream_id)),
    }
