"""Which watchers a program has."""

from typing import NamedTuple

from workbench.emulator.machine.watch import Watch


class Variant(NamedTuple):
    check: bool
    forgives: bool
    count: bool
    step: bool

    @staticmethod
    def of(watch: Watch) -> "Variant | None":
        return Variant(watch.check, watch.forgives, watch.count, bool(watch.stepper)) if watch else None
