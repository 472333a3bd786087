"""Plants the faults of mutants.toml in a copy of the project, one at a time, and sees that the tests catch each."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple

from tests.helpers import ROOT

KERNELS = Path("workbench/gpu/kernels")
GEMV, POWI = "tests/ops/test_gemv.py", "tests/ops/test_powi.py"
MATMUL = ("tests/emulator/kernels/test_matmul.py", "tests/ops/matmul/test_matmul.py")
TUNED = ("tests/emulator/kernels/test_tuned.py",)
SCALED = "tests/emulator/kernels/test_scaled_schedules.py"
# By how a file's name starts: the tests that run it, the likeliest to fail first.
TESTS = {
    "gemv": (GEMV,),
    "powi": (POWI,),
    "walk": (POWI, GEMV),
    "naive": (GEMV, *MATMUL[::-1]),
    ("vectors", "matmul/persistent", "matmul/skinny", "matmul/slices", "matmul/direct", "matmul/sum"): TUNED,
    ("matmul/compact", "matmul/patches", "matmul/pipeline", "matmul/epilogue"): TUNED,
    "hopper": (*TUNED, SCALED),
    ("narrow", "matmul/scale", "matmul/expansion"): (SCALED,),
    ("matmul/split", "matmul/promotion"): ("tests/emulator/kernels/test_split.py",),
    "matmul/problem": (*TUNED, *MATMUL),
    "matmul/": MATMUL,
    "": (*MATMUL[::-1], GEMV, POWI),
}
CATCHERS = ROOT / ".pytest_cache" / "mutants.json"  # the test that last caught each
SECONDS = 1800  # for one run of the tests


class Mutant(NamedTuple):
    file: str
    fault: str
    old: str
    new: str
    unseen_because: str = ""

    def __str__(self):
        return f"{self.file}: {self.fault}"

    @property
    def tests(self):
        return (*next(tests for start, tests in TESTS.items() if self.file.startswith(start)), "tests/test_digests.py")

    def planted(self, text):
        changed, count = re.subn(r"\s+".join(map(re.escape, self.old.split())), lambda _: self.new, text)
        if count != 1:
            sys.exit(f"{self}: the file has {self.old!r} {count} times, and must have it once. Mend mutants.toml.")
        return changed


def mutants():
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return [Mutant(file, fault, *texts) for file, faults in table.items() for fault, texts in faults.items()]


def first_failure(copy, tests):
    """Of those that run the CUDA kernels, or None. Those that failed before go first."""
    options = ["-x", "--ff", "-q", "-rf", "--tb=line", "-k", "ptx or twins"]
    environment = os.environ | {"PYTHONPATH": str(copy), "CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", "pytest", *options, *tests]
    run = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True, timeout=SECONDS)
    failure = re.search(r"^FAILED (.*?)(?: - |$)", run.stdout, re.MULTILINE)
    if "CompileError" in run.stdout or not (failure or (run.returncode == 0 and " passed" in run.stdout)):
        sys.exit(f"{run.stdout[-3000:]}{run.stderr[-3000:]}\nThe kernels did not compile, or the tests did not run.")
    return failure and failure[1]


def catcher(copy, mutant, known):
    if str(mutant) in known:
        save(copy / ".pytest_cache/v/cache/lastfailed", {known[str(mutant)]: True})
    original = (source := copy / KERNELS / mutant.file).read_text("utf-8")
    source.write_text(mutant.planted(original), "utf-8")
    failure = first_failure(copy, mutant.tests)
    source.write_text(original, "utf-8")
    return failure


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data, indent=1), "utf-8")


def hunt(chosen, copy):
    """Prints each one's fate, and gives those that were caught."""
    for name in ("workbench", "tests"):  # with the compiled code in their __pycache__
        shutil.copytree(ROOT / name, copy / name)
    for name in ("pyproject.toml", "pytest_workbench.py"):
        shutil.copy(ROOT / name, copy)
    if failure := first_failure(copy, sorted({test for mutant in chosen for test in mutant.tests})):
        sys.exit(f"{failure} fails without a mutant.")
    known, caught = json.loads(CATCHERS.read_text("utf-8")) if CATCHERS.exists() else {}, []
    for mutant in chosen:
        print(f"{mutant}: ", end="", flush=True)
        if failure := catcher(copy, mutant, known):
            caught.append(mutant)
            save(CATCHERS, known := known | {str(mutant): failure})
        print(f"caught by {failure}" if failure else f"SURVIVED. {mutant.unseen_because}".strip(), flush=True)
    return caught


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that picks by 'file: fault'")
    pattern = parser.parse_args().pattern
    if not (chosen := [mutant for mutant in mutants() if re.search(pattern, str(mutant))]):
        parser.error(f"no mutant matches {pattern!r}")
    for mutant in chosen:  # a stale one should not wait for its turn
        mutant.planted((ROOT / KERNELS / mutant.file).read_text("utf-8"))
    with tempfile.TemporaryDirectory() as folder:
        caught = hunt(chosen, Path(folder))
    surprises = [f"Not as expected: {mutant}" for mutant in chosen if (mutant in caught) == bool(mutant.unseen_because)]
    print(f"{len(caught)} of {len(chosen)} were caught.", *surprises, sep="\n")
    return bool(surprises)


if __name__ == "__main__":
    sys.exit(main())
