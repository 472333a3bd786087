"""An assertion on a kernel's estimated time, for CI that has no GPU."""

import math
import numbers
from typing import Any

from workbench.ops.api import Plan
from workbench.runtime.estimates import Estimate, time_text
from workbench.testing.call import Call

Timed = Call | Plan | Estimate


def assert_not_slower(subject: Timed, than: Timed | float, *, tolerance: float = 0.05, **conditions: Any) -> None:
    """Asserts that the estimated time of `subject` exceeds that of `than` by at most the share `tolerance`.

    than: another version, or microseconds, such as the estimate from when the test was written.
    conditions: `target=` and `warm=`, for the calls and plans.
    """
    __tracebackhide__ = True
    if not (isinstance(tolerance, numbers.Real) and 0 <= tolerance < math.inf):
        raise ValueError(f"tolerance is a share of the time, such as 0.05, not {tolerance!r}.")
    if unknown := conditions.keys() - {"target", "warm"}:
        raise TypeError(f"there is no keyword {min(unknown)}. The conditions are target= and warm=.")
    if isinstance(than, numbers.Real) and not 0 < than < math.inf:
        raise ValueError(f"a time must be a positive number of microseconds, not {than!r}.")
    estimate = _estimated(subject, conditions)
    other = None if isinstance(than, numbers.Real) else _estimated(than, conditions)
    limit = other.microseconds if other else float(than)
    if estimate.microseconds > limit * (1 + tolerance):
        raise AssertionError(
            f"{estimate.kernel} takes an estimated {time_text(estimate.microseconds)}, which is over {tolerance:.0%} "
            f"more than {time_text(limit)}.\n\n{estimate}" + f"\n\nIt was compared with {other}" * bool(other)
        )


def _estimated(subject: object, conditions: dict[str, Any]) -> Estimate:
    if isinstance(subject, Call | Plan):
        return subject.estimate(**conditions)
    if not isinstance(subject, Estimate):
        raise TypeError(f"a {type(subject).__name__} has no time. Pass a testing.Call, a plan or an estimate.")
    return subject
