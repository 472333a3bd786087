"""The variants of a program. A kernel is lowered once for each set of watchers that its launches need."""

from typing import NamedTuple

from workbench.emulator.sanitizer.watch import Watch


class Variant(NamedTuple):
    check: bool
    forgives: bool
    counts: bool
    step: bool
    triton: bool
    strict: bool

    @staticmethod
    def of(watch: Watch, *, triton: bool) -> "Variant | None":
        return (
            Variant(watch.check, watch.forgives, watch.count, bool(watch.stepper), triton, watch.strict)
            if watch
            else None
        )
