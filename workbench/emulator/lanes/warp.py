"""`w`, a spec kernel's first argument: thread indices, memory, control flow, shuffles and barriers."""

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from workbench.core.dtypes import BOOL, F64, FLOATS, I32, I64, U32, U64, NDArray
from workbench.core.errors import InvalidConfig
from workbench.core.layouts import Layout
from workbench.core.targets import WARP_SIZE
from workbench.emulator.arithmetic.shuffles import ShuffleMode, shuffle_control, shuffle_source
from workbench.emulator.lanes import control
from workbench.emulator.lanes.barriers import Barriers
from workbench.emulator.lanes.frames import drops_result
from workbench.emulator.lanes.mbarriers import MBarrier
from workbench.emulator.lanes.pointers import Pointer
from workbench.emulator.lanes.promotion import common_type, lane_type
from workbench.emulator.lanes.source import require_maskable
from workbench.emulator.lanes.state import Chunk, current_flow, union
from workbench.emulator.lanes.value import Operand, Value, as_value, decide, derived, select
from workbench.emulator.lanes.watcher import lane_masks
from workbench.emulator.machine.memory import Region, Space
from workbench.emulator.sanitizer.events import state as m

LOCAL_BYTES = 2**14  # per thread; a GPU allows more, but here a whole chunk of threads is resident


class Coordinates:
    """`threadIdx` or `blockIdx`, whose x, y and z are unsigned as in CUDA."""

    def __init__(self, chunk: Chunk, axes: Sequence[NDArray]) -> None:
        self._axis = functools.cache(lambda axis: chunk.spread(axes[axis].astype(U32)))

    @property
    def x(self) -> Value:
        return Value(self._axis(0))

    @property
    def y(self) -> Value:
        return Value(self._axis(1))

    @property
    def z(self) -> Value:
        return Value(self._axis(2))


class Warp:
    """Stands for every warp of a chunk of blocks at once, so that code written for one lane runs on all of them."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk
        self._blocks = chunk.blocks[:, None, None]
        self._lanes = chunk.spread(chunk.threads % WARP_SIZE)
        self._shared_bytes = chunk.geometry.shared_bytes
        self._local_bytes = 0
        self._arrays: list[Region] = []  # kept alive, since a copy in flight may outlast every pointer to one
        self._mbarriers = 0
        self._barriers = Barriers(chunk)
        self.grid_dim, self.block_dim = chunk.geometry.grid, chunk.geometry.block
        self.thread_idx = Coordinates(chunk, self.block_dim.unravel(chunk.threads))
        self.block_idx = Coordinates(chunk, self.grid_dim.unravel(self._blocks))

    # Indices. They are i32, or i64 where the grid needs it.

    @property
    def lane(self) -> Value:
        return Value(self._lanes)

    @property
    def plane(self) -> Value:
        """The warp's index in its block."""
        return Value(self._chunk.spread(self._chunk.threads // WARP_SIZE))

    @property
    def unit(self) -> Value:
        """The thread's flat index in its block."""
        return Value(self._chunk.spread(self._chunk.threads))

    @property
    def cube(self) -> Value:
        """The block's flat index in the grid."""
        return self._in_grid(1, np.int32(0))

    @property
    def index(self) -> Value:
        """The warp's flat index in the grid."""
        return self._in_grid(self._chunk.shape[1], self._chunk.threads // WARP_SIZE)

    @property
    def position(self) -> Value:
        """The thread's flat index in the grid."""
        return self._in_grid(self.block_dim.size, self._chunk.threads)

    def _in_grid(self, per_block: int, within: Any) -> Value:
        dtype = I32 if self.grid_dim.size * per_block <= 2**31 else I64
        return Value(self._chunk.spread((self._blocks * per_block + within).astype(dtype)))

    # Variables and memory.

    def full(self, value: Operand, dtype: Any = None) -> Value:
        """A new variable, to be assigned with `name[...] = ...` or `+=`."""
        initial = as_value(value, None if dtype is None else lane_type(dtype))
        return derived(initial.data, (initial,))

    def zeros(self, dtype: Any) -> Value:
        return self.full(0, dtype)

    def shared(self, shape: int | Sequence[int], dtype: Any, name: str | None = None) -> Pointer:
        """Allocates a shared array in each block, with undefined contents.

        Every call makes a new one, so avoid loops.
        """
        layout, limit = _dense(shape, dtype), self._chunk.target.shared_bytes
        self._shared_bytes += layout.nbytes
        if self._shared_bytes > limit:
            raise InvalidConfig(
                f"with {layout} the kernel has {self._shared_bytes:,} bytes of shared memory, but "
                f"{self._chunk.target.name} allows {limit:,} per block. Use smaller arrays, made outside any loop."
            )
        return Pointer(self._region(name, "shared", layout, self._chunk.shape[0]))

    def dynamic_shared(self, dtype: Any) -> Pointer:
        """The launch's `shared_bytes`: the same memory at every call."""
        return Pointer(self._dynamic_region, lane_type(dtype))

    @functools.cached_property
    def _dynamic_region(self) -> Region:
        layout = _dense(self._chunk.geometry.shared_bytes, np.uint8)
        return self._region("dynamic_shared", "shared", layout, self._chunk.shape[0])

    def local(self, shape: int | Sequence[int], dtype: Any, name: str | None = None) -> Pointer:
        """Allocates a local array in each lane. If all lanes use the same indices, a list of values is simpler."""
        layout = _dense(shape, dtype)
        self._local_bytes += layout.nbytes
        if self._local_bytes > LOCAL_BYTES:
            raise InvalidConfig(
                f"with {layout} a lane has {self._local_bytes:,} bytes of local arrays, but the emulator allows "
                f"{LOCAL_BYTES:,}. Use smaller arrays, made outside any loop."
            )
        return Pointer(self._region(name, "local", layout, self._lanes.size))

    def _region(self, name: str | None, space: Space, layout: Layout, copies: int) -> Region:
        region = Region.fresh(name or f"{space}_{len(self._arrays) + 1}", space, layout, copies)
        self._arrays.append(region)
        region.unnamed = not name
        if self._chunk.watcher:
            self._chunk.watcher.add(region)
        return region

    # Divergence.

    def where(self, condition: Operand) -> control.Branch:
        """`with w.where(condition):` is CUDA's `if`. Its body always runs, with the other lanes masked off."""
        _require_with("where")
        flow = current_flow()
        return control.Branch(flow, decide(flow, condition))

    def otherwise(self) -> control.Branch:
        """The `else` of the `where` block just before it."""
        _require_with("otherwise")
        return control.otherwise(current_flow())

    def while_(self, condition: Callable[[], Operand]) -> Iterable[None]:
        """`for _ in w.while_(lambda: condition):` goes on until the condition has failed in every lane."""
        if not callable(condition):
            raise TypeError("w.while_ tests its condition before each round, so pass `lambda: condition`.")
        return control.While(condition)

    def range(self, start: Operand, stop: Operand | None = None, step: Operand = 1) -> Iterator[Value]:
        """Like Python's `range`, with bounds that may differ between lanes. The counter never wraps around."""
        require_maskable(sys._getframe(1))
        flow = current_flow()
        bounds = [as_value(bound) for bound in ((0, start, step) if stop is None else (start, stop, step))]
        dtype = common_type(I32, *(bound.dtype for bound in bounds))
        if dtype in FLOATS or decide(flow, bounds[2] == 0).any():
            raise ValueError("w.range takes integers, and a step that is not zero.")
        if dtype in (I64, U64) and any(decide(flow, abs(bound.astype(F64)) >= 2**62).any() for bound in bounds):
            raise ValueError("w.range takes bounds and steps below 2**62. Use w.while_ for larger ones.")
        counter, end, stride = (bound.astype(I64) for bound in bounds)

        def advance() -> None:
            counter[...] = counter + stride

        for _ in control.rounds(lambda: select(stride > 0, counter < end, counter > end), advance):
            yield counter.astype(dtype)

    def break_(self) -> None:
        """The active lanes leave the innermost `w.range` or `w.while_`."""
        control.leave_loop(current_flow(), for_good=True)

    def continue_(self) -> None:
        control.leave_loop(current_flow(), for_good=False)

    def exit(self) -> None:
        """The active lanes return from the kernel."""
        self._barriers.leave(flow := current_flow())
        control.leave_kernel(flow)

    def trap(self, reason: str = "the kernel trapped") -> None:
        """`__trap`, or a failed `assert`: raises a fault if any lane is active."""
        if (flow := current_flow()).count:
            raise self._chunk.fault("trap", f"{reason}.", flow.active.argmax())

    # Within a warp. The active lanes take part, as if the member mask named exactly those.

    def shuffle(self, value: Operand, source: Operand, width: int = WARP_SIZE) -> Value:
        return self._shuffle("idx", value, source, width)

    def shuffle_up(self, value: Operand, delta: Operand, width: int = WARP_SIZE) -> Value:
        return self._shuffle("up", value, delta, width)

    def shuffle_down(self, value: Operand, delta: Operand, width: int = WARP_SIZE) -> Value:
        return self._shuffle("down", value, delta, width)

    def shuffle_xor(self, value: Operand, mask: Operand, width: int = WARP_SIZE) -> Value:
        return self._shuffle("bfly", value, mask, width)

    def _shuffle(self, mode: ShuffleMode, value: Operand, operand: Operand, width: int) -> Value:
        if (width := operator.index(width)) < 1 or WARP_SIZE % width:
            raise ValueError(f"a shuffle's width must be 1, 2, 4, 8, 16 or 32, not {width}.")
        flow, chunk, sent, b = current_flow(), self._chunk, as_value(value), as_value(operand, I32)
        source = shuffle_source(mode).on_arrays(self._lanes, b.data, np.int32(shuffle_control(mode, width)))
        flat = self._warp_starts + np.where(source < 0, self._lanes, source)
        data = chunk.spread(sent.data).take(flat)
        undefined = None if sent.undefined is None else sent.undefined.take(flat)
        if not flow.whole:
            absent = ~flow.active.take(flat)
            data[absent] = 0  # as the GPU does
            undefined = None if undefined is None else undefined * ~absent
            undefined = union(undefined, chunk.mark(absent & flow.active, m.ABSENT))
        if chunk.watcher:
            chunk.watcher.trace("shuffle", flow.active, flat % WARP_SIZE)
        return derived(data, (b,), undefined)

    @functools.cached_property
    def _warp_starts(self) -> NDArray:
        return np.arange(self._lanes.size).reshape(self._chunk.shape) - self._lanes

    def ballot(self, condition: Operand) -> Value:
        """A u32 with a bit for each active lane of the warp in which the condition holds."""
        flow, vote = current_flow(), as_value(condition, BOOL)
        bits = np.packbits(flow.active & vote.data, axis=2, bitorder="little").view("<u4")
        undefined = None if vote.undefined is None else (vote.undefined * flow.active).max(axis=2, keepdims=True)
        return derived(self._chunk.spread(bits), (), None if undefined is None else self._chunk.spread(undefined))

    def active_mask(self) -> Value:
        return self.ballot(True)

    def any(self, condition: Operand) -> Value:
        return self.ballot(condition) != 0

    def all(self, condition: Operand) -> Value:
        return self.ballot(condition) == self.active_mask()

    def sync_plane(self) -> None:
        """`__syncwarp`. Lanes are in lockstep here, so it changes no result; a GPU needs it all the same."""
        if watcher := self._chunk.watcher:
            watcher.sync_lanes(active := current_flow().active, self._chunk.live)
            watcher.count(active)
            watcher.trace("syncwarp", active)

    def commit_copies(self) -> None:
        """Closes a group of this lane's `copy_async`s. A group may be empty."""
        self._chunk.copies.commit(current_flow().active)

    def wait_copies(self, groups_left: int = 0) -> None:
        """Waits until at most the newest `groups_left` of this lane's committed groups are in flight."""
        if (groups_left := operator.index(groups_left)) < 0:
            raise ValueError(f"groups_left must be 0 or more, not {groups_left}.")
        self._chunk.copies.wait(current_flow().active, groups_left)

    # Within a block.

    def sync(self, barrier: Operand = 0, units: int | None = None) -> None:
        """`__syncthreads`; with `units`, a named barrier that waits for that many threads."""
        count = None if units is None else operator.index(units)
        self._barriers.arrive(current_flow(), barrier, count, wait=True)

    def arrive(self, barrier: Operand, units: int) -> None:
        """Counts toward a named barrier without waiting for it."""
        self._barriers.arrive(current_flow(), barrier, operator.index(units), wait=False)

    def mbarrier(self, count: int) -> MBarrier:
        """Makes an initialised mbarrier in each block, whose phases take `count` arrivals. Call it outside loops."""
        self._mbarriers += 1
        return MBarrier(self._chunk, self._barriers, operator.index(count), self._mbarriers)

    def fence(self, scope: Literal["gpu", "block"] = "gpu") -> None:
        """Orders this lane's accesses, as `__threadfence` does.

        A thread that sees this lane's next atomic or volatile store also sees its earlier writes.
        """
        if scope not in ("gpu", "block"):
            raise ValueError(f"a fence's scope is 'gpu' or 'block', not {scope!r}.")
        if watcher := self._chunk.watcher:
            active, reach = current_flow().active, "gpu" if scope == "gpu" else "cta"
            rows = m.releasing_rows(reach) | m.acquiring_rows(reach)
            watcher.event(active.any(axis=2), m.FENCE, rows, lane_masks(active))

    def roles(self, *functions: Callable[["Warp"], object], by: Operand) -> None:
        """Each lane runs `functions[by](w)`. The functions take turns at barriers and in `while_` loops."""
        flow, choice = current_flow(), as_value(by, I32)
        lanes = [decide(flow, choice == number) for number in range(len(functions))]
        roles = [(functools.partial(function, self), on) for function, on in zip(functions, lanes, strict=True)]
        self._barriers.run_roles(flow, roles)


def _require_with(method: str) -> None:
    if drops_result(sys._getframe(2)):
        raise TypeError(f"w.{method}(...) masks nothing by itself. Write `with w.{method}(...):` before a block.")


def _dense(shape: int | Sequence[int], dtype: Any) -> Layout:
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise TypeError(f"an array takes a shape of integers and then a type, not {shape!r} and {dtype!r}.") from None
    if min(extents, default=0) < 0:
        raise ValueError(f"an array cannot have the shape {extents}.")
    return Layout.dense(extents, lane_type(dtype))
