"""What the explorers share: controls over a page that is drawn again when they move. It opens no port.

The page is not part of the widget. It lies in ordinary outputs, which are updated, so that a saved notebook and its
export have the latest picture.
"""

import abc
import contextlib
import functools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench.core.checks import integer, name_of, require_choice
from workbench.core.errors import CompileError, KernelFault, Unavailable
from workbench.runtime.estimates import Estimate
from workbench.viz import markup, style
from workbench.viz.estimates import table_of
from workbench.viz.pages import Page

REFUSALS = (ValueError, TypeError, Unavailable, KernelFault, CompileError)
Changes = Mapping[str, Any]  # new values for some controls


def row(controls: Iterable[Any]) -> Any:
    return widgets.HBox(list(controls), layout={"flex_flow": "row wrap"})


def menu(options: Iterable[Any], value: Any) -> Any:
    """A dropdown. Its items are strings, because ipywidgets would take the option None to mean "nothing chosen"."""
    return widgets.Dropdown(options=list(dict.fromkeys(map(name_of, (*options, value)))), value=name_of(value))


def spelled(changes: Changes) -> str:
    return ", ".join(f"{name}={name_of(value)}" for name, value in changes.items())


class Explorer(abc.ABC):
    """`page` is what stands under the controls, and `offers` are the changes that its buttons would make, by label."""

    widget: Any
    estimate: Estimate | None = None  # for the controls as they stand

    def __init__(self, controls: dict[str, Any]) -> None:
        self.controls, self.page, self.offers = controls, Page("", ""), dict[str, Changes]()
        self.verdict, self._buttons = widgets.HTML().add_class("wb-verdict"), row([]).add_class("wb-offers")
        self._moving, self._shown_as = False, ""
        for name, control in controls.items():
            control.description, control.layout.width, control.style.description_width = name, "265px", "130px"
            control.add_class(f"wb-{name.replace(' ', '-')}").observe(functools.partial(self._changed, name), "value")

    @abc.abstractmethod
    def _drawn(self) -> Page:
        """The page for the controls as they stand. It raises one of REFUSALS if they do not work."""

    def _with_estimate(self, page: Page, estimate: Callable[[], Estimate]) -> Page:
        """Shows the page at once, since an estimate may have to compile the kernel. Returns it with the estimate."""
        self._show(replace(page, html=markup.notice("Estimating the time", "", style.GREY) + page.html))
        try:
            self.estimate = estimate()
        except REFUSALS as error:
            return replace(page, html=markup.notice("The time cannot be estimated", error, style.GREY) + page.html)
        return replace(page, text=f"{page.text}\n{self.estimate.summary}", html=table_of(self.estimate) + page.html)

    def _offered(self, refusal: Exception | None) -> dict[str, Changes]:
        return {}

    def set(self, **values: Any) -> None:
        """Moves controls as a user would, and draws once."""
        self._move(values)
        self.verdict.value, self.estimate, refusal = "", None, None
        self._show(Page.notice("Working", "", style.GREY, self.page.picture and self.page.picture.blanked()))
        try:
            page = self._drawn()
        except REFUSALS as error:
            page, refusal = Page.notice("This choice does not work", error, style.RED), error
        except BaseException as error:
            heading = "Stopped" if isinstance(error, KeyboardInterrupt) else type(error).__name__
            self._show(Page.notice(heading, error, style.RED), {"Draw again": {}})
            raise
        self._show(page, self._offered(refusal))

    def _changed(self, name: str, change: Any) -> None:
        if not self._moving:
            _in_callback(functools.partial(self.set, **{name: change.new}))

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        """Suppresses drawing while the explorer moves its own controls."""
        self._moving = True
        try:
            yield
        finally:
            self._moving = False

    def _move(self, values: Changes) -> None:
        held = {}
        for name, value in values.items():
            require_choice("control", name, tuple(self.controls))
            held[name] = name_of(value) if isinstance(self.controls[name].value, str) else integer(name, value)
            if options := getattr(self.controls[name], "options", None):
                require_choice(name, held[name], options)
        with self._unobserved():
            for name, value in held.items():
                self.controls[name].value = value

    def _show(self, page: Page, offers: dict[str, Changes] | None = None) -> None:
        self.page, self.offers, old = page, offers or {}, self._buttons.children
        self._buttons.children = [_button(label, functools.partial(self.set, **x)) for label, x in self.offers.items()]
        for button in old:
            button.close()
        if self._shown_as:
            self._publish(update=True)

    def _publish(self, *, update: bool) -> None:
        for number, (data, metadata) in enumerate(self.page.outputs()):
            display(data, metadata=metadata, raw=True, display_id=f"{self._shown_as}-{number}", update=update)

    def _action(self, label: str, act: Callable[[], str]) -> Any:
        """A button whose answer appears in `verdict`."""

        def clicked() -> None:
            self.verdict.value = markup.notice(label, "Working", style.GREY)
            try:
                self.verdict.value = markup.notice(label, act(), style.GREEN)
            except BaseException as error:
                self.verdict.value = markup.notice(label, str(error) or "Stopped", style.RED)
                if not isinstance(error, (*REFUSALS, AssertionError)):
                    raise

        return _button(label, clicked)

    def _ipython_display_(self) -> None:
        self._shown_as = self._shown_as or uuid.uuid4().hex
        display(self.widget._repr_mimebundle_() | {"text/plain": "Run this cell to get its controls."}, raw=True)
        self._publish(update=False)

    def __repr__(self) -> str:
        return self.page.text


def _in_callback(act: Callable[[], None]) -> None:
    """There is no cell for an interrupt to stop, and the explorer has already shown it."""
    with contextlib.suppress(KeyboardInterrupt):
        act()


def _button(label: str, act: Callable[[], None]) -> Any:
    button = widgets.Button(description=label, tooltip=label, layout={"width": "auto", "max_width": "100%"})
    button.on_click(lambda _: _in_callback(act))
    return button
