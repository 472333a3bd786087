"""Fits the cost model's prices to the recorded sweeps: `python -m scripts.fit_prices`.

With --record, a GPU times the sweeps again first. The held-out sweeps are only ever recorded, never fitted to.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import workbench as wb
from tests import sweeps
from tests.sweeps import Sweep
from workbench.core.dtypes import NDArray
from workbench.core.targets import H100
from workbench.ops.matmul import costs
from workbench.ops.matmul.algorithms import request_for
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.schedules import SCHEDULES
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.operands import matmul_inputs

SHARED = {  # items with one price for all kernels
    *("L2 miss", "byte read", "packing launch", "byte packed", "byte packed across its lines"),
    *("summing launch", "byte summed", "sum stored apart", "part in turn"),
}

TEMPERATURE, STEPS = 0.02, 200  # of `favour_good_choices`

Item = tuple[str, str, str]  # the section of prices.json, the resource, and the item's name


def record(path: Path, seconds: float) -> None:
    cases = [sweep.case for sweep in sweeps.load(path)]
    sweeps.save(path, [Sweep(case, dict(wb.tune(*case.blanks(), **case.options, seconds=seconds))) for case in cases])


def work_in(sweep: Sweep) -> list[dict[Item, float]]:
    inputs, rows = [array.layout for array in matmul_inputs(*sweep.case.blanks())], []
    whole = request_for(inputs, H100, sweep.case.options["out_dtype"], False, False).problem
    for blueprint in sweep.times:
        problem = whole.seen_by(blueprint.schedule)
        section, sizes = SCHEDULES[blueprint.schedule].prices, DerivedSizes(blueprint, problem.precision)
        work, _ = costs.work_of(sizes, Matrices.of(problem).arranged(blueprint), H100)
        items = ((resource, name, count) for resource, counts in work.items() for name, count in counts.items())
        rows.append({("all" if name in SHARED else section, resource, name): count for resource, name, count in items})
    return rows


class Timings:
    """A row of work counts for each timed blueprint. `resources` maps items to resources, with "start" first."""

    def __init__(self, recorded: list[Sweep]) -> None:
        rows = [row for sweep in recorded for row in work_in(sweep)]
        self.items = list(dict.fromkeys(item for row in rows for item, count in row.items() if count))
        names = dict.fromkeys(["start", *(resource for _, resource, _ in self.items)])
        self.resources = np.array([[resource == name for name in names] for _, resource, _ in self.items], float)
        self.counts = np.array([[row.get(item, 0) for item in self.items] for row in rows], float)
        self.times = np.array([time for sweep in recorded for time in sweep.times.values()])
        sizes = [len(sweep.times) for sweep in recorded]
        self.case, self._firsts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum([0, *sizes[:-1]])

    def over_case(self, reduction: np.ufunc, values: NDArray) -> NDArray:
        """Reduces the values of each case, and gives every row its case's result."""
        return np.asarray(reduction.reduceat(values, self._firsts)[self.case])

    def estimates(self, prices: NDArray) -> tuple[NDArray, NDArray]:
        """The cost model's time for each row, and its derivative by the time of each resource."""
        start, *others = (self.counts * prices @ self.resources).T
        norm = np.linalg.norm(others, costs.OVERLAP, axis=0)
        slopes = np.column_stack([np.ones_like(start), *((other / norm) ** (costs.OVERLAP - 1) for other in others)])
        return start + norm, slopes

    def weights(self, estimates: NDArray) -> NDArray:
        """A blueprint counts most if it is fast, or if the model thinks so."""
        slower, dearer = (values / self.over_case(np.minimum, values) for values in (self.times, estimates))
        weights = slower**-2 + dearer**-6
        return np.asarray(weights / np.sqrt(self.over_case(np.add, weights)))

    def centred(self, errors: NDArray, weights: NDArray) -> NDArray:
        """Removes most of the error that a whole case shares, since that changes no choice."""
        shared = self.over_case(np.add, (errors.T * weights).T).T / self.over_case(np.add, weights)
        return np.asarray(errors - 0.6 * shared.T)


def fit_prices(data: Timings) -> NDArray:
    """Fits the estimates to the times, by Gauss-Newton on the logarithms of both times and prices."""
    guess = np.log([0.2 * np.median(data.times[column > 0] / column[column > 0]) for column in data.counts.T])
    logs = guess.copy()
    for step in range(100):
        estimates, slopes = data.estimates(prices := np.exp(logs))
        if step % 10 == 0:
            weights = data.weights(estimates if step else data.times)
        gradients = data.counts * prices * (slopes @ data.resources.T) / estimates[:, None]
        error, jacobian = (data.centred(x, weights) for x in (np.log(estimates / data.times), gradients))
        weighted = jacobian.T * (weights / np.hypot(1, error / 0.15) * np.where(error < 0, 1.5, 1))
        normal = weighted @ jacobian + 3e-3 * np.eye(len(logs))
        logs -= np.linalg.solve(normal, weighted @ error + 2e-4 * (logs - guess)).clip(-0.3, 0.3)
    return np.asarray(np.exp(logs))


def favour_good_choices(data: Timings, prices: NDArray) -> NDArray:
    """Adjusts fitted prices so that the cheapest blueprint of each case is a fast one, by Adam on their logarithms.

    The loss is the time lost by a choice that is drawn from a softmin of the estimates, plus the error of `fit_prices`.
    """
    logs, (mean, square) = np.log(prices), np.zeros((2, len(prices)))
    lost, weights = np.log(data.times / data.over_case(np.minimum, data.times)), data.weights(data.estimates(prices)[0])
    for step in range(STEPS):
        estimates, slopes = data.estimates(prices := np.exp(logs))
        chances = (estimates / data.over_case(np.minimum, estimates)) ** (-1 / TEMPERATURE)
        chances /= data.over_case(np.add, chances)
        error = data.centred(np.log(estimates / data.times), weights)
        pull = chances * (data.over_case(np.add, chances * lost) - lost) / TEMPERATURE
        pull += 2 * weights * data.centred(error / np.hypot(1, error / 0.15), weights)
        gradient = prices * (data.counts.T @ (slopes * (pull / estimates)[:, None]) * data.resources).sum(axis=1)
        mean += 0.1 * (gradient - mean)
        square += 0.01 * (gradient**2 - square)
        logs -= 0.03 * (1 - step / STEPS) * mean / (np.sqrt(square / (1 - 0.99 ** (step + 1))) + 0.01)
    return np.asarray(np.exp(logs))


def by_section(items: Iterable[Item], values: Iterable[Any]) -> dict[str, Any]:
    table: dict[str, dict[str, Any]] = defaultdict(dict)
    for (section, _, name), value in zip(items, values, strict=True):
        table[section][name] = value
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=float, metavar="SECONDS", help="the budget of each case")
    if seconds := parser.parse_args().record:
        for path in sweeps.FOLDER.glob("*.json.gz"):
            record(path, seconds)
    data = Timings(sweeps.load(sweeps.FOLDER / "fitted.json.gz"))
    prices = [float(f"{price:.3g}") for price in favour_good_choices(data, fit_prices(data))]
    costs.PRICES_FILE.write_text(json.dumps(by_section(data.items, prices), indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main()
