"""Score `kernel.estimate` and its roofline against the recorded times: python -m tests.timings.score"""

import argparse
import functools
import itertools
import time
from typing import NamedTuple

import numpy as np

from tests.timings.catalog import CARDS, FAMILIES, HELD_OUT, recording
from tests.timings.launches import Launch


class Row(NamedTuple):
    launch: Launch
    card: str
    start: str  # "cold" or "warm"
    measured: float
    model: float
    roofline: float
    seconds: float  # of processor time for the estimate, once the kernel is compiled


def with_arrays(families):
    """Yield each launch with its kernel and its positional arguments."""
    build = functools.cache(lambda source: source.build())
    for family in families:
        for problem in family.problems:
            launches = family.launches_of(problem)
            arrays = launches[0].host_arrays()
            yield from ((launch, build(launch.kernel), launch.positional(arrays)) for launch in launches)


def rows_of(families):
    recorded = {card: recording(card)["launches"] for card in CARDS}
    for launch, kernel, args in with_arrays(families):
        kernel.estimate(*args, **launch.keywords)
        for card, start in itertools.product(CARDS, ("cold", "warm")):
            if timing := recorded[card][launch.name].get(start):
                began = time.process_time()
                estimate = kernel.estimate(*args, **launch.keywords, target=card, warm=start == "warm")
                times = timing["us"], estimate.microseconds, estimate.roofline.microseconds
                yield Row(launch, card, start, *times, time.process_time() - began)


def errors(rows, method):
    return np.array([abs(getattr(row, method) / row.measured - 1) for row in rows])


def first_pick(rows, method):
    """Return the geometric mean, over problems, of the time of the version predicted to be fastest over the best time.

    Versions that are predicted alike are equally likely to be picked.
    """
    logs = []
    for _, group in itertools.groupby(rows, lambda row: (row.launch.family, row.launch.problem)):
        predicted, measured = np.array([(getattr(row, method), row.measured) for row in group]).T
        logs.append(np.log(measured[np.isclose(predicted, predicted.min())] / measured.min()).mean())
    return np.exp(np.mean(logs))


def table(heading, groups):
    yield f"| {heading} | Launches | Median error | 90th percentile | First pick | Roofline's three figures |"
    yield "|---" * 6 + "|"
    for name, rows in groups.items():
        model, roofline = (
            [*(f"{x:.1%}" for x in np.percentile(errors(rows, method), [50, 90])), f"{first_pick(rows, method):.3f}"]
            for method in ("model", "roofline")
        )
        yield f"| {name} | {len(rows)} | {' | '.join(model)} | {', '.join(roofline)} |"


def grouped(rows, key):
    return {name: [row for row in rows if key(row) == name] for name in dict.fromkeys(map(key, rows))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fitted", action="store_true", help="score the families that are not held out")
    options = parser.parse_args()
    rows = list(rows_of(family for family in FAMILIES if (family.name in HELD_OUT) != options.fitted))
    first = [row for row in rows if (row.card, row.start) == (CARDS[0], "cold")]
    print(*table("Card, data", grouped(rows, lambda row: f"{row.card.upper()}, {row.start}")), "", sep="\n")
    print(*table(f"Family ({CARDS[0].upper()}, cold)", grouped(first, lambda row: row.launch.family)), "", sep="\n")
    median, high, longest = np.percentile([row.seconds for row in rows], [50, 90, 100])
    print(f"Seconds for an estimate: median {median:.2f}, 90th percentile {high:.2f}, longest {longest:.2f}")


if __name__ == "__main__":
    main()
