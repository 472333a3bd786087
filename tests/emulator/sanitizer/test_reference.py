"""The sanitizer agrees with a plain checker on generated programs. Run this module to compare many more."""

import argparse
import collections

import pytest

from tests.emulator.sanitizer.programs import generate, has_reported_race
from tests.emulator.sanitizer.reference import Execution


def compare(seeds, check):
    """Returns the seeds of the programs on which the two disagree, and counts of the plain checker's verdicts."""
    wrong, verdicts = [], collections.Counter()
    for seed in seeds:
        steps = generate(seed)
        races = {Execution(steps, strict=check == "strict", generous=x).has_race() for x in (False, True)}
        verdicts["open" if len(races) > 1 else "racy" if True in races else "correct"] += 1
        wrong += [seed] * (has_reported_race(steps, check, seed % 5 - 1) not in races)
    return wrong, verdicts


@pytest.mark.parametrize("check", [True, "strict"])
def test_the_two_checkers_agree(check):
    wrong, verdicts = compare(range(200), check)
    assert not wrong
    assert min(verdicts["racy"], verdicts["correct"]) > 25
    assert verdicts["open"] < 10


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many programs to check at each level")
    count = parser.parse_args().count
    results = {check: compare(range(count), check) for check in (True, "strict")}
    for check, (wrong, verdicts) in results.items():
        print(f"check={check!r}: {dict(verdicts)}; the sanitizer disagrees on {wrong or 'none'}")
    raise SystemExit(any(wrong for wrong, _ in results.values()))
