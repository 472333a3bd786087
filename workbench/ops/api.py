"""The public calls of the shipped operations, and their plans."""

from collections.abc import Iterable, Sequence
from typing import Any

from workbench.core.launch import Launch
from workbench.core.layouts import Layout, Scalar
from workbench.core.targets import Target
from workbench.core.tracebacks import SELF_EXPLANATORY, hide_frames, hiding_frames
from workbench.emulator.sanitizer.watch import Check
from workbench.emulator.timing.card import Card, as_card
from workbench.ops import eager
from workbench.ops.calls import estimate_call, inspect_call
from workbench.ops.eager import target_for
from workbench.ops.gemv import GemvAlgorithm, GemvBlueprint
from workbench.ops.matmul.algorithms import ALGORITHMS, explain, request_for, select
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.launches import Matmul
from workbench.ops.operands import INPUTS, as_output, gemv_inputs, matmul_inputs, powi_inputs
from workbench.ops.powi import PowiBlueprint
from workbench.ops.problem import Operation, input_names, schedule_call
from workbench.ops.replays import InFull, Replay, Replays
from workbench.ops.scaled import Scaled, ScalesLayout, flattened, untracked
from workbench.runtime.arrays import is_intercepted
from workbench.runtime.arrays.base import Array
from workbench.runtime.backends import Backend, choose_backend
from workbench.runtime.estimates import Estimate
from workbench.runtime.graph_breaks import is_compiling, outside_graphs
from workbench.runtime.options import Extents, Options
from workbench.runtime.runs import Run

_replays = Replays()  # Its callers hide frames themselves, since a decorator would add to the time of a replay.


class Plan:
    """An operation with its choices made. It gives the same bits on every backend, however its arrays are strided."""

    def __init__(
        self, blueprint: Any, inputs: Sequence[Layout], target: Target, bias: Any = None, why: str = ""
    ) -> None:
        self.blueprint = blueprint
        self.operation: Operation = Matmul(blueprint) if isinstance(blueprint, Blueprint) else blueprint
        self.inputs = tuple(inputs)
        self.target = target
        self.bias = bias
        self._more = () if bias is None else (bias,)
        self.why = why  # How a matmul's blueprint was chosen.
        self.result = self.operation.result(*inputs)
        self.schedule = schedule_call(self.operation, target, (*inputs, self.result), overlap=False)
        self._replays = Replays()

    @property
    def launches(self) -> list[Launch]:
        """What a GPU runs for the arrays that were planned for, and a new output."""
        return self.schedule.launches

    def __call__(
        self, a: Any, b: Any, out: Any = None, backend: Backend | None = None, check: Check = False, *, bias: Any = None
    ) -> Any:
        """`bias` takes the place of the one that a matmul was planned with."""
        if is_compiling():
            return _call_plan(self, a, b, out, backend, check, bias=bias)
        latest, more = self._replays.latest, self._more if bias is None else (bias,)
        if (
            latest
            and backend in (None, "gpu")
            and latest[0](a, b, out, more)
            and (result := latest[1](a, b, out, more)) is not None
        ):
            return result
        try:
            return self._replays.call(backend, a, b, out, more, self._call_in_full, check)
        except SELF_EXPLANATORY as error:
            hide_frames(error)
            raise

    @hiding_frames
    @outside_graphs
    def inspect(
        self,
        a: Any,
        b: Any,
        backend: Backend | None = None,
        count: bool = True,
        trace: bool | Iterable[Extents] = True,
        blocks: Iterable[Extents] | None = None,
        check: Check = False,
        out: Any = None,
    ) -> list[Run]:
        """A run of each launch on a CPU backend, `spec` by default. The result is dropped, unless there is an `out`.

        `blocks`, and a list as `trace`, name blocks of each launch whose grid has them.
        """
        options = Options(choose_backend(backend, None), check, count=count, trace=trace, blocks=blocks)
        given = None if out is None else as_output(out)
        return inspect_call(self.operation, self.target, self._operands(a, b, *self._more), given, options)

    @hiding_frames
    @outside_graphs
    def estimate(
        self, a: Any = None, b: Any = None, *, target: Card | Target | str | None = None, warm: bool = False
    ) -> Estimate:
        """Predicts the time of all its launches, on its own target by default. It needs no GPU.

        a, b: needed only if their values decide the work, as powi's exponents do. Without them, all values are 0.
        warm: the data starts in L2 if it fits there. By default it starts in DRAM.
        """
        if (a is None) != (b is None):
            raise TypeError("a plan is estimated with both of its operands, or with neither.")
        inputs = None if a is None else self._operands(a, b, *self._more)
        return estimate_call(self.operation, as_card(target or self.target), self.inputs, inputs, warm=bool(warm))

    def _call_in_full(
        self, a: Any, b: Any, out: Any, more: tuple[Any, ...], backend: Backend | None, check: Check
    ) -> tuple[Any, Replay | None]:
        given = a, b, *more
        if is_intercepted(*flattened(*given), out):
            from workbench.ops import torch_ops

            self._operands(*map(torch_ops.stand_in, given))
            return torch_ops.call_planned(self.blueprint, given, out, backend, check), None
        return eager.run(self.operation, self.target, given, self._operands(*given), out, backend, check)

    def _operands(self, *given: Any) -> list[Array]:
        names = input_names(self.operation.inputs, self.inputs)
        if (len(given) > 2) != ("bias" in names):
            raise TypeError(f"the plan was made with{'out' * (len(given) > 2)} a bias. Make a plan for this call.")
        inputs = INPUTS[self.operation.operation](*given)
        if (made_for := _scaling(self.inputs)) != (now := _scaling(array.layout for array in inputs)):
            raise TypeError(f"this call has {now}, but the plan was made for {made_for}. Make a plan for these arrays.")
        for name, planned, array in zip(names, self.inputs, inputs, strict=True):
            layout = array.layout
            if isinstance(planned, Scalar) and isinstance(layout, Scalar):
                continue
            if layout.dtype != planned.dtype or layout.shape != planned.shape:
                error = ValueError if layout.dtype == planned.dtype else TypeError
                raise error(f"{name} is {layout}, but the plan was made for {planned}. Make a plan for these arrays.")
        return inputs

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.blueprint, self.inputs, self.target, self.bias, self.why)  # Replays stay in this process.

    def __repr__(self) -> str:
        names = input_names(self.operation.inputs, self.inputs)
        operands = ", ".join(f"{name}: {layout}" for name, layout in zip(names, self.inputs, strict=True))
        lines = [f"{self.operation.operation}({operands}) -> {self.result}, on {self.target.name}", f"{self.blueprint}"]
        lines += [f"why: {self.why}"] * bool(self.why)
        lines += [f"scratch: {layout}" for layout in self.schedule.scratch]
        lines += [f"launch {number}: {launch}" for number, launch in enumerate(self.launches, 1)]
        return "\n  ".join(lines)


def _scaling(layouts: Iterable[Layout]) -> str:
    scaled = (f"{x.of} scaled {x.form}" for x in layouts if isinstance(x, ScalesLayout))
    return " and ".join(scaled) or "no scales"


def matmul(
    a: Any,
    b: Any,
    *,
    algorithm: str = "auto",
    blueprint: Blueprint | None = None,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    tf32: bool = False,
    backend: Backend | None = None,
    check: Check = False,
) -> Any:
    """`a @ b + bias` for floats, integers and `Scaled` operands; shapes and promotion as in `numpy.matmul`.

    algorithm: one of `algorithms()`, or "auto". It picks a blueprint, unless you give one.
    bias: broadcasts to the result. The sums start from it, so it is rounded with them.
    out_dtype: the result's type, to which the sums are rounded once. Integers wrap.
    batch_invariant: the bits of a row must not depend on the other rows, their number or their strides.
    tf32: lets tensor cores take f32 operands, rounded to 10 bits of fraction.
    check: run the sanitizer, on a CPU backend. It is True, False or "strict".
    """
    options = (algorithm, blueprint, out_dtype, batch_invariant, tf32, backend)
    more = () if bias is None else (bias,)
    if is_compiling():
        return _in_graph("matmul", a, b, out, more, options, check)
    try:
        return _replays.call(options, a, b, out, more, _matmul, check)
    except SELF_EXPLANATORY as error:
        hide_frames(error)
        raise


def algorithms() -> tuple[str, ...]:
    """The named algorithms of `matmul`, from the plainest on."""
    return tuple(name for name in ALGORITHMS if name != "auto")


def gemv_ordered(
    x: Any,
    w: Any,
    *,
    width: int | None = None,
    warps: int | None = None,
    algorithm: GemvAlgorithm | None = None,
    out: Any = None,
    backend: Backend | None = None,
    check: Check = False,
) -> Any:
    """`x @ w` in a fixed order, for f16, bf16 or f32; shapes as in `numpy.matmul`, so `w` is (K, N).

    Each output is `width` chains of f32 fma, where chain c takes k = c, c + width, ...; they add up from c = 0.
    Nothing else affects its bits: not the other rows, the strides, `warps`, `algorithm` or the backend.

    width: 1, 2, 4, 8, 16 or 32. The default is the largest of 8, 4, 2 and 1 that divides K, and 1 for f32.
    warps: 4, 8 or 16 runs the plain kernel, a lane per chain, with that many warps in a block.
    algorithm: "staged" (tuned; the default), "warp" (the plain kernel) or "naive" (a thread per output).
    check: run the sanitizer, on a CPU backend. It is True, False or "strict".
    """
    options = (width, warps, algorithm, backend)
    if is_compiling():
        return _in_graph("gemv_ordered", x, w, out, (), options, check)
    try:
        return _replays.call(options, x, w, out, (), _gemv, check)
    except SELF_EXPLANATORY as error:
        hide_frames(error)
        raise


def powi(
    x: Any,
    exponent: Any,
    *,
    precise: bool = True,
    out: Any = None,
    backend: Backend | None = None,
    check: Check = False,
) -> Any:
    """`x ** exponent` for an f16, bf16, f32 or f64 base and integer exponents of up to 64 bits, broadcast together.

    precise: within 1 ULP for every exponent. False multiplies in f32 (f64 for f64), so errors grow with the exponent.
    out: may be `x` itself.
    check: run the sanitizer, on a CPU backend. It is True, False or "strict".
    """
    options = ("powi", precise, backend)
    if is_compiling():
        return _in_graph("powi", x, exponent, out, (), options, check)
    try:
        return _replays.call(options, x, exponent, out, (), _powi, check)
    except SELF_EXPLANATORY as error:
        hide_frames(error)
        raise


@hiding_frames
@outside_graphs
def plan_matmul(
    a: Any,
    b: Any,
    *,
    algorithm: str = "auto",
    blueprint: Blueprint | None = None,
    bias: Any = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    tf32: bool = False,
    target: Target | str | None = None,
) -> Plan:
    """The plan of `matmul`. The default target is the arrays' GPU, or an H100 for host arrays."""
    inputs = matmul_inputs(*_untracked(a, b, bias))
    layouts, target = [array.layout for array in inputs], target_for(inputs, Matmul.inputs, target)
    chosen = select(layouts, target, algorithm, blueprint, out_dtype, batch_invariant, tf32)
    request = request_for(layouts, target, chosen.out_dtype, batch_invariant, tf32)
    return Plan(chosen, layouts, target, bias, explain(chosen, None if blueprint else algorithm, request))


@hiding_frames
@outside_graphs
def plan_gemv(
    x: Any,
    w: Any,
    *,
    width: int | None = None,
    warps: int | None = None,
    algorithm: GemvAlgorithm | None = None,
    blueprint: GemvBlueprint | None = None,
    target: Target | str | None = None,
) -> Plan:
    """The plan of `gemv_ordered`. The default target is the arrays' GPU, or an H100 for host arrays."""
    if not isinstance(blueprint, GemvBlueprint | None):
        raise TypeError(f"blueprint is a {type(blueprint).__name__}. Pass a wb.GemvBlueprint, such as plan.blueprint.")
    if blueprint is not None and (width, warps, algorithm) != (None, None, None):
        raise TypeError("a blueprint already says which width, warps and algorithm to use. Pass one or the other.")
    inputs = gemv_inputs(*_untracked(x, w))
    return _plan(
        blueprint or GemvBlueprint.choose(inputs[0].layout, inputs[1].layout, width, warps, algorithm), inputs, target
    )


@hiding_frames
@outside_graphs
def plan_powi(x: Any, exponent: Any, *, precise: bool = True, target: Target | str | None = None) -> Plan:
    """The plan of `powi`. One made for a scalar exponent takes any other scalar."""
    return _plan(PowiBlueprint(bool(precise)), powi_inputs(*_untracked(x, exponent)), target)


def _untracked(*operands: Any) -> list[Any]:
    """Detaches tensors from autograd. Planning reads no values, so no gradient is lost."""
    return [
        Scaled.of(untracked(x.values), untracked(x.scales), x.form) if isinstance(x, Scaled) else untracked(x)
        for x in operands
    ]


def _plan(blueprint: Operation, inputs: Sequence[Array], target: Target | str | None) -> Plan:
    return Plan(blueprint, [array.layout for array in inputs], target_for(inputs, blueprint.inputs, target))


_call_plan = outside_graphs(Plan.__call__)


def _in_full(name: str) -> InFull:
    """The path of a call that is not replayed: through torch's dispatcher if torch must see it, and else eager."""

    @outside_graphs
    def call(a: Any, b: Any, out: Any, more: tuple[Any, ...], options: Any, check: Check) -> tuple[Any, Replay | None]:
        if is_intercepted(*flattened(a, b, *more), out):
            from workbench.ops import torch_ops

            return torch_ops.call(name, torch_ops.as_tensors(name, (a, b, *more)), out, options, check), None
        run: InFull = getattr(eager, name)
        return run(a, b, out, more, options, check)

    return call


_IN_FULL = {name: _in_full(name) for name in INPUTS}
_matmul, _gemv, _powi = _IN_FULL.values()


def _in_graph(name: str, a: Any, b: Any, out: Any, more: tuple[Any, ...], options: Any, check: Check) -> Any:
    """Under torch.compile, a call on tensors is a custom op, and any other is a graph break."""
    from workbench.ops import torch_ops

    if torch_ops.are_tensors(name, (a, b, *more)) and (out is None or torch_ops.are_tensors("out", (out,))):
        return torch_ops.call(name, (a, b, *more), out, options, check)
    return _IN_FULL[name](a, b, out, more, options, check)[0]
