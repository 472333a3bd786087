"""The hardware floor: the least time that a call could take on this card, from rates that are measured now."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from workbench.bench.timing import device_times
from workbench.core.dtypes import U32
from workbench.core.launch import Dim3, Geometry, Launch, Operand
from workbench.core.layouts import Layout
from workbench.gpu.device import Gpu
from workbench.gpu.graphs import input_sets
from workbench.runtime.shipped import prepare

FMA_CYCLES = 4  # the latency of an fma
_SMALL, _LARGE = 2**21, 2**30


@dataclass(frozen=True)
class Floors:
    """`launch` is in microseconds, and the rates and the clock count per microsecond."""

    launch: float
    read_rate: float
    copy_rate: float  # bytes read and written
    operation_rate: float  # cuBLAS on a large bf16 product
    clock: float

    @staticmethod
    def measure(gpu: Gpu) -> "Floors":
        small, large = (_stream_time(gpu, size, copy=False) for size in (_SMALL, _LARGE))
        read_rate = (_LARGE - _SMALL) / (large - small)
        launch = small - _SMALL / read_rate
        copy_rate = 2 * _LARGE / (_stream_time(gpu, _LARGE, copy=True) - launch)
        square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
        product = device_times({"": lambda _: square @ square}, 1, 1000)[""]
        return Floors(launch, read_rate, copy_rate, 2 * 8192**3 / product, gpu.attribute("CLOCK_RATE") / 1000)

    def gemv(self, size: int, operations: int, chain: int) -> float:
        """`chain` is the number of fmas that each output must do one after another."""
        serial = max(size / self.read_rate, FMA_CYCLES * chain / self.clock)
        return max(self.launch + serial, operations / self.operation_rate)

    def matmul(self, size: int, operations: int, rate: float) -> float:
        return max(self.launch + size / self.read_rate, operations / rate)

    def elementwise(self, size: int) -> float:
        return self.launch + size / self.copy_rate

    def __str__(self) -> str:
        return (
            f"launch {self.launch:.2f} us, read {self.read_rate / 1e6:.2f} TB/s, copy {self.copy_rate / 1e6:.2f} TB/s, "
            f"cuBLAS {self.operation_rate / 1e6:.0f} TFLOP/s, clock {self.clock:.0f} MHz"
        )


def _stream_time(gpu: Gpu, size: int, *, copy: bool) -> float:
    """The best time of a plain kernel that reads, or copies, `size` bytes."""
    sets = input_sets(size)
    source = torch.randn(sets, size // 4, device="cuda")
    out = torch.empty_like(source)
    args = tuple(Operand(slot, Layout.dense((size // 4,), U32)) for slot in range(2))

    def contender(unroll: int) -> Callable[[int], None]:
        geometry = Geometry(Dim3(size // (16 * 256 * unroll)), Dim3(256))
        launch = Launch("stream.stream", {"UNROLL": unroll, "COPY": copy}, geometry, args)
        launcher = prepare(gpu, [launch], len(args), Path(__file__).parent)

        def run(number: int) -> None:
            launcher.point_at(source[number].data_ptr(), out[number].data_ptr())
            launcher.launch(torch.cuda.current_stream().cuda_stream)

        return run

    return min(device_times({str(unroll): contender(unroll) for unroll in (1, 2, 4)}, sets, 2 + size / 3e6).values())
