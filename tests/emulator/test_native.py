"""The numba cache is keyed by every source that can end up in a function's native code."""

import inspect
from pathlib import Path

import pytest

from workbench.emulator import linking, native
from workbench.emulator.arithmetic import approximate
from workbench.emulator.ptx.vm import handlers
from workbench.emulator.ptx.watchers import accesses
from workbench.emulator.sanitizer.events import dispatch


def sources(module):
    return {"/".join(path.parts[-2:]) for path in native.sources_of(Path(module.__file__))}


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (handlers, {"core/dtypes.py", "vm/state.py", "arithmetic/floats.py", "arithmetic/approximate_tables.npz"}),
        (approximate, {"arithmetic/approximate_tables.npz", "emulator/intrinsics.py"}),
        (accesses, {"events/races.py", "machine/mbarriers.py", "watchers/support.py"}),
        (dispatch, {"core/targets.py", "events/clocks.py", "emulator/native.py"}),
    ],
)
def test_sources_follow_imports_and_meanings(module, expected):
    assert expected <= sources(module)


def test_an_edit_elsewhere_recompiles_nothing():
    assert sources(dispatch).isdisjoint({"vm/state.py", "arithmetic/floats.py"})
    assert sources(handlers).isdisjoint({"events/races.py", "ptx/instrument.py", "instructions/integers.py"})


def test_native_modules_use_only_the_form_of_import_that_is_followed():
    for path in native.sources_of(Path(inspect.getfile(accesses))):
        if path.suffix == ".py":
            assert not any(
                line.startswith(("import workbench", "from .")) for line in path.read_text("utf-8").split("\n")
            )


def test_every_function_that_waits_for_its_first_call_compiles():
    """An error in one would otherwise end the process of the first user to need it."""
    roots = *dispatch.entry_points(), accesses.watch_access().code, *list(linking.LOADED.values())
    due = [*{request for root in roots for request in linking.requests_of(root.name)}]
    for request in due:
        due += set(linking.requests_of(linking.fulfil(request).name)).difference(due)
    assert len(due) > 20
