"""Fits the cost model's prices to recorded sweeps. With --record, a GPU sweeps the cases again first."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.bench import sweeps
from workbench.bench.sweeps import Sweep
from workbench.plan.dtypes import NDArray
from workbench.plan.matmul import costs
from workbench.plan.matmul.matrices import Matrices
from workbench.plan.matmul.scheme import Scheme

DATA = Path(__file__).parents[1] / "tests" / "data" / "sweeps"
SHARED = {  # items with one price for all kernels
    *("miss", "byte read", "packing launch", "byte packed", "byte transposed"),
    *("summing launch", "byte summed", "sum stored apart", "part in turn"),
}

Item = tuple[str, str, str]  # model, resource, name


def record(path: Path, seconds: float) -> None:
    cases = [sweep.case for sweep in sweeps.load(path)]
    sweeps.save(path, [Sweep(case, dict(wb.tune(*case.blanks(), **case.options, seconds=seconds))) for case in cases])


def work_in(sweep: Sweep) -> list[dict[Item, float]]:
    plan = wb.plan_matmul(*sweep.case.blanks(), **sweep.case.options)
    problem, rows = plan.operation.problem(*plan.inputs), []
    for blueprint in sweep.times:
        model = costs.model_of(scheme := Scheme(blueprint, problem.precision))
        work, _ = costs.work_of(scheme, Matrices.of(problem).arranged(blueprint), plan.target)
        items = ((resource, name, count) for resource, counts in work.items() for name, count in counts.items())
        rows.append({("all" if name in SHARED else model, resource, name): count for resource, name, count in items})
    return rows


def fit(counts: NDArray, resources: NDArray, times: NDArray, case: NDArray) -> NDArray:
    """Gauss-Newton on the logarithms. `resources` maps items to resources, of which the first is the start.

    A blueprint counts most if it is fast, or if the model thinks so. An error that a whole case shares counts little,
    since it changes no choice.
    """
    guess = np.log([0.2 * np.median(times[column > 0] / column[column > 0]) for column in counts.T])
    prices, members = guess.copy(), np.eye(case.max() + 1)[case]

    def beside_best(values: NDArray) -> NDArray:
        return values / np.where(members, values[:, None], np.inf).min(axis=0)[case]

    for step in range(100):
        parts = counts * np.exp(prices)
        start, *others = (parts @ resources).T
        norm = np.linalg.norm(others, costs.OVERLAP, axis=0)
        slopes = np.column_stack([np.ones_like(start), *((other / norm) ** (costs.OVERLAP - 1) for other in others)])
        estimates = start + norm
        errors = np.column_stack([np.log(estimates / times), parts * (slopes @ resources.T) / estimates[:, None]])
        if step % 10 == 0:
            weights = beside_best(times) ** -2 + beside_best(estimates) ** -6 * (step > 0)
            weights /= np.sqrt(weights @ members)[case]
        errors -= 0.6 * ((members.T * weights) @ errors / (weights @ members)[:, None])[case]
        error, jacobian = errors[:, 0], errors[:, 1:]
        weighted = jacobian.T * (weights / np.hypot(1, error / 0.15) * np.where(error < 0, 1.5, 1))
        normal = weighted @ jacobian + 3e-3 * np.eye(len(prices))
        prices -= np.linalg.solve(normal, weighted @ error + 2e-4 * (prices - guess)).clip(-0.3, 0.3)
    return np.exp(prices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=float, metavar="SECONDS", help="the budget of each case")
    if seconds := parser.parse_args().record:
        for path in DATA.glob("*.json.gz"):
            record(path, seconds)
    recorded = sweeps.load(DATA / "fitted.json.gz")
    rows = [row for sweep in recorded for row in work_in(sweep)]
    items = list(dict.fromkeys(item for row in rows for item, count in row.items() if count))
    resources = list(dict.fromkeys(["start", *(resource for _, resource, _ in items)]))
    fitted = fit(
        np.array([[row.get(item, 0) for item in items] for row in rows], float),
        np.array([[resource == other for other in resources] for _, resource, _ in items], float),
        np.array([time for sweep in recorded for time in sweep.times.values()]),
        np.repeat(np.arange(len(recorded)), [len(sweep.times) for sweep in recorded]),
    )
    prices: dict[str, dict[str, float]] = defaultdict(dict)
    for (model, _, name), price in zip(items, fitted, strict=True):
        prices[model][name] = float(f"{price:.3g}")
    costs.PRICES_FILE.write_text(json.dumps(prices, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main()
