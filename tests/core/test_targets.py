import numpy as np
import pytest

import workbench as wb
from workbench.core.architectures import ARCHITECTURES, HOPPER
from workbench.core.layouts import Layout
from workbench.core.targets import as_target
from workbench.gpu.device import needs_bit_85_cleared


@pytest.mark.parametrize(
    ("capability", "blocks", "threads"),
    [(80, 32, 2048), (86, 16, 1536), (89, 24, 1536), (90, 32, 2048), (100, 32, 2048), (120, 24, 1536)],
)
def test_what_a_multiprocessor_holds_is_as_nvidia_states(capability, blocks, threads):
    target = wb.Target("some", capability, 100, 101_376)
    assert (target.architecture.resident_blocks, target.architecture.resident_threads) == (blocks, threads)


@pytest.mark.parametrize(
    ("capability", "name"), [(80, "sm_80"), (87, "sm_87"), (90, "sm_90a"), (100, "sm_100a"), (120, "sm_120a")]
)
def test_a_target_has_the_compilers_name_for_its_capability(capability, name):
    assert wb.Target("some", capability, 100, 101_376).arch == name


def test_an_h200_is_a_hopper():
    assert as_target("H200").architecture is as_target("sm_90").architecture is HOPPER


def test_only_recorded_arithmetic_is_held_against_a_card():
    assert [row.capability for row in ARCHITECTURES.values() if row.is_recorded] == [80, 86, 89, 90, 100]
    assert not wb.Target("some", 121, 48, 101_376).architecture.is_recorded


@pytest.mark.parametrize(
    ("arch", "cards"),
    [("sm_89", "L40S H100 B200 RTX5090"), ("sm_90a", "H100"), ("sm_100f", "B200"), ("sm_100", "B200 RTX5090")],
)
def test_a_suffix_ties_ptx_to_an_architecture_or_a_family(arch, cards):
    assert [x for x in ("A100", "L40S", "H100", "B200", "RTX5090") if as_target(x).can_run(arch)] == cards.split()


def test_small_tensors_need_the_workaround_on_blackwell():
    small, large = (Layout.dense((rows, 128), np.dtype("f4")) for rows in (255, 256))
    assert needs_bit_85_cleared(as_target("B200"), small)
    assert not needs_bit_85_cleared(as_target("B200"), large)
    assert not needs_bit_85_cleared(as_target("H100"), small)
