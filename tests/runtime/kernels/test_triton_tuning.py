"""A checked launch of an autotuned kernel does what Triton's tuner would."""

import numpy as np
import pytest

import workbench as wb
from workbench import testing

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.filterwarnings("error::workbench.KernelWarning")


@triton.jit
def work(x, y, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 256)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, None if KIND == "unmasked" else at < n)
    if KIND == "sum":
        tl.atomic_add(y, tl.sum(tl.where(at < n, values, 0)))
    elif KIND == "negate":
        tl.store(x + at, -values, at < n)
    elif KIND == "partial sums":
        tl.store(y + tl.program_id(0), tl.sum(tl.where(at < n, values, 0)))
    else:
        tl.store(y + at, values + (BLOCK == 128 and KIND == "wrong"), at < n)


def tuned(blocks=(32, 256, 128), **options):
    return wb.Kernel.from_triton(triton.autotune([triton.Config({"BLOCK": x}) for x in blocks], ["n"], **options)(work))


def grid(meta):
    return (triton.cdiv(96, meta["BLOCK"]),)


def launch(kernel, kind, **keywords):
    kernel.launch(grid, x := np.ones(96, "f4"), y := np.zeros(96, "f4"), 96, kind, **keywords)
    return x, y


def test_a_fault_under_any_configuration_is_found():
    kernel = tuned()
    with pytest.raises(wb.KernelFault, match=r"under the configuration \(BLOCK: 128"):
        launch(kernel, "unmasked")
    for keywords in {"config": kernel.configs[0]}, {"check": False}, {"BLOCK": 32}:
        assert launch(kernel, "unmasked", **keywords)[1].all()


@pytest.mark.parametrize(
    ("kind", "blocks", "name", "result"),
    [
        ("sum", (32, 128), "y", (96, 96)),
        ("negate", (32, 128), "x", (-96, 0)),
        ("partial sums", (128, 32), "y", (96, 96)),
    ],
)
def test_an_argument_that_tuning_would_corrupt_is_named(kind, blocks, name, result):
    with pytest.warns(wb.KernelWarning, match=rf"would corrupt {name}:.*restore_value=\['{name}'\]"):
        assert tuple(array.sum() for array in launch(tuned(blocks), kind)) == result
    assert tuple(array.sum() for array in launch(tuned(blocks, restore_value=[name]), kind)) == result


@pytest.mark.parametrize(
    "options",
    [{"reset_to_zero": ["y"]}, {"pre_hook": lambda args, reset_only=False: args["y"].fill(0)}, {"blocks": [32]}],
    ids=["reset_to_zero", "a hook", "one configuration"],
)
def test_a_sum_that_tuning_leaves_alone_raises_no_alarm(options):
    assert launch(tuned(**options), "sum")[1].sum() == 96


def test_a_plain_output_raises_no_alarm():
    assert launch(tuned(), "copy")[1].all()
    assert launch(tuned(), "copy", blocks=[2])[1].tolist() == [0] * 64 + [1] * 32


@pytest.mark.parametrize("check", [True, False])
def test_assert_matches_holds_every_configuration_to_the_reference(check):
    def call(kind):
        return testing.Call(tuned(), grid, np.ones(96, "f4"), wb.Out(np.zeros(96, "f4")), 96, kind, check=check)

    testing.assert_matches(call("copy"), lambda x: x)
    with pytest.raises(AssertionError, match=r"under the configuration \(BLOCK: 128"):
        testing.assert_matches(call("wrong"), lambda x: x)


def test_assert_matches_fails_a_kernel_that_tuning_would_break():
    call = testing.Call(tuned(), grid, np.ones(96, "f4"), testing.InOut(np.zeros(1, "f4")), 96, "sum")
    with pytest.warns(wb.KernelWarning), pytest.raises(AssertionError, match="would corrupt y"):
        testing.assert_matches(call, np.float32([96]))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_an_input_in_read_only_memory_is_never_written(tmp_path):
    torch = pytest.importorskip("torch")
    np.save(file := tmp_path / "x.npy", np.ones(96, "f4"))
    tuned().launch(grid, torch.from_numpy(np.load(file, mmap_mode="r")), y := torch.zeros(96), 96, "copy")
    assert y.all()
