"""Picking records out of a run's trace."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, TypedDict, Unpack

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
    plane: int | None


def as_run(run: Run | Sequence[Run]) -> Run:
    """`plan.inspect` gives a list, which will do if it holds one run."""
    if isinstance(run, list | tuple) and len(run) == 1:
        run = run[0]
    if not isinstance(run, Run):
        raise TypeError(
            f"this figure needs one Run, not a {type(run).__name__}. Pass what kernel.launch gives, or one item of "
            "plan.inspect, such as its last."
        )
    return run


def records(run: Run, array: str | None = None, **wanted: Unpack[Filter]) -> NDArray:
    """Those that have the values given; None stands for any."""
    if (trace := (run := as_run(run)).seen.trace) is None:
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
            chosen &= trace["warp" if name == "plane" else name] == (value if name == "op" else integer(name, value))
    picked: NDArray = trace[chosen]
    return picked


def of_first(trace: NDArray, *fields: str) -> NDArray:
    """The records that have the least value of each field in turn: those of the first block, say."""
    for field in fields if len(trace) else ():
        trace = trace[trace[field] == trace[field].min()]
    return trace


def layout_of(run: Run, name: str) -> Layout:
    arrays = dict(as_run(run).seen.arrays)
    if not isinstance(name, str) or name not in arrays:
        raise ValueError(f"this run has no array {name!r}, or it is empty. It has: {', '.join(arrays) or 'none'}.")
    return arrays[name]


def spread(counts: NDArray) -> tuple[NDArray, NDArray]:
    """Each item `counts` times: its index, and the number of the repeat."""
    item = np.repeat(np.arange(len(counts)), counts)
    return item, np.arange(len(item)) - (np.cumsum(counts) - counts)[item]


def elements(trace: NDArray, itemsize: int) -> tuple[NDArray, NDArray]:
    """For each element that an access touches: the record's index, and the element's offset in its array."""
    first, last = trace["byte"] // itemsize, (trace["byte"] + trace["size"] - 1) // itemsize
    record, within = spread((last - first + 1) * (trace["size"] > 0))
    return record, first[record] + within


def numbered(*columns: NDArray) -> NDArray:
    """For each row, its place among the distinct rows in sorted order."""
    order = np.lexsort(columns[::-1])
    new = np.any([column[order][1:] != column[order][:-1] for column in columns], axis=0)
    numbers = np.zeros(len(order), np.int64)
    numbers[order[1:]] = np.cumsum(new)
    return numbers


def requests(trace: NDArray) -> NDArray:
    """For each record, the number of its instruction. Those of the first plane come first, whenever it ran."""
    return numbered(trace["block"], trace["warp"], trace["step"])


def turns(keys: NDArray) -> NDArray:
    """For each item, how many earlier ones have its key."""
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), np.int64)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


def firsts(keys: NDArray) -> NDArray:
    """The index of the first item with each key, in the keys' order."""
    return np.unique(keys, return_index=True)[1]


def place_of(run: Run, record: Any) -> str:
    own = PurePath(as_run(run).file).name == record["file"]
    return f"line {record['line']}" if own else f"{record['file']}:{record['line']}"
