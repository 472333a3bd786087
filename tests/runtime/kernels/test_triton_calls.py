"""Triton runs the code that the user wrote, on the arguments that Triton itself takes."""

import collections
import subprocess
import sys
import types

import numpy as np
import pytest

import workbench as wb
from tests.helpers import ROOT
from workbench import testing

triton = pytest.importorskip("triton")
tl = triton.language
gluon = pytest.importorskip("triton.experimental.gluon")
gl = pytest.importorskip("triton.experimental.gluon.language")

STEP = tl.constexpr(1)
settings = types.ModuleType("settings")
settings.OFFSET = tl.constexpr(0)


@triton.jit
def stepped(value):
    return value + STEP


@triton.jit
def negated(value):
    return -value


helper = stepped


@triton.jit
def edited(y, LAST: tl.constexpr):
    tl.store(y, LAST(helper(100 + settings.OFFSET)))


@pytest.mark.parametrize(
    ("owner", "name", "value", "expected"),
    [
        (globals(), "STEP", tl.constexpr(5), 110),
        (globals(), "helper", negated, -99),
        (vars(settings), "OFFSET", tl.constexpr(20), 122),
    ],
    ids=["a helper's global", "a helper", "a module's attribute"],
)
def test_an_edit_takes_effect_and_so_does_undoing_it(owner, name, value, expected, monkeypatch):
    kernel = wb.Kernel.from_triton(edited)

    def results():
        for each, y in zip((kernel, wb.Kernel.from_triton(edited)), ys := np.zeros((2, 4), "i4"), strict=True):
            each.launch(1, y, stepped)
        return set(ys[:, 0])

    assert results() == {102}
    with monkeypatch.context() as patch:
        patch.setitem(owner, name, value)
        assert results() == {expected}
    assert results() == {102}


PROCESS = """
import sys, numpy as np, triton, triton.language as tl, workbench as wb
VALUE = tl.constexpr(1)

@triton.jit
def fill(y, N: tl.constexpr):
    tl.store(y + tl.arange(0, N), VALUE)

def value(n):
    wb.Kernel.from_triton(fill).launch(1, y := np.zeros(n, "i4"), n, check=False)
    return y[0]

if sys.argv[1:]:
    print(value(1), end=" ")
    VALUE = tl.constexpr(2)
print(value(2))
"""


def test_an_edit_does_not_reach_a_later_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    (script := tmp_path / "script.py").write_text(PROCESS)
    outputs = [subprocess.check_output([sys.executable, script, *args], text=True) for args in (["edit"], [])]
    assert outputs == ["1 2\n", "1\n"]


@triton.jit
def guarded(x, n):
    tl.device_assert(n < 5, "n is small")
    at = tl.arange(0, 16)
    tl.store(x + at, tl.load(x + at) + 1)


def test_tritons_settings_apply(monkeypatch):
    kernel, x = wb.Kernel.from_triton(guarded), np.zeros(16, "f4")
    kernel.launch(1, x, 7)
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    assert kernel.launch(1, x, 7).file == "PTX"
    assert set(x) == {2}
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    with pytest.raises(wb.KernelFault, match="n is small"):
        kernel.launch(1, x, 7)


@pytest.mark.parametrize(
    "options", [{"launch_pdl": True}, {"num_ctas": 16}, {"ptx_options": "-O2", "maxnreg": 64}], ids=str
)
def test_tritons_options_apply(options, compiled_backend):
    wb.Kernel.from_triton(fill).launch(1, x := np.zeros(2048, "i4"), backend=compiled_backend, **options)
    assert x.all()


@triton.jit
def fill(x):
    tl.store(x + tl.arange(0, 2048), 1)


@triton.jit
def gather(sources, view, out):
    total = tl.load(sources[0]) + tl.load(sources[1][0] + sources[1][1]) * sources[2]
    tl.store(out[0], total + tl.load(view.data + view.stride))


def test_tuples_hold_arrays_and_numbers(compiled_backend):
    x, y = np.arange(1, 9, dtype="f4"), np.zeros(1, "f4")
    view = collections.namedtuple("View", "data stride")(x, np.int64(7))
    wb.Kernel.from_triton(gather).launch(1, (x, (x, 1), 0.5), view, (wb.Out(y),), backend=compiled_backend)
    assert y == 1 + 2 * 0.5 + 8


@triton.jit
def annotated(x: tl.pointer_type(tl.float32)):
    tl.store(x, 1.0)


@pytest.mark.parametrize("arg", [np.zeros(1), np.zeros(1, "c8"), object()], ids=["f64", "complex", "object"])
def test_an_argument_that_triton_cannot_take_is_refused(arg):
    with pytest.raises(TypeError, match="annotated"):
        wb.Kernel.from_triton(annotated).launch(1, arg)


@triton.jit
def move_box(source, to):
    to.store([0, 0], source.load([0, 0]))


@pytest.mark.parametrize("target", ["H100", "A100"])
@pytest.mark.parametrize("padding", ["zero", "nan"])
def test_host_descriptors_are_taken(padding, target, compiled_backend):
    torch = pytest.importorskip("torch")
    descriptor = pytest.importorskip("triton.tools.tensor_descriptor").TensorDescriptor
    x, y = torch.arange(256.0).reshape(4, 64)[:, :32], torch.ones(8, 32)
    source, to = descriptor.from_tensor(x, [8, 32], padding=padding), descriptor.from_tensor(y, [8, 32])
    call = testing.Call(wb.Kernel.from_triton(move_box), 1, source, wb.Out(to), target=target, backend=compiled_backend)
    testing.assert_matches(call, lambda x: np.concatenate([x, np.full_like(x, np.nan if padding == "nan" else 0)]))


def test_a_descriptor_is_bounded_by_its_tensor_and_may_round_to_tf32():
    torch = pytest.importorskip("torch")
    descriptor = pytest.importorskip("triton.tools.tensor_descriptor").TensorDescriptor
    kernel, x, y = wb.Kernel.from_triton(move_box), torch.full((8, 32), 1 + 2.0**-12), torch.zeros(8, 32)
    with pytest.raises(wb.KernelFault, match="out_of_bounds"):
        kernel.launch(1, descriptor(x[:4], [8, 32], [32, 1], [8, 32]), descriptor.from_tensor(y, [8, 32]))
    source = descriptor.from_tensor(x, [8, 32])
    source.round_f32_to_tf32 = True
    kernel.launch(1, source, descriptor.from_tensor(y, [8, 32]))
    assert set(y.flatten().tolist()) == {1}


@triton.jit
def through_table(table, y):
    tl.store(y, tl.load(tl.load(table).to(tl.pointer_type(tl.float16))))


def test_a_list_is_a_table_and_a_tensor_may_be_reinterpreted(compiled_backend):
    torch = pytest.importorskip("torch")
    y = torch.zeros(1, dtype=torch.int16)
    out = triton.reinterpret(y, tl.float16)
    wb.Kernel.from_triton(through_table).launch(1, [torch.ones(1, dtype=torch.half)], out, backend=compiled_backend)
    assert y.view(torch.half) == 1


@gluon.jit
def doubled(x):
    at = gl.arange(0, 256, layout=gl.BlockedLayout([2], [32], [4], [0]))
    gl.store(x + at, 2 * gl.load(x + at))


def test_a_gluon_kernel_runs(compiled_backend):
    wb.Kernel.from_triton(doubled).launch(1, x := np.arange(256, dtype="f4"), backend=compiled_backend)
    assert x.tolist() == [*range(0, 512, 2)]


@triton.jit
def configured(y, SETTINGS: tl.constexpr):
    tl.store(y, SETTINGS.SCALE)


def test_a_class_that_is_defined_again_takes_effect():
    kernel, y = wb.Kernel.from_triton(configured), np.zeros(1, "i4")
    for scale in (1, 2):
        kind = type("Settings", (), {"SCALE": scale})
        for given in (kind, kind()):
            kernel.launch(1, wb.Out(y), given)
            assert y == scale


@triton.jit
def last_program(total, y, seed):
    before = tl.atomic_add(total, 1)
    tl.store(y, before + seed, tl.program_id(0) == 3)


def test_a_parameter_named_seed_does_not_hide_the_order():
    call = testing.Call(
        wb.Kernel.from_triton(last_program), 4, testing.InOut(np.int32([0])), wb.Out(np.int32([0])), seed=1
    )
    with pytest.raises(AssertionError, match="reverse order"):
        testing.assert_matches(call, (np.int32([4]),) * 2)
    testing.assert_matches(call.replace(launch_seed=0), (np.int32([4]),) * 2)
