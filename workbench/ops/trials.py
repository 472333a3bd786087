"""One trial of the tuner: compile a blueprint, check its result, and time it. It may run in another process."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import NamedTuple

import numpy as np

from workbench.compilers.nvrtc import compile_kernel
from workbench.compilers.shipped import shipped_source
from workbench.core.dtypes import POISON, NDArray
from workbench.core.errors import InvalidConfig, Unavailable
from workbench.core.launch import Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, round_up
from workbench.gpu.device import Gpu, current_gpu, get_gpu
from workbench.gpu.driver import DEFAULT_STREAM, Allocation
from workbench.gpu.graphs import calls_per_graph, input_sets, replay_microseconds
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.launches import Matmul
from workbench.ops.problem import schedule_call
from workbench.runtime.arrays.base import BASE_ALIGNMENT
from workbench.runtime.shipped import prepare

_PERIOD = 1_000_003  # test data repeats after this many elements; a prime, so that no two tiles are alike
_REPLAYS = 3
_on_the_gpu = threading.Lock()  # trials compile in parallel, but are timed one at a time


class WrongResult(Exception):
    pass


class TunerTrial(NamedTuple):
    inputs: tuple[Layout, ...]
    blueprint: Blueprint
    estimate: float
    device: int | None = None  # None: the current GPU of the thread that runs the trial

    def run(self, too_late: threading.Event | None = None) -> float:
        """Returns the microseconds per call. Raises CancelledError if `too_late` is set before its turn on the GPU."""
        gpu = current_gpu() if self.device is None else get_gpu(self.device)
        schedule = _schedule(self.blueprint, self.inputs, gpu)
        try:
            sources = [shipped_source(launch.kernel, launch.constants) for launch in schedule.launches]
        except Unavailable as error:  # the blueprint holds Python code; other trials can still run
            raise InvalidConfig(str(error)) from None
        for source in sources:
            compile_kernel(source, gpu.target.arch)
        with _on_the_gpu:
            if too_late and too_late.is_set():
                raise CancelledError
            operands = _operands(gpu, self.inputs, self.blueprint.out_dtype)
            operands.check(launch_on := operands.prepared(schedule))
            count = calls_per_graph(operands.sets, self.estimate)

            def enqueue(stream: int) -> None:
                for call in range(count):
                    launch_on(call % operands.sets, stream)

            return replay_microseconds(gpu, enqueue, _REPLAYS) / count


def release_operands() -> None:
    _operands.cache_clear()


def _schedule(blueprint: Blueprint, inputs: Sequence[Layout], gpu: Gpu) -> Schedule:
    operation = Matmul(blueprint)
    return schedule_call(operation, gpu.target, (*inputs, operation.result(*inputs)), overlap=False)


class _Copies:
    """Several copies of one operand on the GPU, each with the operand's strides and alignment."""

    def __init__(self, gpu: Gpu, layout: Layout, count: int) -> None:
        self._gpu, self._dtype, size = gpu, layout.dtype, layout.dtype.itemsize
        self._first = round_up(-layout.span.start * size, BASE_ALIGNMENT) + layout.alignment % VECTOR_BYTES
        self._pitch = round_up(self._first + layout.span.stop * size + 1, BASE_ALIGNMENT)
        self._memory = Allocation(gpu, count * self._pitch, DEFAULT_STREAM)

    def address(self, copy: int) -> int:
        return self._memory.address + copy * self._pitch + self._first

    def fill(self, copies: range, pattern: NDArray) -> None:
        start, size = self._memory.address + copies.start * self._pitch, len(copies) * self._pitch
        values = pattern[: size // self._dtype.itemsize]
        values = (abs(values) if self._dtype.kind == "u" else values).astype(self._dtype)
        self._gpu.copy(start, values.ctypes.data, done := values.nbytes, DEFAULT_STREAM)
        while done < size:
            self._gpu.copy(start + done, start, min(done, size - done), DEFAULT_STREAM)
            done *= 2


class _Operands:
    """Sets of Gaussian operands to time with, and one set to check with.

    The last holds only -1, 0 and 1, so its sums are exact in any order.
    """

    def __init__(self, gpu: Gpu, inputs: tuple[Layout, ...], out_dtype: str | None) -> None:
        plainest = Blueprint(schedule="direct", out_dtype=out_dtype)
        self._gpu, self._result = gpu, Matmul(plainest).result(*inputs)
        layouts = (*inputs, self._result)
        self.sets = input_sets(sum(len(layout.span) * layout.dtype.itemsize for layout in layouts))
        self._copies = [_Copies(gpu, layout, self.sets + 1) for layout in layouts]
        for copies, layout, (gaussian, exact) in zip(self._copies, inputs, _patterns(), strict=False):
            # A card draws more power, and so runs slower, when more of its operands' bits vary.
            copies.fill(range(self.sets), gaussian if layout.dtype.kind not in "iu" else 25 * gaussian.clip(-5, 5))
            copies.fill(range(self.sets, self.sets + 1), exact)
        self._expected = self._exact_result(self.prepared(_schedule(plainest, inputs, gpu)))

    def prepared(self, schedule: Schedule) -> Callable[[int, int], None]:
        """Returns a function that runs the launches on a given set of operands and a given stream."""
        launcher = prepare(self._gpu, schedule.launches, len(self._copies) + len(schedule.scratch))
        scratch = [Allocation(self._gpu, x.nbytes, DEFAULT_STREAM) for x in schedule.scratch]

        def launch_on(number: int, stream: int) -> None:
            launcher.point_at(*(copies.address(number) for copies in self._copies), *(x.address for x in scratch))
            launcher.launch(stream)

        return launch_on

    def check(self, launch_on: Callable[[int, int], None]) -> None:
        if wrong := np.count_nonzero(self._exact_result(launch_on) != self._expected):
            raise WrongResult(f"wrong in {wrong:,} bytes of the result")

    def _exact_result(self, launch_on: Callable[[int, int], None]) -> NDArray:
        result = np.empty(self._result.nbytes, np.uint8)
        self._gpu.fill(address := self._copies[-1].address(self.sets), POISON, result.size, DEFAULT_STREAM)
        launch_on(self.sets, DEFAULT_STREAM)
        self._gpu.copy(result.ctypes.data, address, result.size, DEFAULT_STREAM)
        return result


_operands = functools.lru_cache(1)(_Operands)


@functools.cache
def _patterns() -> list[tuple[NDArray, NDArray]]:
    """A Gaussian and an exact pattern of values for each input: two operands, a bias and two arrays of scales."""
    random = np.random.default_rng(0)
    return [(random.standard_normal(_PERIOD, np.float32), random.integers(-1, 2, _PERIOD, np.int8)) for _ in range(5)]
