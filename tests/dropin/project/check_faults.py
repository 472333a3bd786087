"""Each of these passes on a GPU, or does on most runs. None passes under --emulate."""

import kernels
import pytest
import torch


def test_overrun():
    assert kernels.scale(torch.ones(100, device="cuda"), 2.0, GUARDED=False).sum() == 200


def test_race():
    for _ in range(2):
        kernels.last_wins[(2,)](y := torch.zeros(1, dtype=torch.int32, device="cuda"))
        assert y.item() in (0, 1)


def test_unwritten():
    partly_written = kernels.scale(torch.ones(100, device="cuda"), 2.0, n=90)
    assert kernels.scale(partly_written, 2.0)[:90].sum() == 360


def test_tuning():
    assert kernels.tuned_sum(torch.ones(100, device="cuda")) >= 100


def test_caught():
    assert kernels.scale_or_fall_back(torch.ones(100, device="cuda"), 2.0).sum() == 200


def test_too_large():
    kernels.spin[(100_000,)](y := torch.empty(100_000, device="cuda"), 10_000)
    assert (y == 2).all()


@pytest.fixture
def y():
    yield (y := torch.empty(1, device="cuda"))
    kernels.spin[(1,)](y, 10_000)


def test_too_many_launches(y):
    for _ in range(2_000):
        kernels.spin[(1,)](y, 10_000)
