"""Runs planted faults on a GPU, plainly and under compute-sanitizer: `python -m scripts.peers.compute_sanitizer`.

It prints the rows of the table in docs/sanitizer.md. Faults that may hang a card are left out.
"""

import contextlib
import itertools
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests import corpus
from tests.emulator.sanitizer import test_memory_model as twins

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
CASES = (
    *("bug_reverse_no_barrier", "bug_tile_overwritten", "bug_no_syncwarp", "bug_cp_async_short_wait"),
    *("bug_blocks_add_unguarded", "bug_read_past_end", "bug_shared_overrun", "bug_misaligned_float4"),
    *("bug_shared_tail_unwritten", "bug_shuffle_from_absent_lane", "spin_lock_in_warp"),
    *("stores_then_bulk_store", "stores_then_wgmma", "source_changed_in_flight", "flag_after_source_read"),
    *("cached_load_in_place", "semaphore_without_fence", "peer_may_exit", "into_the_next_local_array"),
)
RUNS = 5


def is_right(name: str) -> bool:
    """Whether the faulty kernel gives the result of its correct twin."""
    if name in twins.TWINS.names:
        return bool(twins.launch(name, bug=True, backend="gpu") == twins.launch(name, bug=False, backend="gpu"))
    case = corpus.Case(name)
    case.launch(case.kernel("ptx", "kernel"), backend="gpu")
    with contextlib.suppress(AssertionError):
        case.assert_recorded_outputs()
        return True
    return False


def verdict(name: str, tool: str) -> str:
    prefix = ["compute-sanitizer", "--report-api-errors", "no", "--tool", tool] if tool else []
    command = [*prefix, sys.executable, "-m", __spec__.name, name]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    if not tool:
        return next(iter(re.findall(r"\d+ right", output)), "the launch fails")
    if not (summary := re.search(r"SUMMARY: (\d+)", output)):
        return "did not run"
    return re.findall(r"^=+ (?!COMPUTE)(\w.{0,60})", output, re.MULTILINE)[0] if int(summary[1]) else "nothing"


def main() -> None:
    columns = ("", *TOOLS)
    with ThreadPoolExecutor(6) as pool:
        verdicts = pool.map(lambda pair: verdict(*pair), itertools.product(CASES, columns))
        for name in CASES:
            print(name, *(f"{tool or 'plain'}: {next(verdicts)}" for tool in columns), sep=" | ", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(sum(is_right(sys.argv[1]) for _ in range(RUNS)), "right")
    else:
        main()
