"""Runs the benchmark suites that this machine can, and prints and saves each family of cases as it ends."""

import importlib.util
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import track

from workbench.bench import cases, cpu, results
from workbench.bench.matmul_cases import matmul_families, scaled_families
from workbench.bench.results import Measurement
from workbench.gpu.device import current_gpu, why_no_gpu

GPU_SUITES = ("matmul", "scaled", "gemv", "powi", "host")
SUITES = (*GPU_SUITES, "spec", "ptx")


def why_no_gpu_suites() -> str | None:
    if reason := why_no_gpu():
        return reason
    if importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available():
        return None
    return "the peers need a CUDA build of torch (pip install torch)"


def bench(suites: Sequence[str], path: Path, console: Console, *, seed: int, with_compile: bool) -> bool:
    """Runs `suites`, or if there are none, all that this machine can. Returns whether every named suite ran."""
    runnable = set(suites or SUITES)
    for group, why_not in ((GPU_SUITES, why_no_gpu_suites), (("ptx",), cpu.why_no_ptx_suite)):
        if (wanted := [suite for suite in group if suite in runnable]) and (reason := why_not()):
            console.print(f"Not timed: {', '.join(wanted)}; {reason}.", markup=False)
            runnable -= set(wanted)
    card = current_gpu().target.name if runnable & set(GPU_SUITES) else None
    measured: list[Measurement] = []

    def report(family: Iterable[Measurement]) -> None:
        rows = list(family)
        results.print_family(console, rows)
        measured.extend(rows)
        results.save(path, card, measured)  # so that an interrupted run keeps what it has

    for family in _gpu_families(runnable, console, seed, with_compile) if card else ():
        report(family)
    for suite, time in (("spec", cpu.time_spec), ("ptx", cpu.time_ptx)):
        if suite in runnable:
            report(track(time(), f"{suite} backend", console=console, transient=True))
    if measured:
        console.print(f"Saved to {path}.", markup=False)
    return runnable >= set(suites)


def _gpu_families(
    suites: Collection[str], console: Console, seed: int, with_compile: bool
) -> Iterator[Iterable[Measurement]]:
    from workbench.bench import device
    from workbench.bench.floors import Floors

    gpu = current_gpu()
    floors = Floors.measure(gpu)
    console.print(f"{gpu.target.name}: {floors}", markup=False)
    timed: dict[str, tuple[Callable[[int], Mapping[str, Sequence[object]]], Callable[..., Measurement]]] = {
        "matmul": (matmul_families, device.time_matmul),
        "scaled": (scaled_families, device.time_matmul),
        "gemv": (cases.gemv_families, device.time_gemv),
        "powi": (cases.powi_families, device.time_powi),
    }
    for families, time in (timed[suite] for suite in timed if suite in suites):
        for family, members in families(seed).items():
            shown = track(members, family, console=console, transient=True)
            yield [time(family, case, floors, with_compile=with_compile) for case in shown]
    if "host" in suites:
        yield device.time_host(gpu)
