"""Launches that each measure one physical constant of a GPU."""

from collections.abc import Callable
from typing import NamedTuple

from tests.timings.launches import Array, Launch, Output, cuda_launch

FILE = "microbenchmarks.cu"
CYCLES = Output((1,), "int64")
FLOATS = Array((1024,), low=0.25, high=0.75)
OPERATIONS = ["FMA_F32", "FMA_F16X2", "FMA_F64", "MULTIPLY", "LOGIC", "SPECIAL", "TO_INTEGER", "TO_F16X2", "SHUFFLE"]


class Benchmark(NamedTuple):
    launch: Launch
    unit: str
    value: Callable[[float, int], float]  # It takes the launch's microseconds and block 0's cycles.
    cold: bool = False


def benchmarks(multiprocessors, shrink=1):
    """Return the benchmarks by name. `shrink` divides their lengths, so that the emulator can run them."""
    parts = _launching, _pipes, _latencies, _bandwidths, _synchronisation, _tensor_cores
    return dict(each for part in parts for each in part(multiprocessors, lambda count: max(count // shrink, 1)))


def _timed(name, grid, block, x, *numbers):
    return cuda_launch(FILE, name, grid, block, x, Array((grid * block,), "uint32", 0, 0), CYCLES, *numbers)


def _words(count, high=2**31 - 1):
    return Array((count,), "uint32", 0, high)


def _latency(launch, count, cold=False):
    return Benchmark(launch, "cycles", lambda microseconds, cycles: cycles / count, cold)


def _per_cycle(launch, count, things):
    """Give the rate of one SM, from a launch with one block on each and `count` things in a block."""
    return Benchmark(launch, f"{things}/cycle/SM", lambda microseconds, cycles: count / cycles)


def _per_nanosecond(launch, count, things, cold=False):
    return Benchmark(launch, f"{things}/ns", lambda microseconds, cycles: count / microseconds / 1000, cold)


def _clock(launch):
    return Benchmark(launch, "GHz", lambda microseconds, cycles: cycles / microseconds / 1000)


def _launching(multiprocessors, scaled):
    yield "launch", Benchmark(cuda_launch(FILE, "empty<0>", 1, 32, CYCLES), "us", lambda microseconds, _: microseconds)
    blocks = multiprocessors * scaled(2000)
    for threads in (32, 256, 1024):
        launch = cuda_launch(FILE, "empty<0>", blocks, threads, CYCLES)
        yield f"block_rate_{threads}_threads", _per_nanosecond(launch, blocks, "blocks")


def _pipes(multiprocessors, scaled):
    steps = scaled(200)
    yield "clock", _clock(_timed("pipe<FMA_F32, 8>", multiprocessors, 1024, FLOATS, scaled(2000)))
    for operation in OPERATIONS:
        chain = _timed(f"pipe<{operation}, 1>", 1, 32, FLOATS, steps)
        chains = _timed(f"pipe<{operation}, 8>", multiprocessors, 1024, FLOATS, steps)
        yield f"{operation.lower()}_latency", _latency(chain, 128 * steps)
        yield f"{operation.lower()}_rate", _per_cycle(chains, 1024 * 128 * steps, "lanes")


def _latencies(multiprocessors, scaled):
    steps = scaled(8192)
    for level, lines in {"shared": 1, "l1": 4, "l2": 8192, "dram": 8192}.items():
        launch = _timed(f"chase<{int(level == 'shared')}>", 1, 1, _words(32 * lines, high=0), steps, lines)
        yield f"{level}_latency", _latency(launch, steps, cold=level == "dram")


def _bandwidths(multiprocessors, scaled):
    levels = [
        ("dram", 4 * multiprocessors, 256, scaled(256) * multiprocessors * 2**15, 1),
        ("l2", 4 * multiprocessors, 256, scaled(4) * multiprocessors * 2**15, scaled(64)),
        ("one_sm_l2", 1, 1024, scaled(16) * 2**17, scaled(8)),
    ]
    for level, blocks, threads, size, passes in levels:
        for access in ("READ", "WRITE", "COPY"):
            launch = _timed(f"stream<{access}>", blocks, threads, _words(size // 4), size // 16, passes)
            yield (
                f"{level}_{access.lower()}_bandwidth",
                _per_nanosecond(launch, size * passes, "bytes", level == "dram"),
            )
    steps = scaled(512)
    for level, shared in {"shared": 1, "l1": 0}.items():
        for stride in (1, 8, 32):
            launch = _timed(f"reload<{shared}, {stride}>", multiprocessors, 1024, _words(4096), steps)
            yield f"{level}_load_rate_stride_{stride}", _per_cycle(launch, 1024 * 16 * steps, "lanes")


def _synchronisation(multiprocessors, scaled):
    steps = scaled(4096)
    for threads in (32, 128, 256, 1024):
        yield f"barrier_{threads}_threads", _latency(_timed("barriers<0>", 1, threads, FLOATS, steps), steps)
    for kind, dtype in {"int": "int32", "float": "float32"}.items():
        # A pattern is the stride between threads and the mask on their word's index.
        patterns = {"one_word": (1, 0), "one_line": (1, 31), "coalesced": (1, 2**20 - 1), "scattered": (33, 2**20 - 1)}
        for pattern, (stride, mask) in patterns.items():
            steps = scaled(8 if pattern == "one_word" else 128)
            counters = Array((mask + 1,), dtype, 0, 0)
            launch = _timed(f"atomics<{kind}, 0>", multiprocessors, 1024, counters, steps, stride, mask)
            yield f"global_atomic_{kind}_{pattern}", _per_nanosecond(launch, multiprocessors * 1024 * steps, "lanes")
        for pattern, mask in {"one_word": 0, "one_line": 31, "coalesced": 1023}.items():
            steps = scaled(16 if pattern == "one_word" else 256)
            launch = _timed(f"atomics<{kind}, 1>", multiprocessors, 1024, Array((1,), dtype, 0, 0), steps, 1, mask)
            yield f"shared_atomic_{kind}_{pattern}", _per_cycle(launch, 1024 * steps, "lanes")


def _tensor_cores(multiprocessors, scaled):
    steps, words = scaled(2048), _words(6144)
    yield "mma_latency", _latency(_timed("mma_loop<1>", 1, 32, words, steps), 16 * steps)
    yield "wgmma_latency", _latency(_timed("wgmma_loop<1>", 1, 128, words, steps), steps)
    mma = _timed("mma_loop<8>", multiprocessors, 512, words, 2 * steps)
    yield "mma_rate", _per_cycle(mma, 2 * steps * 16 * 16 * (2 * 16 * 8 * 16), "FLOP")
    yield "mma_clock", _clock(mma)
    wgmma = _timed("wgmma_loop<8>", multiprocessors, 384, words, steps)
    yield "wgmma_rate", _per_cycle(wgmma, steps * 3 * 8 * (2 * 64 * 128 * 16), "FLOP")
    yield "wgmma_clock", _clock(wgmma)
    yield "wgmma_sustained_clock", _clock(_timed("wgmma_loop<8>", multiprocessors, 384, words, scaled(2**16)))
