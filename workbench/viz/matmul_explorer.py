"""`wb.explore`: a control for each choice in a matmul's plan."""

import contextlib
from typing import Any

import ipywidgets as widgets
import numpy as np

from workbench.core.checks import integer, name_of, require_choice
from workbench.core.dtypes import FLOATS, INTEGERS, short_name
from workbench.core.errors import InvalidConfig, Unavailable
from workbench.core.layouts import Layout
from workbench.core.targets import TARGETS, Target, as_target
from workbench.ops.api import Plan
from workbench.ops.matmul.algorithms import ALGORITHMS, select
from workbench.ops.matmul.blueprint import FIELDS_READ, Blueprint, choices_of
from workbench.ops.matmul.schedules import SCHEDULES
from workbench.runtime.kernel import Kernel
from workbench.viz import cures, markup, notes, review, style
from workbench.viz.cures import CUSTOM, FIELDS
from workbench.viz.explorer import Changes, Explorer, menu, row, spelled
from workbench.viz.first_block import SIDES, trace_cube
from workbench.viz.pages import Page

_TYPES = {short_name(dtype): dtype for dtype in FLOATS} | {dtype.name: dtype for dtype in INTEGERS}
_LAYOUTS = ("NN", "NT", "TN", "TT")
_PROBLEM = ("m", "n", "k", "dtype", "layouts", "algorithm", "target")
_FOREMOST = (
    *("tile", "tile_size", "partition", "stage", "schedule", "stages", "lhs_loader", "rhs_loader"),
    *("lhs_swizzle", "rhs_swizzle", "cube_count", "global_order", "global_order_width"),
)
_EXTENT = 4096


class MatmulExplorer(Explorer):
    """What `wb.explore` returns. `plan`, `blueprint` and `code` describe the last valid choice."""

    def __init__(self, problem: dict[str, Any], blueprint: Blueprint, target: Target) -> None:
        self._targets = {known.name: known for known in (*TARGETS, target)}
        self._own = {name_of(value): value for value in vars(blueprint).values() if callable(value)}
        menus = {"dtype": _TYPES, "layouts": _LAYOUTS, "algorithm": (*ALGORITHMS, CUSTOM)}
        controls = {name: menu(menus[name], x) if name in menus else widgets.IntText(x) for name, x in problem.items()}
        controls["target"] = menu(self._targets, target.name)
        for name, value in vars(blueprint).items():
            choices = choices_of(name)
            controls[name] = menu(choices, value) if choices else widgets.Text(name_of(value), continuous_update=False)
        controls["operand"], controls["step"] = menu(SIDES, "lhs"), widgets.IntSlider(continuous_update=False)
        super().__init__(controls)
        self._valid = vars(Blueprint())  # the last choice that had a plan
        rest = row(controls[name] for name in FIELDS if name not in _FOREMOST)
        actions = self._action("Check", self.check), self._action("Time on the GPU", self.time)
        self.widget = widgets.VBox(
            [
                row(controls[name] for name in (*_PROBLEM, *_FOREMOST)),
                widgets.Accordion([rest], titles=["the blueprint's other fields"]),
                row([controls["operand"], controls["step"], *actions]),
                self.verdict,
                self._buttons,
            ]
        )
        self._show(self._drawn(), self._offered(None))

    @property
    def blueprint(self) -> Blueprint:
        blueprint: Blueprint = self.plan.blueprint
        return blueprint

    @property
    def code(self) -> str:
        return f"blueprint = wb.{self.blueprint!r}"

    def set(self, **values: Any) -> None:
        """Moves controls as a user would, and draws once. Changing a blueprint's field makes the algorithm custom."""
        super().set(**cures.applied({}, values))

    def check(self) -> str:
        """Runs a cut-down problem on every available backend, with the sanitizer, and compares it with float64."""
        return review.check(self._planned(self._choice))

    def time(self) -> str:
        """Times the whole problem on the GPU, beside cuBLAS."""
        return review.time(self._planned(self._choice))

    @property
    def _choice(self) -> dict[str, Any]:
        fields = {name: cures.parsed(self.controls[name].value, self._own) for name in FIELDS}
        return {name: self.controls[name].value for name in _PROBLEM} | fields

    def _planned(self, choice: Changes) -> Plan:
        m, n, k, dtype, layouts, algorithm, target = (choice[name] for name in _PROBLEM)
        if min(m, n, k) < 1:
            raise InvalidConfig(f"m, n and k are {m}, {n} and {k}, but each must be 1 or more.")
        inputs = [
            Layout.dense(shape, _TYPES[dtype], (1, 0) if stored == "T" else None)
            for shape, stored in zip(((m, k), (k, n)), layouts, strict=True)
        ]
        read = FIELDS_READ[choice["schedule"]]
        own = Blueprint(**{name: choice[name] for name in FIELDS if name in read}) if algorithm == CUSTOM else None
        where = self._targets[target]
        return Plan(select(inputs, where, "auto" if own else algorithm, own), inputs, where)

    def _drawn(self) -> Page:
        choice, before = self._choice, self._valid
        plan = self.plan = self._planned(choice)
        self._move(vars(self.blueprint))
        self._valid, hidden = (
            self._choice,
            {*notes.idle_fields(self.blueprint), *SCHEDULES[plan.blueprint.schedule].fixed},
        )
        for name in FIELDS:
            self.controls[name].layout.display = "none" if name in hidden else None
        remarks = notes.on_everything(plan)
        if self._valid["algorithm"] == CUSTOM:
            unread = {name: choice[name] for name in FIELDS if choice[name] not in (before[name], self._valid[name])}
            remarks += [note for note in notes.on_idle_fields(self.blueprint, unread) if note not in remarks]
        text, code = f"<explorer of {plan!r}>", markup.text(self.code)
        try:
            with self._unobserved():
                self.controls["step"].max = max(trace_cube(plan).steps - 1, 0)
            self.controls["step"].layout.display = None if self.controls["step"].max else "none"
            facts = markup.facts([*review.numbers_of(plan).items(), *(("note", note) for note in remarks)])
            picture = review.picture_of(plan, self.controls["operand"].value, self.controls["step"].value)
        except Unavailable as reason:
            facts, picture = markup.notice("This plan is valid, but cannot be traced", reason, style.ORANGE), None
        return self._with_estimate(Page(text, facts + code, picture), plan.estimate)

    def _offered(self, refusal: Exception | None) -> dict[str, Changes]:
        if refusal is None:
            found = [changes for note in notes.on_order(self.plan) for changes in cures.named_in(note)]
            return {f"Set {spelled(changes)}": changes for changes in found}
        choice = self._choice
        found = cures.search(self._planned, choice, self._valid)
        undo = {name: value for name, value in self._valid.items() if value != choice[name]}
        return {f"Set {spelled(changes)}": changes for changes in found} | {"Undo": undo}


def explore(
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    dtype: Any = "bf16",
    *,
    layouts: str = "NN",
    algorithm: str | None = None,
    blueprint: Blueprint | None = None,
    target: Target | str = "H100",
) -> MatmulExplorer:
    """An interactive view of an (m, k) @ (k, n) matmul, for a notebook. It needs no GPU, and allocates no operands.

    m, n, k: 4096 by default.
    layouts: a letter each for a and b, where N is row-major and T is stored transposed.
    algorithm: by default "auto". With no sizes either, it is one whose threads load the stages, which shows more.
    """
    if isinstance(m, Kernel):
        raise TypeError("wb.explore takes the sizes of a matmul. For a kernel of your own, use wb.explore_kernel.")
    if not (isinstance(dtype, str) and dtype in _TYPES):
        with contextlib.suppress(TypeError):
            dtype = {known: name for name, known in _TYPES.items()}.get(np.dtype(dtype), dtype)
    require_choice("dtype", dtype, tuple(_TYPES))
    require_choice("layouts", layouts, _LAYOUTS)
    sizes = {"m": m, "n": n, "k": k}
    problem: dict[str, Any] = {name: _EXTENT if x is None else integer(name, x) for name, x in sizes.items()}
    if blueprint is not None:
        # Raises if it is invalid.
        select([Layout.dense((1, 1), _TYPES[dtype])] * 2, as_target(target), algorithm or "auto", blueprint)
        algorithm = CUSTOM
    elif algorithm is None and (m, n, k) == (None, None, None):
        algorithm = "double_mma" if dtype in ("f16", "bf16") else "double_unit"
    problem |= {"dtype": dtype, "layouts": layouts, "algorithm": algorithm or "auto"}
    return MatmulExplorer(problem, blueprint or Blueprint(), as_target(target))
