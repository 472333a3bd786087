"""Times a project's tests under `pytest --emulate`, beside Triton's interpreter.

In the project's folder, with this checkout on PYTHONPATH: `python -m scripts.peers.suite [pytest's arguments]`. A first
run fills the caches. The smallest case of each test function runs, and only those that pass both ways are compared.
This module is also the plugin that chooses and times them.
"""

import collections
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

_RESULTS = "WORKBENCH_SUITE_TIMES"
_preparing: list[float] = []


def _timed(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **keywords: Any) -> Any:
        start = time.process_time()
        try:
            return function(*args, **keywords)
        finally:
            _preparing.append(time.process_time() - start)

    return call


def pytest_configure() -> None:
    from workbench.emulator import device
    from workbench.runtime import code

    vars(device)["program_of"], vars(code)["outline"] = _timed(device.program_of), _timed(code.outline)


def _size(value: object) -> int:
    """The product of the integers among a test's parameters. A list of them counts as its largest."""
    if isinstance(value, dict | tuple):
        return math.prod(map(_size, value.values() if isinstance(value, dict) else value))
    if isinstance(value, list):
        return max(map(_size, value), default=1)
    return max(value, 1) if isinstance(value, int) else 1


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """Keeps the smallest case of each test function."""
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    items[:] = [min(x, key=lambda item: _size(item.callspec.params)) if x[1:] else x[0] for x in cases.values()]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    start, _preparing[:] = time.process_time(), []
    result = yield
    with Path(os.environ[_RESULTS]).open("a") as results:
        print(json.dumps([item.nodeid, time.process_time() - start, sum(_preparing)]), file=results)
    return result


def _run(**environment: str) -> dict[str, tuple[float, float]]:
    """For each test that passes: its CPU seconds, and those of them that went into parsing and lowering."""
    with tempfile.NamedTemporaryFile("r") as results:
        command = [sys.executable, "-m", "pytest", "--emulate", "-p", "scripts.peers.suite", *sys.argv[1:]]
        subprocess.run(command, env=os.environ | environment | {_RESULTS: results.name}, stdout=subprocess.DEVNULL)
        return {test: (seconds, preparing) for test, seconds, preparing in map(json.loads, results)}


def main() -> None:
    _, ours, theirs = _run(), _run(), _run(TRITON_INTERPRET="1")
    total, preparing = map(sum, zip(*ours.values(), strict=True))
    print(f"{len(ours)} tests pass in {total:.1f} s, of which parsing and lowering take {preparing / total:.0%}.")
    pairs = [(ours[test][0], theirs[test][0]) for test in ours.keys() & theirs.keys()]
    own, interpreted = map(sum, zip(*pairs, strict=True))
    median = statistics.median(b / a for a, b in pairs)
    print(f"The interpreter passes {len(pairs)} of them, in {interpreted:.1f} s against {own:.1f} s.")
    print(f"That is {interpreted / own:.1f} times as long, and {median:.1f} times for the median test.")


if __name__ == "__main__":
    main()
