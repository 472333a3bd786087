"""What decides whether a call may be replayed. Replays themselves need a GPU: see gpu/test_replays.py."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from workbench.ops.replays import Replays
from workbench.runtime.arrays import is_intercepted, library_of

torch = pytest.importorskip("torch", reason="torch is not installed")

X = torch.ones(4, 4)
UNLIKE = {
    "shape": (torch.ones(2, 4), 1),
    "strides": (X.T, 1),
    "type": (X.half(), 1),
    "gradient": (X.clone().requires_grad_(), 1),
    "lazily negated": (torch._neg_view(X), 1),
    "sparse": (X.to_sparse(), 1),
    "NumPy": (X.numpy(), 1),
    "bool": (X, True),
    "float": (X, 1.0),
    "64 bits": (X, 2**31),
}


def call(replays, a, b, options=()):
    return replays.call(options, a, b, torch.empty(4, 4), (), lambda *_: ("in full", lambda *_: "replayed"), False)


@pytest.fixture
def replays():
    library_of(X)  # which makes tensors known
    replays = Replays()
    assert call(replays, X, 1) == "in full"
    return replays


def test_operands_that_look_the_same_are_replayed(replays):
    assert replays.latest[0](X.clone(), -7, X.clone(), ())
    assert call(replays, X.clone(), -7) == "replayed"


@pytest.mark.parametrize(("a", "b"), UNLIKE.values(), ids=list(UNLIKE))
def test_other_operands_are_not(replays, a, b):
    assert not replays.latest[0](a, b, X.clone(), ())
    assert call(replays, a, b) == "in full"


@pytest.mark.parametrize("options", [(8,), ([8],)])
def test_other_options_are_not(replays, options):
    assert call(replays, X, 1, options) == "in full"


def test_a_replay_made_without_grad_mode_is_not_used_with_it(replays):
    weight = torch.nn.Parameter(X.T)
    with torch.no_grad():
        assert [call(replays, weight, 1) for _ in range(2)] == ["in full", "replayed"]
    assert not replays.latest[0](weight, 1, X.clone(), ())
    assert call(replays, weight, 1) == "in full"


def test_each_use_of_out_and_bias_has_its_own_replay(replays):
    """Among them are calls that pass a tensor twice, which torch's guards refuse."""
    y, z = X.clone().T, X.clone()
    calls = [(X, b, out, bias) for b in (X, y) for out in (None, z.T) for bias in ((), (z,), (z.half(),))]
    for expected in ("in full", "replayed"):
        for number, operands in enumerate(calls):
            made = ("in full", number), lambda *_, number=number: ("replayed", number)
            assert replays.call((), *operands, lambda *_, made=made: made, False) == (expected, number)


def test_threads_keep_their_own_replays(replays):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call, replays, X, 1).result() == "in full"


def tracing(**options):
    return lambda f, x: torch.fx.experimental.proxy_tensor.make_fx(f, **options)(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("b", [1, X], ids=["a guard", "a tensor twice"])
@pytest.mark.parametrize(
    "under",
    [
        tracing(),
        tracing(pre_dispatch=True),
        tracing(tracing_mode="fake"),
        lambda f, x: torch.jit.trace(f, x, check_trace=False),
        lambda f, x: torch.autocast("cpu")(f)(x),
        lambda f, x: torch.vmap(f)(x[None]),
    ],
    ids=["make_fx", "before dispatch", "fake", "jit.trace", "autocast", "vmap"],
)
def test_a_call_that_torch_must_see_is_not_replayed(replays, under, b):
    pytest.importorskip("torch.fx.experimental.proxy_tensor")
    out, seen = torch.empty(4, 4), []
    call(replays, X, b)
    assert replays.latest[0](X, b, out, ())

    def look(x):
        seen.append((bool(replays.latest[0](x, x if b is X else b, out, ())), is_intercepted(x)))
        return x + 1

    under(look, X)
    assert seen == [(False, True)]
