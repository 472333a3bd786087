"""Time every launch on this machine's GPU: python -m tests.timings.record --out FILE"""

import argparse
import functools
import hashlib
import importlib.metadata
import itertools
import json
import math
import multiprocessing
import re
import statistics
import subprocess
import time
from pathlib import Path

import torch
import triton

from tests.timings.catalog import FAMILIES, LAUNCHES
from tests.timings.launches import Cuda

REPLAYS = 5
REPLAY_MICROSECONDS = 2000  # A graph gets enough launches to last about this long.
MAX_LAUNCHES = 128
L2_MULTIPLE = 4  # A rotation of this many times L2's size counts as exceeding it.


def ptx_digest(ptx):
    """Hash the PTX without its comments, line information and debug sections."""
    code = re.split(r"\.section\s+\.debug", ptx)[0]
    code = re.sub(r"//.*|^\s*\.(loc|file)\s.*|^\$L__(tmp|func_begin|func_end)\d+:", "", code, flags=re.MULTILINE)
    return hashlib.sha256(" ".join(code.split()).encode()).hexdigest()[:12]


def device_arrays(launch, sets):
    """Return `sets` lists of the launch's arrays, each with its own random values and aligned to 512 bytes."""
    torch.manual_seed(0)
    columns = []
    for array in launch.arrays:
        size, dtype = math.prod(array.shape), getattr(torch, array.dtype)
        signed = getattr(torch, array.dtype.removeprefix("u"))  # torch cannot fill most unsigned types.
        rows = torch.zeros(sets, triton.cdiv(size, 512) * 512, dtype=signed, device="cuda")
        if array.low != array.high:
            (rows.uniform_ if rows.is_floating_point() else rows.random_)(array.low, array.high)
        columns.append([row[:size].view(array.shape).view(dtype) for row in rows])
    return list(zip(*columns, strict=True))


def run(kernel, launch, arrays):
    kernel.launch(*launch.positional(arrays), **launch.keywords)


def launches_named(name):
    return [launch for launch in LAUNCHES if launch.family == name]


def try_launches(name):
    """Compile and run each launch of a family once, which fills the compilers' caches, and return an entry for each.

    Each call has a worker process of its own, so a kernel that faults spoils only the rest of its family.
    """
    compiled = []
    triton.knobs.compilation.listener = lambda metadata_group, **_: compiled.extend(
        path for name, path in metadata_group.items() if name.endswith(".ptx")
    )
    entries, first_outputs = [], {}
    for launch in launches_named(name):
        try:
            kernel, (arrays,) = launch.kernel.build(), device_arrays(launch, 1)
            run(kernel, launch, arrays)
            output = launch.output(arrays)
            first = first_outputs.setdefault(launch.problem, output).double()
            difference = ((output.double() - first).abs().max() / first.abs().max()).item()
            ptx = kernel.ptx if isinstance(launch.kernel, Cuda) else Path(compiled[-1]).read_text()
            entries.append({"ptx": ptx_digest(ptx), "difference": rounded(difference)})
        except Exception as error:
            entries.append(failure(error))
    return entries


class Timer:
    """Times launches by graph replay on the current stream, which must not be the default one."""

    def __init__(self):
        self.l2_bytes = torch.cuda.get_device_properties().L2_cache_size
        self.evictor = torch.ones(L2_MULTIPLE * self.l2_bytes // 4, device="cuda")
        self.kernel = functools.cache(lambda source: source.build())  # A kernel must outlive its graphs.

    def rotation(self, launch):
        return device_arrays(launch, min(max(math.ceil(self.evictor.nbytes / launch.nbytes), 2), MAX_LAUNCHES))

    def graph(self, launch, sets, count):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for arrays in itertools.islice(itertools.cycle(sets), count):
                run(self.kernel(launch.kernel), launch, arrays)
        finally:
            graph.capture_end()
        return graph

    def replay_times(self, graph, replays, evict):
        """Return the microseconds of each replay but the first. The host queues them all before it waits."""
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(replays + 1)]
        for start, end in spans:
            if evict:
                self.evictor.sum()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in spans[1:]]

    def time(self, launch, sets, cold):
        """Time the launch over the sets of arrays if `cold`, and otherwise on the first set alone."""
        run(self.kernel(launch.kernel), launch, sets[0])  # Modules must be loaded before a capture.
        (rough,) = self.replay_times(self.graph(launch, sets, 1), 1, evict=False)
        # A graph of one launch takes several microseconds longer than that launch does among others.
        count = min(math.ceil(REPLAY_MICROSECONDS / max(rough - 5, 1)), MAX_LAUNCHES)
        sets = sets[: count if cold else 1]
        count -= count % len(sets)
        exceeds_l2 = len(sets) * launch.nbytes >= self.evictor.nbytes
        times = self.replay_times(self.graph(launch, sets, count), REPLAYS, evict=cold and not exceeds_l2)
        median = statistics.median(times)
        return {
            "us": rounded(median / count),
            "spread": round((max(times) - min(times)) / median, 3),
            "launches": count,
            "sets": len(sets),
            "exceeds_l2": exceeds_l2,
        }

    def time_launch(self, launch):
        sets = self.rotation(launch)
        timings = {"cold": self.time(launch, sets, cold=True)}
        if launch.nbytes <= self.l2_bytes:
            timings["warm"] = self.time(launch, sets, cold=False)
        return timings


def rounded(number):
    return float(f"{number:.4g}")


def failure(error):
    return {"error": f"{type(error).__name__}: {error}"[:300]}


def measured(entry, measure, *args):
    """Add a measurement to the entry of a launch that ran, or else the reason why there is none."""
    try:
        return entry if "error" in entry else measure(*args) | entry
    except Exception as error:
        return failure(error)


def describe_machine():
    fields = "name", "driver_version", "power.limit", "clocks.max.sm", "clocks.max.memory"
    query = ["nvidia-smi", "--id=0", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]
    packages = "torch", "triton", "nvidia-cuda-nvrtc", "nvidia-nvjitlink"
    properties = torch.cuda.get_device_properties()
    return {
        **dict(zip(fields, subprocess.check_output(query, text=True).strip().split(", "), strict=True)),
        "multiprocessors": properties.multi_processor_count,
        "l2_bytes": properties.L2_cache_size,
        "date": time.strftime("%Y-%m-%d"),
        **{name: importlib.metadata.version(name) for name in packages},
    }


def save(recording, path):
    """Write JSON with one entry on each line."""
    sections = (
        f'"{section}": {{\n' + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n}"
        for section, entries in recording.items()
    )
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def record(names, path):
    started = time.monotonic()
    recording = {"machine": describe_machine(), "launches": {}}

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "tests.timings.catalog"])
    with context.Pool(maxtasksperchild=1) as pool:
        # The last families take the longest to compile, so they start first.
        tried = pool.map(try_launches, names[::-1], chunksize=1)[::-1]
    print(f"{time.monotonic() - started:4.0f} s  compiled", flush=True)

    torch.cuda.set_stream(torch.cuda.Stream())
    timer = Timer()
    for name, entries in zip(names, tried, strict=True):
        for launch, entry in zip(launches_named(name), entries, strict=True):
            recording["launches"][launch.name] = measured(entry, timer.time_launch, launch)
        save(recording, path)
        print(f"{time.monotonic() - started:4.0f} s  {name}", flush=True)
    return recording


def main():
    names = [family.name for family in FAMILIES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help="families")
    options = parser.parse_args()
    recording = record(options.only, options.out)
    entries = recording["launches"]
    errors = [f"{name}: {entry['error']}" for name, entry in entries.items() if "error" in entry]
    print(*errors, f"{len(entries) - len(errors)} recorded, {len(errors)} failed", sep="\n")
    raise SystemExit(bool(errors))


if __name__ == "__main__":
    main()
