"""`wb.emulate`: makes the libraries of this process see an emulated GPU."""

import importlib
import importlib.util
import multiprocessing.spawn
import os
from pathlib import Path
from typing import Any

from workbench.core.errors import Unavailable
from workbench.core.targets import Target, set_host_target
from workbench.dropin.ledger import Ledger
from workbench.dropin.settings import Settings, settings_for
from workbench.dropin.streams import STREAMS

_ADAPTERS = {"torch": "torch_patches", "triton": "triton_driver", "numba.cuda": "numba_kernels"}
_ledgers: list[Ledger] = []  # It has one, from the first call on.


def emulate(target: Target | str | None = None, **settings: Any) -> None:
    """From now on torch, Triton and numba-cuda see one GPU, whose kernels run on the CPU under the sanitizer.

    Call it before importing libraries that look for a GPU. It lasts as long as the process. `target` and the other
    settings take the place of those in `[tool.workbench]` of the nearest `pyproject.toml`.
    """
    install(settings_for(Path.cwd(), target=target, **settings))


def install(settings: Settings) -> Ledger:
    if _ledgers:
        (ledger,) = _ledgers
        if ledger.settings.target != settings.target:
            raise Unavailable(
                f"this process already emulates {ledger.settings.target.name}. Restart it to change that."
            )
        ledger.settings, ledger.allowances = settings, settings.allow
        return ledger
    _ledgers.append(ledger := Ledger(settings))
    STREAMS.ledger = ledger
    set_host_target(settings.target)
    os.environ["NUMBA_ENABLE_CUDASIM"] = "0"  # CI with no GPU often sets it, and the simulator would take the launches.
    for library, adapter in _ADAPTERS.items():
        if _is_usable(library):
            importlib.import_module(f"workbench.dropin.{adapter}").install(ledger)
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"workbench": _InChildren()}
    return ledger


def _is_usable(library: str) -> bool:
    """A library that fails to load must not stop a project that has no use for it. One that has will see the error."""
    if not importlib.util.find_spec(library.replace(".", "_")):
        return False
    try:
        importlib.import_module(library)
    except Exception:
        return False
    return True


class _InChildren:
    """A process that `multiprocessing` spawns unpickles this before it imports the user's code."""

    def __reduce__(self) -> tuple[Any, ...]:
        return install, (_ledgers[0].settings,)
