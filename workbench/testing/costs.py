"""Assertions on how a kernel uses memory."""

from collections.abc import Callable, Collection, Iterator, Sequence

from workbench.core.targets import SECTOR_BYTES
from workbench.runtime.runs import Counters, LineKey, Run
from workbench.testing.call import Call

Subject = Call | Run | Sequence[Run]


def assert_no_bank_conflicts(subject: Subject, *, allow: Collection[LineKey] = ()) -> None:
    """Asserts that no shared-memory request has a bank conflict.

    `subject` is a `Call`, or runs with counters, such as those of `plan.inspect`. `allow` lists the lines to ignore, as
    keys of `run.by_line`.
    """
    __tracebackhide__ = True

    def complaints(counters: Counters) -> Iterator[str]:
        for op in ("load", "store", "atomic", "async_store"):
            if conflicts := counters[f"shared_{op}_bank_conflicts"]:
                yield f"{counters[f'shared_{op}_requests']:,} shared {op} requests have {conflicts:,} bank conflicts"

    _require_none(subject, allow, complaints, "Pad the array's rows, or swizzle it.")


def assert_coalesced(subject: Subject, *, allow: Collection[LineKey] = ()) -> None:
    """Asserts that no line's global loads or stores touch more sectors than contiguous requests of their size could."""
    __tracebackhide__ = True

    def complaints(counters: Counters) -> Iterator[str]:
        for op in ("load", "store"):
            requests, size, sectors = (counters[f"global_{op}_{unit}"] for unit in ("requests", "bytes", "sectors"))
            if sectors > (size + 2 * (SECTOR_BYTES - 1) * requests) / SECTOR_BYTES:  # both ends may be unaligned
                yield f"{requests:,} global {op} requests move {sectors * SECTOR_BYTES:,} bytes for {size:,}"

    _require_none(subject, allow, complaints, "Let neighbouring lanes take neighbouring elements.")


def _require_none(
    subject: Subject, allow: Collection[LineKey], complaints: Callable[[Counters], Iterator[str]], cure: str
) -> None:
    __tracebackhide__ = True
    if not isinstance(allow, Collection):
        raise TypeError(f"allow takes a list of lines, as in allow=[12], not {allow!r}.")
    if isinstance(subject, Call):
        subject = subject.run(count=True, backend=None)  # on the CPU
    if not isinstance(subject, Run | Sequence):
        raise TypeError(f"a {type(subject).__name__} has no counters. Pass a testing.Call, or what plan.inspect gives.")
    found = [
        f"{run.kernel}, line {cost.place}: {complaint}.\n    {cost.source}"
        for run in ([subject] if isinstance(subject, Run) else subject)
        for (line, counters), cost in zip(run.by_line.items(), run.costs(), strict=False)
        if line not in allow
        for complaint in complaints(counters)
    ]
    if found:
        raise AssertionError("\n".join([*found, f"{cure} To accept a line, list it in allow=."]))
