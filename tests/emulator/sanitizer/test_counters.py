import json

import numpy as np
import pytest

import workbench as wb
from tests import access_patterns
from tests.corpus import NAMES, Case
from workbench.emulator.lanes import u16, u32

PATTERNS = json.loads(access_patterns.RECORD.read_text("utf-8"))["patterns"]


@pytest.mark.parametrize("language", ["ptx", "cu"])
@pytest.mark.parametrize("name", [name for name in NAMES if "counters" in Case(name).about])
def test_the_corpus_has_the_profilers_counts(name, language):
    case = Case(name)
    run, totals = case.launch(case.kernel(language), count=True), dict(case.about["counters"])
    lines = totals.pop("by_line")
    assert {name: run.counters[name] for name in totals} == totals
    for line in lines:
        unit, op = "sectors" if "sectors" in line else "wavefronts", line["op"].replace("ldmatrix", "shared_load")
        assert run.by_line[line["line"]][f"{op}_{unit}"] == line[unit], line


def recorded_counters(run):
    return {name: run.counters[name] for name in access_patterns.METRICS if run.counters[name]}


def test_random_accesses_have_the_profilers_counts():
    assert len(PATTERNS) >= 200
    for pattern in PATTERNS:
        assert recorded_counters(access_patterns.launch(pattern, check=False, count=True)) == pattern["counters"], (
            pattern
        )


@wb.Kernel.from_spec
def one_access(w, memory, *, name, offset, active):
    space, op, width = name.split("_")
    tile = w.shared(access_patterns.BYTES, np.uint8)
    if space == "ldmatrix":
        tile.view(u16).load_matrices(offset(w) // 2, {"x1": 1, "x2": 2}.get(op, 4), op == "transposed")
        return
    size = min(int(width), 4)
    pointer, count = (tile if space == "shared" else memory).view(f"u{size}"), int(width) // size
    with w.where((u32(active) >> w.lane) & 1):
        at = offset(w) // size
        {"load": pointer.load, "store": lambda at, n: pointer.store(at, [0] * n), "atomic": pointer.atomic_add}[op](
            at, count
        )


def test_a_spec_kernel_has_them_too():
    patterns = [pattern for pattern in PATTERNS if not pattern["kernel"].startswith(("copy", "stmatrix"))]
    for pattern in patterns:

        def offset(w):
            return sum(np.where(w.lane == lane, byte, 0) for lane, byte in enumerate(pattern["offsets"]))

        memory, options = (
            np.zeros(access_patterns.BYTES, "u1"),
            {"name": pattern["kernel"], "active": pattern["active"]},
        )
        run = one_access.launch(1, 32, memory, offset=offset, check=False, count=True, **options)
        assert recorded_counters(run) == pattern["counters"], pattern


HALVES = """__global__ void halves(const volatile float* x, float* y) {
  float value = x[threadIdx.x];
  if (threadIdx.x % 32 < 8)
    y[threadIdx.x * 8] = value;
}"""


def test_lines_add_up_and_print_as_a_table():
    run = wb.Kernel.from_cuda(HALVES).launch(1, 64, np.ones(65, "f4")[1:], np.zeros(512, "f4"), count=True)
    assert (run.by_line[3]["lane_utilisation"], run.by_line[4]["lane_utilisation"]) == (1, 0.25)
    assert (run.counters["global_load_sectors"], run.counters["global_load_bytes"]) == (10, 256)
    assert (run.counters["global_store_sectors"], run.counters["global_store_bytes"]) == (16, 64)
    assert run.counters["instructions"] == sum(line["instructions"] for line in run.by_line.values())
    (row,) = [line.split() for line in repr(run).splitlines() if line.endswith("= value;")]
    assert (row[0], *row[2:6]) == ("4", "25%", "2", "16", "64")


@pytest.mark.parametrize(
    ("name", "work"),
    [("wmma_f16", 32 * 32 * 48), ("wgmma_plain_layout", 64 * 16 * 32), ("triton_matmul_f16", 64 * 64 * 128)],
)
def test_tensor_core_work_covers_the_product(name, work):
    case = Case(name)
    counters = case.launch(case.kernel("ptx"), count=True).counters
    assert counters["tensor_core_multiply_adds"] == work
    assert 0 < counters["tensor_core_instructions"] < counters["instructions"]


SPILLS = """__global__ void __launch_bounds__(1024, 2) spills(float* x) {
  __shared__ float tile[3000];
  float kept[48];
  for (int i = 0; i < 48; ++i) kept[i] = ((volatile float*)x)[i];
  tile[threadIdx.x] = 1;
  __syncthreads();
  for (int i = 0; i < 48; ++i) ((volatile float*)x)[i] = kept[48 - 1 - i] * tile[i];
}"""


def test_registers_spills_and_occupancy_come_from_the_assembler():
    kernel = wb.Kernel.from_cuda(SPILLS)
    for each in kernel, wb.Kernel.from_ptx(kernel.ptx):
        counters = each.launch(1, 64, np.ones(48, "f4"), count=True, check=False).counters
        assert (counters["registers"], counters["shared_bytes"]) == (32, 12_000)
        assert counters["spill_store_bytes"] >= 4 * (48 - 32)
        assert (counters["blocks_per_multiprocessor"], counters["occupancy"]) == (17, 17 / 32)


@pytest.mark.gpu
@pytest.mark.parametrize("registers", [24, 40, 72, 128, 255])
def test_occupancy_is_the_drivers(registers):
    from cuda.bindings import driver

    from workbench.gpu.device import current_gpu

    text = SPILLS.replace("__launch_bounds__(1024, 2)", f"__maxnreg__({registers})").replace("48", "250")
    kernel, gpu = wb.Kernel.from_cuda(text), current_gpu()
    kernel.launch(1, 256, np.ones(256, "f4"), backend="gpu")
    code = kernel._launcher.build(gpu.target.arch).code
    function = code.module.on(gpu).function(code.symbol)
    for threads in 32, 96, 160, 256:
        for shared in 0, 5_000, 30_001:
            options = {"shared_bytes": shared, "target": gpu.target, "count": True, "check": False}
            run = kernel.launch(1, threads, np.ones(256, "f4"), **options)
            with gpu.entered():
                _, blocks = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared)
            assert run.counters["blocks_per_multiprocessor"] == blocks


def test_a_run_that_did_not_count_says_so():
    run = wb.Kernel.from_cuda(HALVES).launch(1, 32, np.ones(32, "f4"), np.zeros(512, "f4"))
    assert repr(run) == "halves ran on ptx: grid (1, 1, 1), block (32, 1, 1)"
    for name, keyword in ("counters", "count"), ("by_line", "count"), ("trace", "trace"):
        with pytest.raises(AttributeError, match=f"{keyword}=True"):
            getattr(run, name)
