"""Timings of many blueprints for each of many problems, each on an H100 or an H200, to fit and judge the cost model."""

import gzip
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tests.helpers import DATA
from workbench.bench.matmul_cases import TimedMatmul
from workbench.ops.matmul.blueprint import Blueprint

FOLDER = DATA / "sweeps"


class Sweep(NamedTuple):
    case: TimedMatmul
    times: dict[Blueprint, float]  # microseconds


def save(path: Path, sweeps: Iterable[Sweep]) -> None:
    records = [(case, [(blueprint.changes, round(t, 2)) for blueprint, t in times.items()]) for case, times in sweeps]
    path.write_bytes(gzip.compress(json.dumps(records).encode(), mtime=0))


def load(path: Path) -> list[Sweep]:
    return [
        Sweep(
            TimedMatmul._make(tuple(x) if isinstance(x, list) else x for x in case),
            {Blueprint(**changes): microseconds for changes, microseconds in rows},
        )
        for case, rows in json.loads(gzip.decompress(path.read_bytes()))
    ]
