"""Faults in the use of Blackwell's tensor memory, and what counters, traces and the debugger show of it."""

import numpy as np
import pytest
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

import workbench as wb
from tests.emulator.sanitizer.twins import Twins
from workbench import viz

TWINS = Twins("tensor_memory.cu", "float*")
COMMIT = "race.*tcgen05.commit"
REPORTS = {
    "another_warps_rows": "out_of_bounds.*reaches only the 32 rows",
    "past_the_allocation": "out_of_bounds.*from column 60 on, some are not allocated",
    "never_freed": "trap.*exits while it holds tensor memory",
    "freed_twice": "out_of_bounds.*already freed",
    "odd_number_of_columns": "trap.*not 96",
    "allocation_after_relinquishing": "trap.*given up its permit",
    "more_than_there_is": "deadlock.*more tensor memory than is free",
    "first_product_accumulates": "uninitialized.*tensor memory at column 0",
    "column_beyond_the_product": "uninitialized.*tensor memory at column 32",
    "load_before_the_wait": COMMIT,
    "commit_before_the_last_product": COMMIT,
    "operand_refilled_too_soon": COMMIT,
    "freed_under_a_product": "race.*this dealloc of.*tcgen05.commit",
    "freed_under_another_warps_load": "(race|out_of_bounds).*tensor memory",
    "store_without_its_wait": "race.*Put tcgen05.wait::st",
    "load_without_its_wait": "race.*Put tcgen05.wait::ld",
    "scales_changed_in_flight": COMMIT,
    "no_proxy_fence": "race.*Put fence.proxy.async",
    "scales_differ_between_quarters": "trap.*differ between the quarters",
    "shape_that_does_not_exist": "trap.*M must be 64 or 128, not 256",
    "descriptor_of_a_wgmma": "trap.*1 in bits 46 to 48",
    "pair_whose_peer_is_not_ready": "race",
    "pair_whose_peer_does_not_wait": COMMIT,
    "pair_that_allocates_at_once": "race.*may not have started",
}
ONLY_STRICT = "pair_that_allocates_at_once"


def arguments(name):
    blocks = 2 if name.startswith("pair") else 1
    return (blocks, 128, np.zeros(256, "f4")), {"cluster": blocks, "target": "B200"}


def launch(name, *, bug, **options):
    args, keywords = arguments(name)
    return args[2], TWINS.kernel(name, bug).launch(*args, **keywords, **options)


@pytest.mark.parametrize("name", TWINS.names)
def test_a_correct_kernel_passes_both_levels_and_its_twin_is_reported_at_its_lines(name):
    for seed in (0, -1, 1):
        results = [launch(name, bug=False, seed=seed, check=check)[0].tolist() for check in (False, True, "strict")]
        assert results[0] == results[1] == results[2]
        with pytest.raises(wb.KernelFault, match=f"^{REPORTS[name]}") as raised:
            launch(name, bug=True, seed=seed, check="strict" if name == ONLY_STRICT else True)
        assert TWINS.marked_lines(name) <= set(raised.value.lines), raised.value


def test_a_pair_may_allocate_at_once_as_cutes_tutorials_do():
    assert not launch(ONLY_STRICT, bug=True)[1].allowed


def test_a_pair_needs_a_cluster():
    with pytest.raises(wb.KernelFault, match="clusters of an even size"):
        TWINS.kernel(ONLY_STRICT, False).launch(1, 128, np.zeros(1, "f4"), target="B200")


def test_hopper_refuses_it():
    with pytest.raises(wb.InvalidConfig, match="compiled for sm_100a, which H100 cannot run"):
        TWINS.kernel("never_freed", False).launch(1, 128, np.zeros(1, "f4"))


def test_counters_and_the_trace_cover_it():
    y, run = launch("first_product_accumulates", bug=False, count=True, trace=True)
    assert set(y[:128]) == {16}
    assert (run.counters["tensor_core_instructions"], run.counters["tensor_core_multiply_adds"]) == (
        2,
        2 * 128 * 32 * 16,
    )
    assert (run.counters["tensor_memory_store_bytes"], run.counters["tensor_memory_load_bytes"]) == (
        2 * 128 * 32 * 4,
        512,
    )
    loads = run.trace[(run.trace["space"] == "tensor") & (run.trace["op"] == "load")]
    assert sorted(zip(loads["warp"], loads["index"], strict=True)) == [(row // 32, row) for row in range(0, 128, 4)]


def test_the_debugger_shows_it():
    args, keywords = arguments(name := "first_product_accumulates")
    with TWINS.kernel(name, False).debug(*args, **keywords) as debugger:
        debugger.to_line(max(TWINS.marked_lines(name)))
        cells = debugger.tensor_memory()
    assert cells.shape == (128, 512)
    assert (cells[:, :32] == 16).all()


def test_the_figure_shows_who_touches_which_cells():
    run = launch("first_product_accumulates", bug=False, trace=True)[1]
    for op, names, columns in (("store", ["tensor cores"], 32), ("load", [f"warp {w}" for w in range(4)], 1)):
        ax = viz.tensor_memory(run, op=op, ax=Figure().subplots())
        image = ax.images[0].get_array()
        assert [text.get_text() for text in ax.get_legend().get_texts()] == names
        assert (image != to_rgba(viz.style.PAPER)).any(axis=2).sum(axis=1).tolist() == [columns] * 128
