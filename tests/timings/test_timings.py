"""The timed launches are right on the emulator, and the recordings cover them."""

import numpy as np
import pytest

pytest.importorskip("triton")

from tests.timings.catalog import CARDS, FAMILIES, HELD_OUT, LAUNCHES, recording
from tests.timings.launches import tiles

each_card = pytest.mark.parametrize("card", CARDS)
each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)


def test_a_third_of_the_families_are_held_out():
    assert 3 * len(HELD_OUT) == len({family.name for family in FAMILIES}) == len(FAMILIES)


@each_card
def test_every_launch_has_a_recording(card):
    recorded = recording(card)
    assert card.upper() in recorded["machine"]["name"]
    assert list(recorded["launches"]) == [launch.name for launch in LAUNCHES]
    for launch in LAUNCHES:
        entry = recorded["launches"][launch.name]
        assert entry["cold"]["us"] > 0
        assert ("warm" in entry) == (launch.nbytes <= recorded["machine"]["l2_bytes"])


@each_card
def test_versions_agreed_on_the_gpu(card):
    entries = recording(card)["launches"]
    for family in FAMILIES:
        assert max(entries[launch.name]["difference"] for launch in family.launches) <= family.tolerance, family.name


@each_family
def test_versions_take_the_same_arrays(family):
    for problem in family.problems:
        first, *others = family.launches_of(problem)
        assert all(launch.arrays == first.arrays for launch in others)


@each_family
def test_small_problem_matches_numpy(family):
    launch = family.launches_of(family.small)[-1]
    arrays = launch.host_arrays()
    widened = [array.astype(np.int64 if array.dtype.kind in "iu" else np.float64) for array in arrays]
    expected = family.reference(*launch.arguments(widened))
    launch.kernel.build().launch(*launch.positional(arrays), **launch.keywords, backend="ptx", check=True)
    error = np.abs(launch.output(arrays).astype(np.float64) - expected).max()
    assert error <= family.tolerance * np.abs(expected).max()


def test_a_partial_tile_is_refused():
    with pytest.raises(ValueError, match="100 is not a multiple of the tile 32"):
        tiles(100, 32)
