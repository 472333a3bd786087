from pathlib import Path

import numpy as np
import softmax_spec
from hypothesis import given

import workbench as wb
from workbench import testing

KERNEL = wb.Kernel.from_cuda(Path(__file__).with_name("softmax.cu"))
ROWS = testing.arrays(np.float32, (testing.extents(3), testing.extents(600, tile=softmax_spec.THREADS)))


def softmax(x, **keywords):
    rows, n = x.shape
    return testing.Call(KERNEL, rows, softmax_spec.THREADS, x, wb.Out(np.empty_like(x)), n, **keywords)


def numpy_softmax(x):
    powers = np.exp(x.astype(float) - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


@given(x=ROWS, seed=testing.schedules())
def test_it_has_the_bits_of_its_spec(compiled_backend, x, seed):
    testing.assert_matches(softmax(x, backend=compiled_backend, seed=seed), softmax_spec.softmax)


@given(x=ROWS)
def test_it_is_close_to_numpy(compiled_backend, x):
    # The exponent is rounded three times, and exp multiplies that error by the exponent: by up to 104 before underflow.
    testing.assert_matches(softmax(x, backend=compiled_backend), numpy_softmax, ulps=3 * 104 + 32)


def test_it_uses_memory_well():
    call = softmax(np.ones((2, 500), np.float32))
    testing.assert_no_bank_conflicts(call)
    testing.assert_coalesced(call)
