"""Digests of what a GPU makes of `tests/kernels`. To record them: `python -m tests.own_kernels [path]`."""

import json
import sys
from pathlib import Path

from tests.digests import digest
from tests.helpers import DATA
from tests.kernels.launches import LAUNCHES
from workbench.gpu.device import current_gpu
from workbench.runtime.backends import why_unavailable

RECORD = DATA / "own_kernel_digests.json"


def digests(name, backend):
    """One for each array, so that a mismatch says where it is."""
    return " ".join(digest(array)[:10] for array in LAUNCHES[name].run(backend))


if __name__ == "__main__":
    if reason := why_unavailable("gpu"):
        sys.exit(f"Digests are recorded on a GPU, but {reason}.")
    path = Path(sys.argv[1]) if sys.argv[1:] else RECORD
    record = {"card": current_gpu().target.name, "launches": {name: digests(name, "gpu") for name in LAUNCHES}}
    path.write_text(json.dumps(record, indent=1) + "\n", "utf-8")
    print(f"Recorded {len(LAUNCHES)} launches on {record['card']} in {path}.")
