"""Which watchers a program has."""

from typing import NamedTuple

from workbench.emulator.sanitizer.watch import Watch


class Variant(NamedTuple):
    check: bool
    forgives: bool
    counts: bool
    step: bool
    triton: bool

    @staticmethod
    def of(watch: Watch, *, triton: bool) -> "Variant | None":
        return Variant(watch.check, watch.forgives, watch.count, bool(watch.stepper), triton) if watch else None
