"""`workbench calibrate`: microbenchmarks that measure the constants of a `Card`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from workbench.bench.run import why_no_gpu_suites
from workbench.core.errors import Unavailable
from workbench.core.targets import SECTOR_BYTES, Target
from workbench.emulator.timing.card import Card
from workbench.gpu.device import current_gpu
from workbench.gpu.graphs import input_sets
from workbench.runtime.kernel import Kernel

_FLOAT_BITS = 0x3E800000, 0x3F400000  # of f32 values from 0.25 to 0.75
_WGMMA_OPERATIONS = 2 * 64 * 128 * 16


class Probe(NamedTuple):
    """A launch of a kernel in microbenchmarks.cu. Its input has `words` words, drawn from the range `values`."""

    name: str
    blocks: int
    threads: int
    numbers: tuple[int, ...] = ()
    words: int = 1024
    values: tuple[int, int] = _FLOAT_BITS
    cold: bool = False  # whether its input must come from DRAM
    shared_bytes: int = 0

    @property
    def kernel(self) -> Kernel:
        return _kernel(self.name)


class Timing(NamedTuple):
    nanoseconds: float  # of a launch
    cycles: int  # of its first block


Timer = Callable[[Probe], Timing]


@functools.cache
def _kernel(name: str) -> Kernel:
    return Kernel.from_cuda(Path(__file__).with_name("microbenchmarks.cu"), name, compiler="nvrtc")


def calibrate() -> Card:
    """Measures the current GPU, which should be idle."""
    if reason := why_no_gpu_suites():
        raise Unavailable(f"no card can be measured here: {reason}.")
    gpu = current_gpu()
    return measure(gpu.target, gpu.attribute("L2_CACHE_SIZE"), _on_gpu)


def measure(target: Target, l2_bytes: int, time: Timer) -> Card:
    """The tensor cores come last, since they heat the card."""
    constants = _launching(target, time)
    constants |= _pipes(target, time) | _latencies(time) | _bandwidths(target, l2_bytes, constants["clock"], time)
    constants |= _tensor_cores(target, time)
    rounded = {name: float(f"{value:.4g}") for name, value in constants.items()}
    return Card(target.name, target.capability, target.multiprocessors, l2_bytes, **rounded)


def _launching(target: Target, time: Timer) -> dict[str, float]:
    sms, turns = target.multiprocessors, 2000
    busy = time(Probe("pipe<FMA_F32, 8>", sms, 1024, (2000,)))
    clock = busy.cycles / busy.nanoseconds
    single = time(Probe("linger<0>", 1, 32, (2000,)))  # An empty kernel would end before the next one was ready.
    # These blocks take all of an SM's shared memory, so each has to wait for the last one's end.
    alone = time(Probe("linger<0>", sms * turns, 128, (1000,), shared_bytes=target.shared_bytes))
    return {
        "clock": clock,
        "launch": (single.nanoseconds - single.cycles / clock) / 1000,
        "block_interval": time(Probe("empty<0>", sms * turns, 256)).nanoseconds * clock / turns,
        "block_turnaround": alone.nanoseconds * clock / turns - alone.cycles,
    }


def _pipes(target: Target, time: Timer) -> dict[str, float]:
    steps = 200

    def rate(operation: str) -> float:
        return 1024 * 128 * steps / time(Probe(f"pipe<{operation}, 8>", target.multiprocessors, 1024, (steps,))).cycles

    return {"integer_rate": rate("MULTIPLY"), "fp64_rate": rate("FMA_F64"), "special_rate": rate("SPECIAL")}


def _latencies(time: Timer) -> dict[str, float]:
    steps = 8192

    def latency(level: str, lines: int) -> float:
        name = f"chase<{int(level == 'shared')}>"
        return time(Probe(name, 1, 1, (steps, lines), 32 * lines, (0, 1), cold=level == "dram")).cycles / steps

    return {f"{x}_latency": latency(x, lines) for x, lines in {"shared": 1, "l1": 4, "l2": 8192, "dram": 8192}.items()}


def _bandwidths(target: Target, l2_bytes: int, clock: float, time: Timer) -> dict[str, float]:
    sms = target.multiprocessors
    sweep = sms * 2**16  # the bytes that a grid of 4 blocks on each SM moves in one iteration

    def bandwidth(access: str, size: int, passes: int, blocks: int = 4 * sms, threads: int = 256) -> float:
        numbers = size // 16, passes
        probe = Probe(f"stream<{access}>", blocks, threads, numbers, size // 4, (0, 2**31 - 1), cold=passes == 1)
        return size * passes / time(probe).nanoseconds

    def atomic_sectors(words: int) -> float:
        """How many sectors L2 updates in a nanosecond, if all threads add to this many words."""
        probe = Probe("atomics<0>", sms, 1024, (128, words - 1), words, (0, 1))
        return sms * 1024 * 128 * 4 / SECTOR_BYTES / time(probe).nanoseconds

    in_l2 = min(2 * sweep, l2_bytes // 2**17 * 2**16)
    return {
        "dram_read_bandwidth": bandwidth("READ", 128 * sweep, 1),
        "dram_copy_bandwidth": bandwidth("COPY", 128 * sweep, 1),
        "l2_read_bandwidth": bandwidth("READ", in_l2, 64),
        "l2_write_bandwidth": bandwidth("WRITE", in_l2, 64),
        "sm_write_bandwidth": bandwidth("WRITE", 2**21, 8, blocks=1, threads=1024),
        "l2_atomic_bandwidth": atomic_sectors(2**20) * SECTOR_BYTES,
        "atomic_turn": clock / atomic_sectors(32),
    }


def _tensor_cores(target: Target, time: Timer) -> dict[str, float]:
    sms, steps, inputs = target.multiprocessors, 2048, (6144, (0, 2**31 - 1))
    busiest = mma = time(Probe("mma_loop<8>", sms, 512, (2 * steps,), *inputs))
    wgmma_rate = mma_rate = 2 * steps * 16 * 16 * (2 * 16 * 8 * 16) / mma.cycles
    if "wgmma" in target.architecture.features:
        busiest = time(Probe("wgmma_loop<8>", sms, 384, (steps,), *inputs))
        wgmma_rate = steps * 3 * 8 * _WGMMA_OPERATIONS / busiest.cycles
    return {"mma_rate": mma_rate, "wgmma_rate": wgmma_rate, "tensor_clock": busiest.cycles / busiest.nanoseconds}


def _on_gpu(probe: Probe) -> Timing:
    import torch

    from workbench.bench.timing import device_times

    sets = input_sets(4 * probe.words) if probe.cold else 1
    inputs = torch.randint(*probe.values, (sets, probe.words), dtype=torch.int32, device="cuda")
    sink = torch.empty(probe.blocks * probe.threads, dtype=torch.int32, device="cuda")
    cycles = torch.zeros(1, dtype=torch.int64, device="cuda")

    def launch(number: int) -> None:
        args = inputs[number], sink, cycles, *probe.numbers
        probe.kernel.launch(probe.blocks, probe.threads, *args, shared_bytes=probe.shared_bytes)

    rough = device_times({"": launch}, 1, 100, replays=1)[""]
    return Timing(1000 * device_times({"": launch}, sets, rough / 4, replays=1 if sets > 2 else 5)[""], cycles.item())
