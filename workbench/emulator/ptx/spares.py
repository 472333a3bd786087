"""The residents of recent launches, kept for reuse, since making one costs more than a small launch."""

import threading
import weakref

from workbench.core.launch import Geometry
from workbench.core.targets import Target
from workbench.emulator.ptx.program import Program
from workbench.emulator.ptx.resident import Resident

_MOST_KEPT, _MOST_BYTES = 64, 2**24  # how many are kept, and how large each may be
# A program holds its own spare, so that the two are freed together. These programs have had one, oldest first.
_keepers = weakref.WeakKeyDictionary[Program, None]()
_lock = threading.Lock()


def take(program: Program, geometry: Geometry, target: Target) -> Resident:
    """The program's spare resident if it fits, and otherwise a new one."""
    return program.spare.pop((geometry, target), None) or Resident(program, geometry, target)


def keep(resident: Resident, target: Target) -> None:
    if resident.size > _MOST_BYTES:
        return
    with _lock:
        resident.program.spare = {(resident.geometry, target): resident}
        _keepers.pop(resident.program, None)
        _keepers[resident.program] = None
        for oldest in list(_keepers)[:-_MOST_KEPT]:
            oldest.spare = {}
            del _keepers[oldest]
