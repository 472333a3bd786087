"""Selecting and grouping the records of a run's trace, for the figures."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TypedDict, Unpack

import numpy as np

from workbench.core.checks import integer, require_choice
from workbench.core.dtypes import NDArray
from workbench.core.layouts import Layout
from workbench.runtime.runs import Run

ACCESSES = ("load", "store", "atomic")


class Filter(TypedDict, total=False):
    """Keywords that narrow a trace. `block` is a flat index."""

    op: str | None
    line: int | None
    block: int | None
    warp: int | None


@dataclass(frozen=True, repr=False)
class Excerpt(Run):
    """A run that covers less than was asked about. `scope` says what it covers."""

    scope: str = ""

    @staticmethod
    def of(run: Run, scope: str) -> "Excerpt":
        return Excerpt(**{field.name: getattr(run, field.name) for field in fields(Run)}, scope=scope)

    def heading(self) -> list[str]:
        return [*super().heading(), *scope_of(self)]


def scope_of(run: Run) -> list[str]:
    """The sentence that a figure of a whole run must add if the run is an excerpt."""
    run = as_run(run)
    return [run.scope] if isinstance(run, Excerpt) and run.scope else []


def as_run(run: Run | Sequence[Run]) -> Run:
    """Checks that a figure was given a Run. A list of one, as from `plan.inspect`, is accepted too."""
    if isinstance(run, list | tuple) and len(run) == 1:
        run = run[0]
    if not isinstance(run, Run):
        raise TypeError(
            f"this figure needs one Run, not a {type(run).__name__}. Pass what kernel.launch gives, or one item of "
            "plan.inspect, such as its last."
        )
    return run


def records(run: Run, array: str | None = None, **wanted: Unpack[Filter]) -> NDArray:
    """The trace's records that match the filters. A filter of None matches anything."""
    if (trace := as_run(run).seen.trace) is None:
        raise ValueError("this figure is drawn from a trace. Launch with trace=True, on a CPU backend.")
    if unknown := wanted.keys() - Filter.__annotations__.keys():
        raise TypeError(f"there is no keyword {min(unknown)}. Narrow a trace by {', '.join(Filter.__annotations__)}.")
    require_choice("op", wanted.get("op"), (*ACCESSES, "shuffle", None))
    chosen = np.ones(len(trace), bool)
    if array is not None:
        layout_of(run, array)
        chosen = trace["array"] == array
    for name, value in wanted.items():
        if value is not None:
            chosen &= trace[name] == (value if name == "op" else integer(name, value))
    picked: NDArray = trace[chosen]
    return picked


def of_first(trace: NDArray, *fields: str) -> NDArray:
    """Keeps the records with the lowest value of each field in turn, such as those of the first block's first warp."""
    for field in fields if len(trace) else ():
        trace = trace[trace[field] == trace[field].min()]
    return trace


def layout_of(run: Run, name: str) -> Layout:
    arrays = dict(as_run(run).seen.arrays)
    if not isinstance(name, str) or name not in arrays:
        raise ValueError(f"this run has no array {name!r}, or it is empty. It has: {', '.join(arrays) or 'none'}.")
    return arrays[name]


def elements(trace: NDArray, itemsize: int) -> tuple[NDArray, NDArray]:
    """For each element that an access touches: the record's index, and the element's offset in its array."""
    first, last = trace["byte"] // itemsize, (trace["byte"] + trace["size"] - 1) // itemsize
    record = np.repeat(np.arange(len(trace)), (last - first + 1) * (trace["size"] > 0))
    return record, first[record] + turns(record)


def numbered(*columns: NDArray) -> NDArray:
    """Numbers the distinct rows of these columns in sorted order, and gives each row its number."""
    order = np.lexsort(columns[::-1])
    new = np.any([column[order][1:] != column[order][:-1] for column in columns], axis=0)
    numbers = np.zeros(len(order), np.int64)
    numbers[order[1:]] = np.cumsum(new)
    return numbers


def requests(trace: NDArray) -> NDArray:
    """Gives each record the number of its request. They are numbered warp by warp, whichever warp ran first."""
    return numbered(trace["block"], trace["warp"], trace["step"])


def turns(keys: NDArray) -> NDArray:
    """For each item, the number of earlier items with the same key."""
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), np.int64)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


def firsts(keys: NDArray) -> NDArray:
    """The index of the first item with each key, in the keys' order."""
    return np.unique(keys, return_index=True)[1]
