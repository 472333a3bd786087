"""The sanitizer on CUDA: correct idioms raise no alarm in any order, and the same with one fault are reported."""

import numpy as np
import pytest

import workbench as wb
from tests.emulator.sanitizer.twins import Twins

TWINS = Twins("twins.cu", "const int*, int*, int*")
NAMES = TWINS.names
UNDEFINED = NAMES[NAMES.index("unwritten_rows") : NAMES.index("outside_own_mask")]
KINDS = dict.fromkeys([*UNDEFINED, "early_exit", "cub_partial_tile"], "uninitialized")
KINDS |= dict.fromkeys(["outside_own_mask", "masks_differ", "source_outside_mask"], "bad_shuffle")
KINDS |= {"barriers_apart": "divergent_barrier"}
GRIDS = dict.fromkeys(["counter_read_early", "last_block", "spin_lock", "chain_of_blocks", "swap_loop", "grid_wide"], 5)
GRIDS |= {"bytes_in_place": 2, "remote_shared": 4, "same_copy_twice": 2, "float_ticket": 2, "owner_exits": 4}
OPTIONS = {"remote_shared": {"cluster": 2}, "owner_exits": {"cluster": 2}, "grid_wide": {"cooperative": True}}


def launch(name, *, bug, **options):
    x, y, zeros = np.arange(3, 259, dtype="i4"), np.empty(1024, "i4"), np.zeros(1024, "i4")
    block = 160 if name == "wgmma_stage" else 128
    TWINS.kernel(name, bug).launch(GRIDS.get(name, 1), block, x, wb.Out(y), zeros, **OPTIONS.get(name, {}), **options)
    return y, zeros


@pytest.mark.parametrize("name", NAMES)
def test_a_correct_kernel_raises_no_alarm_and_gives_the_unchecked_bits(name):
    for seed in range(4):
        checked, unchecked = (launch(name, bug=False, seed=seed, check=check) for check in (True, False))
        np.testing.assert_array_equal(checked, unchecked)


@pytest.mark.parametrize("name", NAMES)
def test_its_faulty_twin_is_reported_in_every_order(name):
    for seed in range(4):
        with pytest.raises(wb.KernelFault) as raised:
            launch(name, bug=True, seed=seed)
        fault = raised.value
        assert fault.kind == KINDS.get(name, "race"), fault
        assert TWINS.marked_lines(name) <= set(fault.lines), fault
        assert len(str(fault)) < 1500


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in NAMES if name != "shared_lock"])  # whose result depends on the order
def test_a_gpu_gives_the_same_bits_for_the_correct_kernel(name):
    np.testing.assert_array_equal(launch(name, bug=False, backend="gpu"), launch(name, bug=False))
