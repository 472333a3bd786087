"""CUDA tensors for the GPU tests. Importing this skips a module where torch is missing."""

import numpy as np
import pytest

from workbench.testing.assertions import assert_same_bits

torch = pytest.importorskip("torch", reason="torch is not installed")

NEEDS_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch was built without CUDA")]
DEVICE = "cuda"


def to_device(array):
    """A row-major copy."""
    bits = torch.from_numpy(array.copy().view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(DEVICE)


def to_host(tensor):
    bits = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return bits.numpy().copy().view(np.dtype(str(tensor.dtype).removeprefix("torch.")))


def assert_holds(tensor, expected):
    assert_same_bits(to_host(tensor), expected if isinstance(expected, np.ndarray) else to_host(expected))


def shifted(tensor, elements):
    """A copy of a dense tensor that starts `elements` into its allocation, and ends with it."""
    memory = tensor.new_empty(elements + tensor.numel())
    return memory.as_strided(tensor.shape, tensor.stride(), elements).copy_(tensor)


def cancelling(m, k, n, dtype=torch.bfloat16, *, k_major=True, seed=0):
    """x and w whose products cancel in pairs, so that a result shows the order of its sum."""
    generator = torch.Generator(DEVICE).manual_seed(seed)
    x, w = (torch.randn(lines, k, dtype=dtype, device=DEVICE, generator=generator) for lines in (m, n))
    half = k // 2
    order = torch.randperm(half, device=DEVICE, generator=generator)
    x[:, half : 2 * half] = x[:, order]
    w[:, half : 2 * half] = -w[:, order]
    x[:, 2 * half :] *= 2**-12
    return x, w.T if k_major else w.T.contiguous()
