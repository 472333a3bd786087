"""`wb.explore_kernel`: a control for each choice in a kernel of the user's own."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from workbench.core.checks import name_of, require_choice
from workbench.runtime.estimates import Estimate, time_text
from workbench.runtime.kernel import Kernel, SpecKernel
from workbench.testing.call import Call
from workbench.viz import markup
from workbench.viz.display import html_of
from workbench.viz.explorer import REFUSALS, Explorer, menu, row, spelled
from workbench.viz.ownership import owners_in
from workbench.viz.pages import Map, Page, Picture, Row
from workbench.viz.variants import is_compiled_in, is_keyword, variant
from workbench.viz.verdicts import Verdict, judge

_ARRAY = "array shown"  # This is no identifier, so no choice can have its name.
_COLUMNS = ("instructions", "wavefronts", "conflicts", "sectors")
_MOST_SETTINGS = 64


def _choices_read_by(arg: Any, choices: Collection[str]) -> list[str]:
    """If the argument is a function of some choices: their names. Triton's grid(meta) is not one."""
    names = list(inspect.signature(arg).parameters) if inspect.isfunction(arg) else []
    return names if set(names) <= set(choices) else []


def _resolved(arg: Any, setting: Mapping[str, Any]) -> Any:
    names = _choices_read_by(arg, setting)
    return arg(**{name: setting[name] for name in names}) if names else arg


class KernelExplorer(Explorer):
    """What `wb.explore_kernel` returns. `tried` has a row of its table for each setting that has run."""

    def __init__(
        self,
        kernel: Kernel,
        args: Iterable[Any],
        keywords: dict[str, Any],
        choices: dict[str, list[Any]],
        judging: dict[str, Any],
        full_size: Sequence[Any] | None = None,
    ) -> None:
        self._full_size, self._estimates = full_size, dict[tuple[str, ...], Estimate]()
        self._kernel, self._args, self._keywords, self._judging = kernel, list(args), keywords, judging
        self._choices = {name: {name_of(value): value for value in values} for name, values in choices.items()}
        self.tried: dict[tuple[str, ...], list[str]] = {}
        controls = {name: menu(values, values[0]) for name, values in choices.items()}
        super().__init__(controls | {_ARRAY: widgets.Dropdown(options=[""])})
        every = self._action("Try every setting", self.try_all)
        self.widget = widgets.VBox([row([*self.controls.values(), every]), self.verdict, self._buttons])
        self.set()

    @property
    def setting(self) -> dict[str, Any]:
        return {name: values[self.controls[name].value] for name, values in self._choices.items()}

    def judge(self, **changes: Any) -> Verdict:
        """The verdict on the controls' setting, or on that setting with some changes."""
        setting = self._changed_by(changes)
        key = tuple(map(name_of, setting.values()))
        try:
            judging = {name: _resolved(arg, setting) for name, arg in self._judging.items()}
            verdict = judge(self._call(self._args, setting), **judging)
        except REFUSALS as error:
            self.tried[key] = [*[""] * (len(_COLUMNS) + 1), f"Refused: {type(error).__name__}"]
            raise
        run = verdict.run if verdict.findings["sanitizer"].passed else None
        counts = [f"{run.costs()[-1].counts.get(name, 0):,}" if run else "" for name in _COLUMNS]
        self.tried[key] = [*counts, str(run.resources.get("registers", "") if run else ""), verdict.summary]
        return verdict

    def estimated(self, **changes: Any) -> Estimate:
        """The estimate of the controls' setting, or of that setting with some changes. It is at full size."""
        setting = self._changed_by(changes)
        if (key := tuple(map(name_of, setting.values()))) not in self._estimates:
            self._estimates[key] = self._call(self._full_size or self._args, setting).estimate()
        return self._estimates[key]

    def _changed_by(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        for name in changes:
            require_choice("choice", name, tuple(self._choices))
        return self.setting | dict(changes)

    def _call(self, args: Iterable[Any], setting: Mapping[str, Any]) -> Call:
        kernel, constants = variant(self._kernel, setting)
        keywords = {name: _resolved(arg, setting) for name, arg in self._keywords.items()} | constants
        return Call(kernel, *(_resolved(arg, setting) for arg in args), **keywords)

    def try_all(self) -> str:
        """Fills the table with every combination of the choices."""
        if (count := math.prod(map(len, self._choices.values()))) > _MOST_SETTINGS:
            raise ValueError(f"there are {count:,} settings, and this tries up to {_MOST_SETTINGS}. List fewer values.")
        passed = 0
        for values in itertools.product(*(values.values() for values in self._choices.values())):
            setting = dict(zip(self._choices, values, strict=True))
            with contextlib.suppress(*REFUSALS):  # the table shows it
                passed += bool(self.judge(**setting))
                self.estimated(**setting)
        self.set()
        return f"{passed} of {count} settings pass."

    def _drawn(self) -> Page:
        verdict, heading = self.judge(), f"{self._kernel.name} with {spelled(self.setting)}"
        html, rows = markup.text(heading) + verdict.html, list(verdict.rows().values())
        if run := verdict.run:
            html += html_of(run)
            if arrays := [name for name in dict.fromkeys(run.trace["array"].tolist()) if name]:
                with self._unobserved():
                    shown, self.controls[_ARRAY].options = self.controls[_ARRAY].value, arrays
                    self.controls[_ARRAY].value = shown = shown if shown in arrays else arrays[0]
                maps = [owners_in(run, shown, op=op) for op in ("load", "store", "atomic")]
                maps = [owners for owners in maps if owners.threads.size]
                rows.insert(0, Row(min(max(owners.size[1] for owners in maps), 4.0), *map(Map, maps)))
        picture = Picture.of(f"figures of {heading}", *rows) if rows else None
        page = Page(f"{heading}\n{verdict!r}", html, picture)
        page = page if isinstance(self._kernel, SpecKernel) else self._with_estimate(page, self.estimated)
        return replace(page, html=page.html + self._table())

    def _table(self) -> str:
        """The settings that have run, with the current one in bold."""
        current, headings = (
            tuple(map(name_of, self.setting.values())),
            (*self._choices, *_COLUMNS, "registers", "verdict", "estimated time"),
        )
        times = {key: time_text(estimate.microseconds) for key, estimate in self._estimates.items()}
        rows = {key: (*key, *cells, times.get(key, "")) for key, cells in self.tried.items()}
        body = ([markup.cell(x, bold=key == current) for x in cells] for key, cells in rows.items())
        return markup.table([[markup.cell(heading, bold=True) for heading in headings], *body])


def explore_kernel(
    kernel: Kernel,
    *args: Any,
    choices: Mapping[str, Iterable[Any]],
    expected: Any = None,
    ulps: float = 0,
    atol: Any = 0,
    full_size: Sequence[Any] | None = None,
    **keywords: Any,
) -> KernelExplorer:
    """An interactive view of a kernel under each of some choices. It takes what `kernel.launch` takes.

    choices: the values of each name. A name is a template parameter or an upper-case macro of a CUDA kernel, a
        constexpr or an option of a Triton kernel, a constant of a spec kernel, or a keyword of `launch`. Any argument
        may also be a function whose parameters are choices, as in `lambda ROWS: (32, ROWS)`.
    expected, ulps, atol: as for `viz.judge`.
    full_size: the positional arguments of a larger launch, whose time is estimated. The sanitizer runs the whole of
        the small one.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"explore_kernel takes a wb.Kernel, such as Kernel.from_triton gives, not {kernel!r}.")
    if not isinstance(choices, Mapping) or not choices:
        raise TypeError(f"choices maps names to their values, as in {{'BLOCK': [64, 128]}}, and is not {choices!r}.")
    if not isinstance(full_size, tuple | list | None):
        raise TypeError(f"full_size is a tuple of a launch's positional arguments, not a {type(full_size).__name__}.")
    judging = {"expected": expected, "ulps": ulps, "atol": atol}
    given = *args, *(full_size or ()), *keywords.values(), *judging.values()
    read = {name for arg in given for name in _choices_read_by(arg, choices)}
    listed = {}
    for name, values in choices.items():
        listed[name] = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        if not listed[name]:
            raise ValueError(f"the choice {name} is {values!r}. List one value or more.")
        if not (is_compiled_in(kernel, name) or is_keyword(kernel, name) or name in read):
            raise ValueError(
                f"nothing reads the choice {name}: it is no template parameter, macro or constant of {kernel.name}, "
                f"and no argument is a function of it, such as `lambda {name}: ...`."
            )
    return KernelExplorer(kernel, args, keywords, listed, judging, full_size)
