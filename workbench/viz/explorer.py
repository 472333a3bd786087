"""The tiling explorer: ipywidgets over a matmul's plan. It needs no network and opens no port."""

import ast
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ipywidgets as widgets
import numpy as np

from workbench.core.checks import integer, name_of, require_choice
from workbench.core.dtypes import FLOATS, INTEGERS, short_name
from workbench.core.errors import CompileError, InvalidConfig, KernelFault, Unavailable
from workbench.core.layouts import Layout
from workbench.core.targets import TARGETS, Target, as_target
from workbench.ops.api import Plan
from workbench.ops.matmul.algorithms import ALGORITHMS, select
from workbench.ops.matmul.blueprint import FIELDS_READ, Blueprint, choices_of
from workbench.viz import markup, review, style
from workbench.viz.first_block import SIDES, trace_cube

CUSTOM = "custom"
_TYPES = {short_name(dtype): dtype for dtype in FLOATS} | {dtype.name: dtype for dtype in INTEGERS}
_LAYOUTS = ("NN", "NT", "TN", "TT")
_FOREMOST = (
    *("tile", "tile_size", "partition", "stage", "schedule", "stages"),
    *("lhs_loader", "rhs_loader", "lhs_swizzle", "rhs_swizzle", "global_order", "global_order_width"),
)
_REFUSALS = (ValueError, TypeError, Unavailable, KernelFault, CompileError)


def _row(controls: Iterable[Any]) -> Any:
    return widgets.HBox(list(controls), layout={"flex_flow": "row wrap"})


def _labelled(name: str, control: Any) -> Any:
    control.description, control.layout.width, control.style.description_width = name, "265px", "130px"
    control.add_class(f"wb-{name}")
    return control


def _menu(options: Iterable[Any], value: Any) -> Any:
    """A dropdown. Its items are strings, because ipywidgets would take the option None to mean "nothing chosen"."""
    return widgets.Dropdown(options=list(dict.fromkeys(map(name_of, (*options, value)))), value=name_of(value))


class Explorer:
    """The widget that `wb.explore` returns. `plan`, `blueprint` and `code` describe the last valid choice."""

    def __init__(self, problem: dict[str, Any], blueprint: Blueprint | None, target: Target) -> None:
        self._targets = {known.name: known for known in (*TARGETS, target)}
        self._choices = {field.name: choices_of(field.name) for field in dataclasses.fields(Blueprint)}
        self._own = {name_of(value): value for value in vars(blueprint or Blueprint()).values() if callable(value)}
        self._busy, self._problem = False, [*problem, "target"]
        menus = {"dtype": _TYPES, "layouts": _LAYOUTS, "algorithm": (*ALGORITHMS, CUSTOM)}
        controls = {
            name: _menu(menus[name], value) if name in menus else widgets.IntText(value)
            for name, value in problem.items()
        }
        controls["target"] = _menu(self._targets, target.name)
        for name, value in vars(blueprint or Blueprint()).items():
            choices = self._choices[name]
            controls[name] = _menu(choices, value) if choices else widgets.Text(name_of(value), continuous_update=False)
        controls["operand"], controls["step"] = _menu(SIDES, "lhs"), widgets.IntSlider(continuous_update=False)
        self.controls = {name: _labelled(name, control) for name, control in controls.items()}
        self.view, self.verdict = widgets.HTML().add_class("wb-view"), widgets.HTML().add_class("wb-verdict")
        self._redraw()
        for name, control in controls.items():
            control.observe(functools.partial(self._changed, name), "value")

        rest = _row(controls[name] for name in self._choices if name not in _FOREMOST)
        buttons = [self._button("Check", self.check), self._button("Time on the GPU", self.time)]
        self.widget = widgets.VBox(
            [
                _row(controls[name] for name in (*self._problem, *_FOREMOST)),
                widgets.Accordion([rest], titles=["the blueprint's other fields"]),
                _row([controls["operand"], controls["step"], *buttons]),
                self.verdict,
                self.view,
            ]
        )

    @property
    def blueprint(self) -> Blueprint:
        blueprint: Blueprint = self.plan.blueprint
        return blueprint

    @property
    def code(self) -> str:
        return f"blueprint = wb.{self.blueprint!r}"

    def set(self, **values: Any) -> None:
        """Moves controls as a user would, and redraws once. Changing a blueprint's field makes the algorithm custom."""
        for name in values:
            require_choice("control", name, tuple(self.controls))
        self._move(({"algorithm": CUSTOM} if values.keys() & self._choices.keys() else {}) | values)
        self.verdict.value = ""
        try:
            self._redraw()
        except _REFUSALS as error:
            self.view.value = markup.notice("This choice does not work", error, style.RED)

    def check(self) -> str:
        """Runs a cut-down problem on every available backend, with the sanitizer, and compares it with float64."""
        return review.check(self._planned())

    def time(self) -> str:
        """Times the whole problem on the GPU, beside cuBLAS."""
        return review.time(self._planned())

    def _changed(self, name: str, change: Any) -> None:
        if not self._busy:
            self.set(**{name: change.new})

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        """Suppresses redrawing while the explorer moves its own controls."""
        self._busy = True
        try:
            yield
        finally:
            self._busy = False

    def _move(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if options := getattr(self.controls[name], "options", None):
                require_choice(name, name_of(value), options)
        with self._unobserved():
            for name, value in values.items():
                control = self.controls[name]
                control.value = name_of(value) if isinstance(control.value, str) else integer(name, value)
        offered = self._offered
        for name in self._choices:
            self.controls[name].layout.display = None if name in offered else "none"

    @property
    def _offered(self) -> list[str]:
        """The fields that the chosen schedule reads. The other fields' controls are hidden, and play no part."""
        return [name for name in self._choices if name in FIELDS_READ[self.controls["schedule"].value]]

    def _field(self, name: str) -> Any:
        text = self.controls[name].value.strip()
        try:
            return ast.literal_eval(text or "None")
        except (ValueError, TypeError, SyntaxError):
            return self._own.get(text, text)

    def _planned(self) -> Plan:
        m, n, k, dtype, layouts, algorithm, target = (self.controls[name].value for name in self._problem)
        if min(m, n, k) < 1:
            raise InvalidConfig(f"m, n and k are {m}, {n} and {k}, but each must be 1 or more.")
        inputs = [
            Layout.dense(shape, _TYPES[dtype], (1, 0) if stored == "T" else None)
            for shape, stored in zip(((m, k), (k, n)), layouts, strict=True)
        ]
        own = Blueprint(**{name: self._field(name) for name in self._offered}) if algorithm == CUSTOM else None
        where = self._targets[target]
        return Plan(select(inputs, where, "auto" if own else algorithm, own), inputs, where)

    def _redraw(self) -> None:
        self.plan = self._planned()
        self._move(vars(self.blueprint))
        with self._unobserved(), contextlib.suppress(Unavailable):  # the view says why
            self.controls["step"].max = max(trace_cube(self.plan).steps - 1, 0)
        self.view.value = self._html(hover=True)

    def _html(self, *, hover: bool) -> str:
        try:
            side, step = self.controls["operand"].value, self.controls["step"].value
            shown = markup.facts(review.numbers_of(self.plan).items())
            shown += review.pictures_of(self.plan, side, step, hover=hover)
        except Unavailable as reason:
            shown = markup.notice("This plan is valid, but cannot be traced", reason, style.ORANGE)
        return shown + markup.text(self.code)

    def _button(self, label: str, action: Callable[[], str]) -> Any:
        def clicked(_: object) -> None:
            self.verdict.value = markup.notice(label, "running", style.GREY)
            try:
                self.verdict.value = markup.notice(label, action(), style.GREEN)
            except (*_REFUSALS, AssertionError) as error:
                self.verdict.value = markup.notice(label, error, style.RED)

        (button := widgets.Button(description=label)).on_click(clicked)
        return button

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Adds static pictures for places where widgets do not run, such as a saved notebook."""
        still = {"text/html": self._html(hover=False), "text/plain": repr(self)}
        return dict(self.widget._repr_mimebundle_(**options)) | still

    def __repr__(self) -> str:
        return f"<explorer of {self.plan!r}>"


def explore(
    m: int = 4096,
    n: int = 4096,
    k: int = 4096,
    dtype: Any = "bf16",
    *,
    layouts: str = "NN",
    algorithm: str = "auto",
    blueprint: Blueprint | None = None,
    target: Target | str = "H100",
) -> Explorer:
    """An interactive view of an (m, k) @ (k, n) matmul, for a notebook. It needs no GPU, and allocates no operands.

    layouts: a letter each for a and b, where N is row-major and T is stored transposed.
    """
    if not (isinstance(dtype, str) and dtype in _TYPES):
        with contextlib.suppress(TypeError):
            dtype = {known: name for name, known in _TYPES.items()}.get(np.dtype(dtype), dtype)
    require_choice("dtype", dtype, tuple(_TYPES))
    require_choice("layouts", layouts, _LAYOUTS)
    problem: dict[str, Any] = {name: integer(name, extent) for name, extent in zip("mnk", (m, n, k), strict=True)}
    if blueprint is not None:
        # Raises if it is invalid.
        select([Layout.dense((1, 1), _TYPES[dtype])] * 2, as_target(target), algorithm, blueprint)
    problem |= {"dtype": dtype, "layouts": layouts, "algorithm": algorithm if blueprint is None else CUSTOM}
    return Explorer(problem, blueprint, as_target(target))
