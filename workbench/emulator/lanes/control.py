"""Divergence: branches, loops and exits, as masks over lanes that all run in lockstep."""

import ast
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from types import CodeType

from workbench.emulator.lanes.state import Flow, Loop, current_flow
from workbench.emulator.lanes.value import Operand, decide
from workbench.plan.dtypes import NDArray

MAX_ROUNDS = 2**20  # of one `while_` loop
_FIRST_SPIN_CHECK = 64


class Branch:
    def __init__(self, flow: Flow, lanes: NDArray) -> None:
        self._flow, self._lanes = flow, lanes

    def __enter__(self) -> bool:
        """Whether any lane takes the branch. If none does, skipping the body only saves time."""
        caller = sys._getframe(1)
        _refuse_python_jumps(caller.f_code, caller.f_lineno)
        self._before = self._flow.active
        self._flow.activate(self._lanes)
        return bool(self._flow.count)

    def __exit__(self, *_: object) -> None:
        self._flow.activate(self._before)
        self._flow.passed_over = (self._before, self._lanes)

    def __bool__(self) -> bool:
        raise TypeError("a branch is a context manager: write `with w.where(...):`, not `if w.where(...):`.")


def otherwise(flow: Flow) -> Branch:
    if flow.passed_over is None:
        raise TypeError("`with w.otherwise():` must come straight after a `with w.where(...):` block.")
    before, taken = flow.passed_over
    return Branch(flow, before & ~taken)


@functools.lru_cache(4096)
def _refuse_python_jumps(code: CodeType, line: int) -> None:
    """Python's return, break and continue would take every lane along, whatever the mask."""
    for node in ast.walk(_syntax_tree("".join(linecache.getlines(code.co_filename)))):
        if isinstance(node, ast.With) and node.lineno <= line < node.body[0].lineno + (node.lineno == line):
            for jump in _jumps(node.body, in_loop=False):
                name = type(jump).__name__.lower()
                cure = "w.exit(), or assign the result with [...]" if name == "return" else f"w.{name}_() in a w.range"
                raise TypeError(
                    f"`{name}` on line {jump.lineno} of {code.co_name} is inside a mask, but would act on all lanes. "
                    f"Use {cure}."
                )


@functools.lru_cache(16)
def _syntax_tree(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # a notebook cell with magics, say
        return ast.Pass()


def _jumps(nodes: list[ast.AST] | list[ast.stmt], *, in_loop: bool) -> Iterator[ast.stmt]:
    for node in nodes:
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not in_loop):
            yield node
        elif not isinstance(node, ast.FunctionDef | ast.expr):
            yield from _jumps([*ast.iter_child_nodes(node)], in_loop=in_loop or isinstance(node, ast.For | ast.While))


def rounds(condition: Callable[[], Operand], advance: Callable[[], None] | None = None) -> Iterator[None]:
    """Yields while any lane's condition holds, with the others masked off. A loop that advances is not watched."""
    flow = current_flow()
    entry, loop = flow.active, Loop()
    watch = None if advance else _Watch(flow)
    flow.loops.append(loop)
    try:
        while (staying := decide(flow, condition())).any():
            flow.activate(staying)
            yield
            _unpark(flow, loop.continued)
            loop.continued = None
            flow.activate(staying)
            if not flow.count:
                break
            if advance:
                advance()
            if watch:
                watch.after_round()
    finally:
        flow.loops.pop()
        _unpark(flow, _either(loop.broken, loop.continued))
        flow.activate(entry)
        if watch:
            watch.stop_taping()


class _Watch:
    """Ends a loop that cannot end by itself."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._round = self._reads = 0
        self._next_check = _FIRST_SPIN_CHECK
        self._tapes: list[list[int]] = []

    def after_round(self) -> None:
        flow, chunk = self._flow, self._flow.chunk
        self._round += 1
        if flow.pause:
            flow.pause(True)
        if len(self._tapes) == 2:
            if self._tapes[0] == self._tapes[1] and chunk.reads > self._reads:
                what = (
                    "this loop waits for memory that never changes. Spec cubes run in lockstep, so they cannot wait "
                    "for each other, and planes can only as w.roles(...)."
                )
                raise chunk.fault("deadlock", what, flow.active.argmax())
            self.stop_taping()
        elif self._tapes or (self._round >= self._next_check and chunk.tape is None):
            chunk.tape = [hash(flow.active.tobytes())]  # two rounds that make the same values will do so for ever
            self._tapes.append(chunk.tape)
            self._reads, self._next_check = chunk.reads, 2 * self._round
        if self._round >= MAX_ROUNDS:
            what = f"this loop has run {MAX_ROUNDS:,} rounds. If it does end, count it with w.range."
            raise chunk.fault("budget", what, flow.active.argmax())

    def stop_taping(self) -> None:
        if self._tapes:
            self._flow.chunk.tape = None
            self._tapes = []


def leave_loop(flow: Flow, *, for_good: bool) -> None:
    if not flow.loops:
        raise TypeError("w.break_() and w.continue_() need an enclosing w.range or w.while_ loop.")
    loop = flow.loops[-1]
    if for_good:
        loop.broken = _either(loop.broken, flow.active)
    else:
        loop.continued = _either(loop.continued, flow.active)
    _park(flow)


def leave_kernel(flow: Flow) -> None:
    flow.chunk.live = flow.chunk.live & ~flow.active
    _park(flow)


def _park(flow: Flow) -> None:
    if flow.count:
        flow.parked = _either(flow.parked, flow.active)
        flow.activate(flow.active)


def _unpark(flow: Flow, lanes: NDArray | None) -> None:
    if flow.parked is not None and lanes is not None:
        flow.parked = flow.parked & ~lanes


def _either(first: NDArray | None, second: NDArray | None) -> NDArray | None:
    return first if second is None else second if first is None else first | second
