"""Proxies, scopes, waits, lifetimes and the rules of single instructions, each at its level."""

import re

import numpy as np
import pytest

import workbench as wb
from tests.emulator.sanitizer.twins import Twins

TWINS = Twins("memory_model.cu", "const __grid_constant__ Map, int*, int*, int*")
SEEDS = (0, -1, 1)
SHARED_FENCE = r"Put fence.proxy.async.shared::cta after line"
# What each report says, starting with its kind.
DEFAULT = {
    "stores_then_bulk_store": f"race.*{SHARED_FENCE}",
    "fence_in_empty_loop": f"race.*{SHARED_FENCE}",
    "fence_before_the_barrier_by_one": f"race.*{SHARED_FENCE}",
    "stores_then_wgmma": f"race.*wgmma read.*{SHARED_FENCE}",
    "fence_for_the_wrong_space": "race.*Put fence.proxy.async.global",
    "flag_then_bulk_load": "race.*Put fence.proxy.async.global",
    "wait_after_the_loop": "race.*still in flight",
    "only_the_sender_waits": "race",
    "flag_after_source_read": "race.*no .read",
    "own_load_after_source_read": "race.*no .read",
    "source_changed_in_flight": "race.*a copy from it",
    "cp_async_source_changed": "race.*a copy from it",
    "no_barrier_after_init": "race.*__syncthreads",
    "map_not_acquired": "race.*fence.proxy.tensormap",
    "map_from_another_block": "race.*fence.proxy.tensormap",
    "map_changed_under_a_store": "race.*in flight",
    "map_changed_under_a_load": "race.*a copy",
    "map_in_shared_memory": "trap.*in shared memory",
    "map_in_local_memory": "trap.*__grid_constant__",
    "store_at_negative_corner": "out_of_bounds.*below 0",
    "cached_load_after_flag": "race.*read-only cache",
    "cached_load_in_place": "race.*read-only cache",
    "semaphore_without_fence": r"race.*put __threadfence\(\) before it",
    "volatile_data_without_fence": "race.*may be stale",
    "block_fence_in_a_cluster": "race.*does not reach this block",
    "peer_not_started": "race.*may not have started",
    "peer_may_exit": "race.*may have exited",
    "arrival_at_a_departed_peer": "race.*may have exited",
    "exit_with_load_in_flight": "race.*may exit while this copy",
    "exit_with_source_in_flight": "race.*may exit while this copy",
    "registers_oversubscribed": "deadlock.*setmaxnreg",
    "wgmma_in_three_warps": "divergent_barrier.*part of a warpgroup",
    "one_barrier_two_counts": "divergent_barrier.*another thread count",
    "cluster_wait_without_arrival": "divergent_barrier.*without having arrived",
    "wait_at_a_peer": "trap.*another block's mbarrier",
    "into_the_next_local_array": "out_of_bounds.*byte 32 of a local array that has 32 bytes",
    "into_the_next_parameter": "out_of_bounds.*byte 128 of a parameter that has 128 bytes",
}
STRICT = {
    "loads_then_refill": f"race.*{SHARED_FENCE}",
    "cp_async_then_wgmma": f"race.*{SHARED_FENCE}",
    "barrier_in_place_of_mbarrier": "race.*mbarrier",
    "ticket_without_acquire": "race.*does not acquire",
    "block_atomics_between_blocks": "race.*The scope of one",
    "relaxed_cluster_barrier": "race.*is .relaxed",
    "remote_arrival_at_block_scope": "race.*Make it .release.cluster",
    "init_without_its_fence": "race.*is .relaxed",
    "one_lane_arrives": "race.*only for itself",
    "one_lane_waits": "race.*Only another lane",
    "one_lane_signals": "race.*if one thread signals for others",
    "exit_with_store_in_flight": "race.*End with cp.async.bulk.wait_group.read",
    "no_fence_after_scaling": "race.*Put wgmma.fence",
    "warps_at_two_barriers": "divergent_barrier.*different __syncthreads",
    "two_arrivals_in_a_phase": "divergent_barrier.*again before it has opened",
    "phase_that_nothing_sees": "race.*no thread has waited",
    "arrival_that_must_not_complete": "trap.*noComplete",
    "source_longer_than_copy": "out_of_bounds.*src-size",
}
IN_TWO_BLOCKS = {
    *("flag_then_bulk_load", "flag_after_source_read", "map_from_another_block", "cached_load_after_flag"),
    *("semaphore_without_fence", "volatile_data_without_fence", "ticket_without_acquire", "one_lane_signals"),
    "block_atomics_between_blocks",
}
IN_A_CLUSTER = {
    *("barrier_in_place_of_mbarrier", "block_fence_in_a_cluster", "relaxed_cluster_barrier", "init_without_its_fence"),
    *("remote_arrival_at_block_scope", "peer_not_started", "peer_may_exit", "arrival_at_a_departed_peer"),
    *("exit_with_source_in_flight", "cluster_wait_without_arrival", "wait_at_a_peer"),
}


def launch(name, *, bug, **options):
    mapped, x = np.arange(64, dtype="i4"), np.arange(3, 259, dtype="i4")
    y, zeros = np.zeros((2, 512), "i4")
    blocks = 1 + (name in IN_TWO_BLOCKS | IN_A_CLUSTER)
    threads, cluster = 384 if name == "registers_oversubscribed" else 128, 2 if name in IN_A_CLUSTER else None
    TWINS.kernel(name, bug).launch(
        blocks, threads, wb.TensorMap(mapped, (32,)), x, y, zeros, cluster=cluster, **options
    )
    return mapped.tolist(), x.tolist(), y.tolist()


def test_every_kernel_has_a_level():
    assert sorted(TWINS.names) == sorted([*DEFAULT, *STRICT])


@pytest.mark.parametrize("name", TWINS.names)
def test_a_correct_kernel_passes_both_levels_and_gives_the_unchecked_bits(name):
    for seed in SEEDS:
        unchecked = launch(name, bug=False, seed=seed, check=False)
        for check in (True, "strict"):
            assert launch(name, bug=False, seed=seed, check=check) == unchecked


@pytest.mark.parametrize("name", TWINS.names)
def test_its_faulty_twin_is_reported_in_every_order_with_its_cure(name):
    for seed in SEEDS:
        for check in ("strict", True)[: 1 + (name in DEFAULT)]:
            with pytest.raises(wb.KernelFault, match=f"^{(DEFAULT | STRICT)[name]}") as raised:
                launch(name, bug=True, seed=seed, check=check)
            fault, cures = raised.value, TWINS.marked_lines(name, "// ?")
            assert TWINS.marked_lines(name) <= set(fault.lines), fault
            assert cures <= set(map(int, re.findall(r"on line (\d+)", str(fault)))), fault


@pytest.mark.parametrize("name", STRICT)
def test_the_default_level_lets_the_manuals_letter_pass(name):
    assert launch(name, bug=True) == launch(name, bug=True, check=False)


def test_check_takes_no_other_word():
    with pytest.raises(ValueError, match='True, False or "strict"'):
        launch("peer_may_exit", bug=False, check="lenient")


def test_a_flag_that_announces_nothing_lets_volatile_data_be_stale():
    """Relaxation algorithms read whatever is there. Only a flag or a ticket shows that a hand-over is meant."""
    kernel = wb.Kernel.from_cuda("""__global__ void relax(volatile int* labels) {
      for (int round = 0; round < 2; ++round) labels[blockIdx.x] = min(labels[0], labels[blockIdx.x]);
    }""")
    kernel.launch(4, 1, labels := np.arange(4, dtype="i4"))
    assert not labels.any()


ONE_ARRAY_AND_THEN_THE_OTHER = (
    "float s = 0; for (int i = 0; i < n; ++i) a[i] = y[i]; for (int i = 0; i < n; ++i) s += a[i * 3 % n];"
    "for (int i = 0; i < n; ++i) b[i] = s * y[i]; for (int i = 0; i < n; ++i) y[i] = b[n - 1 - i];"
)


@pytest.mark.parametrize(
    ("overrun", "harmless"),
    [
        (
            "struct S { int a[4], b[4]; }; #__shared__ S s; s.a[t] = t; __syncthreads(); y[t] = s.a[n - t];",
            "struct S { int a[8]; }; #__shared__ S s; s.a[t] = t; __syncthreads(); y[t] = s.a[n - t];",
        ),
        ("struct P { int a[4], b; }; #y[t] = p.a[n];", "struct P { int a[5]; }; #y[t] = p.a[n];"),
        (
            f"#int a[8], b[16]; {ONE_ARRAY_AND_THEN_THE_OTHER}",
            f"#int a[16], b[16]; {ONE_ARRAY_AND_THEN_THE_OTHER}",
        ),
    ],
    ids=["member of a shared struct", "member of a parameter", "local arrays that share their space"],
)
def test_the_ptx_cannot_show_some_overruns(overrun, harmless):
    def instructions(text):
        types, body = text.split("#")
        parameter = "P p, " * ("struct P" in types)
        ptx = wb.Kernel.from_cuda(
            f"{types}\n__global__ void k({parameter}int* y, int n) {{ [[maybe_unused]] int t = threadIdx.x; {body} }}"
        ).ptx
        return re.sub(r"\.loc\b.*", "", ptx[ptx.index("entry _Z1k") :].partition("ret;")[0])

    assert instructions(overrun) == instructions(harmless)
