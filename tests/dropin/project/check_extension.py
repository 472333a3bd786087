"""A torch extension, built as for a GPU."""

from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import load_inline

import workbench as wb

SOURCE = Path(__file__).with_name("extension.cu")
extension = load_inline(
    "checked",
    "torch::Tensor twice(torch::Tensor, int64_t, int64_t); torch::Tensor remembered(torch::Tensor);"
    "uint64_t drawn_seed();",
    f'#include "{SOURCE.name}"',
    functions=["twice", "remembered", "drawn_seed"],
    extra_include_paths=[str(SOURCE.parent)],
    extra_cuda_cflags=["--use_fast_math -DUNUSED=1"],
)


def ramp(n=4, dtype=torch.float32):
    return torch.arange(n, dtype=dtype, device="cuda")


@pytest.mark.parametrize("x", [ramp(), ramp(8, torch.half)[::2], ramp(4, torch.double).requires_grad_()])
def test_a_function_gives_a_device_tensor(x):
    y = extension.twice(x, 4, 32)
    assert (y.is_cuda, y.tolist()) == (True, (2 * x).tolist())


def test_its_own_checks_see_where_a_tensor_is():
    with pytest.raises(RuntimeError, match="x must be a CUDA tensor"):
        extension.twice(torch.ones(4), 4, 32)


def test_an_overrun_is_reported_at_the_kernel_and_both_launching_lines():
    with pytest.raises(wb.KernelFault, match=r"(?s)argument 1\[4\].*// doubles.*check_extension.py.*in twice\b"):
        extension.twice(ramp(), 5, 32)
    assert extension.twice(ramp(), 4, 32).equal(2 * ramp())


def test_what_it_leaves_unwritten_is_undefined():
    partly = extension.twice(ramp(), 3, 32)
    assert extension.twice(partly, 3, 32)[:3].tolist() == [0, 4, 8]
    with pytest.raises(wb.KernelFault, match="uninitialized"):
        extension.twice(partly, 4, 32)


def test_a_failed_launch_is_not_ignored():
    with pytest.raises(wb.InvalidConfig, match="1,025"):
        extension.twice(ramp(), 4, 1025)


def test_a_tensor_that_it_keeps():
    assert [extension.remembered(ramp() + n).tolist() for n in (1, 2)] == [[0] * 4, [2, 4, 6, 8]]
    with pytest.raises(wb.HostFault, match="cudaMemcpy writes 20 bytes"):
        extension.remembered(ramp(5))


def test_its_random_numbers_follow_the_seed():
    torch.manual_seed(1)
    first, second = extension.drawn_seed(), extension.drawn_seed()
    torch.manual_seed(1)
    assert extension.drawn_seed() == first != second


def test_an_operator_takes_the_kernel_for_its_device():
    assert torch.ops.checked.scale(ramp()).equal(2 * ramp())
    assert torch.ops.checked.scale(torch.ones(2)).numpy().tolist() == [3, 3]


def test_an_autograd_function_in_cpp_runs_its_kernels_backward():
    x = ramp().requires_grad_()
    with pytest.raises(wb.KernelFault, match=r"argument 1 of the forward\[4\]"):
        torch.ops.checked.square(x, 5).sum().backward()
    torch.ops.checked.square(torch.ops.checked.square(x, 4) + 0, 4).sum().backward()
    assert x.grad.equal(4 * x**3)
    assert torch.autograd.gradcheck(lambda x: torch.ops.checked.square(x, 4), x.double())
