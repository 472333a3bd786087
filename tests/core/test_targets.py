import pytest

import workbench as wb
from workbench.core.architectures import ARCHITECTURES, HOPPER
from workbench.core.targets import as_target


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


def test_hoppers_arithmetic_stands_in_for_the_others():
    assert [row.name for row in ARCHITECTURES.values() if row.own_sums] == ["sm_90a"]
