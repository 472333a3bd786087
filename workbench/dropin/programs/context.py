"""All that the CUDA runtime remembers for one program."""

import collections
import functools
import itertools
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from workbench.core.launch import Geometry
from workbench.dropin.ledger import Ledger
from workbench.dropin.programs.graphs import Action, Captures, Executable, Graph, Position
from workbench.dropin.programs.images import Stack, is_users
from workbench.dropin.programs.linker import Splitter
from workbench.dropin.programs.memory import Memory
from workbench.dropin.programs.replays import Replays
from workbench.dropin.programs.status import Failure, Status, require
from workbench.dropin.timeline import Clock, Stream, Timeline
from workbench.runtime.code import Code, Module

_CURE = "Order the two streams with cudaEventRecord and cudaStreamWaitEvent, or wait for the first on the host."
_SPLIT_ABOVE = 2**22  # characters of PTX
_PER_THREAD = 2
_DEFAULT_STREAMS = (0, 1, _PER_THREAD)  # the null stream, cudaStreamLegacy and cudaStreamPerThread


class Unit:
    """The device code of one source file, or of all that -rdc links. It is not parsed until the program uses it."""

    def __init__(self, ptx: str) -> None:
        self._ptx = ptx
        self.has_managed = False  # The host points to some of its variables, so a reset must not load it afresh.

    @functools.cached_property
    def module(self) -> Module:
        return _with_sources(self._ptx)

    @functools.cached_property
    def _splitter(self) -> Splitter:
        return Splitter(self._ptx)

    def module_for(self, kernel: str) -> Module:
        alone = len(self._ptx) > _SPLIT_ABOVE and self._splitter.alone(kernel)
        return _with_sources(alone) if alone else self.module


def _with_sources(ptx: str) -> Module:
    module = Module(ptx)
    files = (Path(file).resolve() for file in module.syntax.files.values() if is_users(file))
    module.texts = {str(file): file.read_text("utf-8", "replace") for file in files}
    return module


@dataclass(eq=False)
class Function:
    """A kernel, with what cudaFuncSetAttribute has allowed it."""

    unit: Unit
    symbol: str
    most_dynamic_shared: int | None = None
    allows_large_clusters: bool = False

    @functools.cached_property
    def code(self) -> Code:
        return Code(self.unit.module_for(self.symbol), self.symbol)


@dataclass
class Event:
    is_timed: bool
    recorded: float | None = None  # in seconds
    clock: Clock = field(default_factory=dict)
    captured: Position | None = None  # if it was last recorded in a capture


@dataclass
class BlasHandle:
    math_mode: int = 0
    stream: int = 0
    has_scalars_on_device: bool = False


@dataclass
class Generator:
    """One of cuRAND's."""

    stream: Stream | None  # None if it generates for the host


@dataclass
class HostThread:
    last_error: Failure | None = None
    configurations: list[tuple[Geometry, int]] = field(default_factory=list)  # from <<<...>>>, with their streams


class Context:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.target, self.memory = ledger, ledger.settings.target, Memory()
        self.units: list[Unit] = []
        self.unlinked: dict[int, str] = {}  # the PTX of each file that -rdc compiled, by its callback
        self.functions: dict[int, Function] = {}  # by the address of the host function that stands for each
        self.variables: dict[int, tuple[Unit, str]] = {}  # by the address of the host variable that stands for each
        self.timeline = Timeline(_CURE)
        self.streams = self._default_streams()
        self.events: dict[int, Event] = {}
        self.blas: dict[int, BlasHandle] = {}
        self.descriptors: dict[int, dict[int, int]] = {}  # cuBLASLt's, each with its attributes
        self.generators: dict[int, Generator] = {}
        self.captures = Captures(self.timeline.legacy)
        self.graphs: dict[int, Graph] = {}
        self.executables: dict[int, Executable] = {}
        self.handles = itertools.count(0x1000, 16)  # None is given out twice, so a destroyed one stays invalid.
        self.limits: dict[int, int] = {}
        self.sticky_error = Status.SUCCESS  # After a kernel's fault, every call fails with this.
        self.replays = Replays()
        self.encode_tensor_map = 0  # the address of the stub for cuTensorMapEncodeTiled
        self.stack: Stack = ()  # of the call that is being served
        self.is_per_thread = False  # whether that call's file was compiled with a default stream for each thread
        # A threading.local would not do: Python forgets a thread of the program's each time that a call returns.
        self._threads = collections.defaultdict[int, HostThread](HostThread)

    def _default_streams(self) -> dict[int, Stream]:
        return dict(zip(_DEFAULT_STREAMS, (self.timeline.legacy, self.timeline.legacy, Stream()), strict=True))

    @property
    def thread(self) -> HostThread:
        return self._threads[threading.get_native_id()]

    @property
    def has_concurrency(self) -> bool:
        """Whether another stream or the host could write what a kernel reads. Only then are its reads recorded."""
        is_shared = any(allocation.kind in ("pinned", "managed") for allocation in self.memory.live.values())
        return is_shared or bool(self.executables) or len(self.streams) > len(_DEFAULT_STREAMS)

    def function(self, address: int) -> Function:
        require(address in self.functions, Status.INVALID_DEVICE_FUNCTION)
        return self.functions[address]

    def stream(self, handle: int) -> Stream:
        require(handle in self.streams, Status.INVALID_RESOURCE_HANDLE)
        return self.streams[handle or _PER_THREAD * self.is_per_thread]

    def issue(self, stream: Stream, action: Action) -> None:
        """Carries work out, or records it if the stream is being captured."""
        if position := self.captures.position(stream):
            node = self.add_node(position.capture.graph, action, position.nodes)
            self.captures.positions[stream] = position._replace(nodes=frozenset([node]))
        else:
            action(stream)

    def add_node(self, graph: Graph, action: Action, dependencies: Iterable[int]) -> int:
        graph.add(node := next(self.handles), self.from_here(action), dependencies)
        return node

    def from_here(self, action: Action) -> Action:
        """Makes a report of the action show the lines of this call, ahead of those that launch its graph."""
        stack = self.stack

        def run(stream: Stream) -> None:
            launching, self.stack = self.stack, (*stack, *self.stack)
            action(stream)
            self.stack = launching

        return run

    def event(self, handle: int) -> Event:
        require(handle in self.events, Status.INVALID_RESOURCE_HANDLE)
        return self.events[handle]

    def destroy_stream(self, handle: int) -> None:
        require(handle in self.streams and handle not in _DEFAULT_STREAMS, Status.INVALID_RESOURCE_HANDLE)
        del self.streams[handle]

    def reset(self) -> None:
        self.timeline.wait_for_all()
        for allocation in list(self.memory.live.values()):
            if allocation.kind in ("device", "managed", "pinned"):
                self.memory.free(allocation, self.stack)
            elif allocation.kind != "argument":
                self.memory.remove(allocation)
        for unit in self.units:
            if not unit.has_managed:
                vars(unit).pop("module", None)
        self.functions = {address: Function(x.unit, x.symbol) for address, x in self.functions.items()}
        self.streams, self.events, self.limits = self._default_streams(), {}, {}
        self.captures, self.graphs, self.executables = Captures(self.timeline.legacy), {}, {}
        self.sticky_error = Status.SUCCESS
