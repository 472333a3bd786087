import pytest

import workbench as wb


@pytest.mark.parametrize(
    ("capability", "blocks", "threads"),
    [(80, 32, 2048), (86, 16, 1536), (89, 24, 1536), (90, 32, 2048), (100, 32, 2048), (120, 24, 1536)],
)
def test_what_a_multiprocessor_holds_is_as_nvidia_states(capability, blocks, threads):
    target = wb.Target("some", capability, 100, 101_376)
    assert (target.resident_blocks, target.resident_threads) == (blocks, threads)
