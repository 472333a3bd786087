from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from workbench.emulator.lanes import f32, f64, i32, u8


@wb.Kernel.from_spec
def copy(w, x, out, n):
    """out = x"""
    with w.where(w.position < n):
        out[w.position] = x[w.position]


@wb.Kernel.from_spec
def gather(w, x, out, stride):
    out[w.unit] = x[w.unit * stride]


@wb.Kernel.from_spec
def take_ticket(w, counter, tickets):
    tickets[w.cube] = counter.atomic_add(0, 1)


def test_a_launch_writes_into_its_arguments_and_describes_itself():
    x, out = np.arange(100, dtype=f32), np.zeros(100, f32)
    run = copy.launch((4,), np.int64(32), x, out, 99)
    assert_array_equal(out, [*range(99), 0])
    assert (run.kernel, run.backend, run.grid, run.block) == ("copy", "spec", (4, 1, 1), (32, 1, 1))
    assert copy.__doc__ == "out = x"


@pytest.mark.parametrize("function", [3, lambda w: (yield)])
def test_a_kernel_is_a_plain_function(function):
    with pytest.raises(TypeError, match="plain function"):
        wb.Kernel.from_spec(function)


@pytest.mark.parametrize(
    ("count", "constants", "message"), [(2, {}, "takes 3"), (4, {}, "with 4"), (3, {"N": 1}, "'N'")]
)
def test_wrong_arguments_are_refused_before_anything_is_written(count, constants, message):
    out = np.zeros(4)
    with pytest.raises(TypeError, match=message):
        copy.launch(1, 4, *[np.ones(4), wb.Out(out), 4, 4][:count], **constants)
    assert not out.any()


@pytest.mark.parametrize(
    ("grid", "block", "options", "error", "message"),
    [
        ((1, 65536), 1, {}, wb.InvalidConfig, "grid.y is 65,536"),
        (0, 1, {}, wb.InvalidConfig, "empty launch"),
        (1, (1, 1, 65), {}, wb.InvalidConfig, "block.z is 65"),
        (1, (33, 32), {}, wb.InvalidConfig, "1,056 threads"),
        (1, 1, {"shared_bytes": 232_449}, wb.InvalidConfig, "232,449"),
        (1, 1, {"shared_bytes": 200_000, "target": "A100"}, wb.InvalidConfig, "A100"),
        (1.5, 1, {}, TypeError, "grid must be"),
        (1, (1, 1, 1, 1), {}, TypeError, "block must be"),
        ((2, 2), 1, {"blocks": [(2, 0)]}, wb.InvalidConfig, "not in the grid"),
        (1, 1, {"backend": "cpu"}, ValueError, "unknown backend"),
    ],
)
def test_launches_that_cannot_run_are_refused(grid, block, options, error, message):
    with pytest.raises(error, match=message):
        copy.launch(grid, block, np.ones(1), np.ones(1), 1, **options)


def test_blocks_runs_the_blocks_named():
    tickets = np.full((2, 3), -1, i32)
    take_ticket.launch((3, 2), 1, np.zeros(1, i32), tickets, blocks=[(1, 1), 2, (2,)])
    take_ticket.launch((3, 2), 1, np.zeros(1, i32), tickets, blocks=[], seed=1)
    assert_array_equal(tickets, [[-1, -1, 0], [-1, 1, -1]])


@pytest.mark.parametrize("grid", [12, 600])
def test_a_seed_fixes_an_order_of_the_blocks(grid):
    def order(seed):
        tickets = np.full(grid, -1, i32)
        take_ticket.launch(grid, 1, np.zeros(1, i32), tickets, seed=seed)
        return tickets.tolist()

    assert order(0) == sorted(order(1)) == sorted(order(-2)) == [*range(grid)]
    assert order(0) != order(1) == order(1) != order(2)


def test_an_out_argument_is_poisoned_and_undefined():
    out = np.zeros(4, u8)
    copy.launch(1, 4, np.ones(4, u8), wb.Out(out), 3)
    assert out.tolist() == [1, 1, 1, 0xCD]
    with pytest.raises(wb.KernelFault, match=r"nothing has written, such as x\[0\]") as caught:
        copy.launch(1, 4, wb.Out(out), np.ones(4, u8), 4)
    assert caught.value.kind == "uninitialized"


@pytest.mark.parametrize("view", [np.ones((2, 3)).T, np.broadcast_to(1.0, 6), np.ones(12)[::2], np.ones(6)[::-1]])
def test_a_view_that_is_not_contiguous_is_refused(view):
    with pytest.raises(ValueError, match=r"x is a view that is not contiguous.*wb\.Strided"):
        copy.launch(1, 6, view, np.ones(6), 6)


@pytest.mark.parametrize("stride", [3, -2])
def test_a_strided_view_has_its_elements_and_not_its_gaps(stride):
    view, out = np.arange(24.0)[::stride], np.zeros(8)
    gather.launch(1, 8, wb.Strided(view), out, stride)
    assert_array_equal(out, view[:8])
    with pytest.raises(wb.KernelFault, match="gap"):
        gather.launch(1, 8, wb.Strided(view), out, np.sign(stride))


def test_a_strided_out_leaves_its_gaps_alone():
    base = np.zeros((3, 4), i32)
    kernel = wb.Kernel.from_spec(lambda w, out: out.store((w.thread_idx.y, w.thread_idx.x), [w.unit + 1]))
    kernel.launch(1, (3, 2), wb.Out(wb.Strided(base.T[1::2])))
    assert_array_equal(base, [[0, 1, 0, 4], [0, 2, 0, 5], [0, 3, 0, 6]])


def test_a_slice_has_its_own_bounds_and_its_bases_alignment():
    base = np.zeros(16, f32)
    with pytest.raises(wb.KernelFault, match=r"out_of_bounds.* out\[4\]"):
        copy.launch(1, 5, np.ones(5, f32), base[:4], 5)
    with pytest.raises(wb.KernelFault, match=r"misaligned.* 4 bytes past"):
        wb.Kernel.from_spec(lambda w, x: x.load(0, 4)).launch(1, 1, base[1:])
    assert not base.any()


def test_arguments_that_overlap_on_the_host_overlap_in_the_kernel():
    @wb.Kernel.from_spec
    def chain(w, x, out):
        for i in range(4):
            out[i] = x[i] * 2

    base = np.ones(5, i32)
    chain.launch(1, 1, base[:4], base[1:])
    assert base.tolist() == [1, 2, 4, 8, 16]


def test_a_read_only_array_can_be_read_and_not_written():
    frozen, out = np.frombuffer(bytes([1, 2, 3]), u8), np.zeros(3, u8)
    copy.launch(1, 3, frozen, out, 3)
    assert out.tolist() == [1, 2, 3]
    with pytest.raises(wb.KernelFault, match="read-only"):
        copy.launch(1, 3, out * 0, frozen, 3)
    with pytest.raises(ValueError, match="read-only"):
        copy.launch(1, 3, out, wb.Out(frozen), 3)
    assert frozen.tolist() == [1, 2, 3]


def test_big_endian_arrays_are_read_and_written():
    out = np.zeros(4, ">f4")
    copy.launch(1, 4, np.arange(4, dtype=">i4"), out, 4)
    assert out.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_cpu_torch_tensors(dtype):
    torch = pytest.importorskip("torch", reason="torch is optional")
    x = torch.arange(40).to(getattr(torch, dtype))
    out = torch.zeros_like(x)
    copy.launch(2, 32, x, wb.Out(out), 40)
    assert torch.equal(out, x)


def test_numbers_take_their_parameters_types():
    @wb.Kernel.from_spec
    def kernel(w, out, single: f32, double: "f64", signed: i32, plain, typed):
        for i, value in enumerate([single, double, signed // 2, plain // 2, typed // 2]):
            out[i] = value

    out = np.zeros(5)
    kernel.launch(1, 1, out, 0.1, 0.1, -7, -7, np.int8(-7))
    assert out.tolist() == [float(f32(0.1)), 0.1, -3, -4, -3]
    for wrong in (2**31, 1.5, out):
        with pytest.raises(TypeError, match="parameter signed of kernel is i32"):
            kernel.launch(1, 1, out, 5.0, 5.0, wrong, 0, 0)


def test_structs_lists_null_pointers_and_constants():
    class Scaled(NamedTuple):
        x: np.ndarray
        factor: np.float32

    @wb.Kernel.from_spec
    def kernel(w, scaled, record, outs, bias, *, SIGN=1):
        for out, offset in zip(outs, record.offsets, strict=True):
            out[w.unit] = SIGN * scaled.x[w.unit] * scaled.factor + offset + record.shift + (bias[0] if bias else 0)

    record = np.array(([10, 20], 0.5), [("offsets", i32, 2), ("shift", f32)])[()]
    outs = np.zeros((2, 3), f32)
    kernel.launch(1, 3, Scaled(np.arange(3), f32(2)), record, [outs[0], wb.Out(outs[1])], None, SIGN=-1)
    assert_array_equal(outs, [[10.5, 8.5, 6.5], [20.5, 18.5, 16.5]])
    with pytest.raises(wb.KernelFault, match=r"outs\[1\]\[2\]"):
        kernel.launch(1, 3, Scaled(np.arange(3), f32(2)), record, [outs[0], outs[1, :2]], None)


def test_an_array_of_a_type_that_lanes_lack_is_refused():
    with pytest.raises(TypeError, match="complex"):
        copy.launch(1, 1, np.ones(1, complex), np.ones(1), 1)


def test_an_out_that_overlaps_an_input_is_refused():
    x = np.ones(4, f32)
    with pytest.raises(ValueError, match="overlap"):
        copy.launch(1, 4, x, wb.Out(x), 4)
    assert x.all()


def test_a_parameter_given_by_name_is_an_argument_like_any_other():
    out = np.zeros(4, f32)
    copy.launch(1, 4, np.ones(4, f32), out=out, n=4)
    assert out.all()


def test_a_bool_parameter_takes_a_bool():
    def kernel(w, out, flag: np.bool_):
        out[0] = flag

    out = np.zeros(1)
    wb.Kernel.from_spec(kernel).launch(1, 1, out, True)
    assert out[0] == 1


@pytest.mark.parametrize("block", [1, -1, (0, 0, 1), (0, 0, 0, 9)])
def test_a_block_outside_the_grid_is_refused(block):
    with pytest.raises((TypeError, wb.InvalidConfig), match="blocks"):
        copy.launch(1, 1, np.ones(1), np.ones(1), 1, blocks=[block])
