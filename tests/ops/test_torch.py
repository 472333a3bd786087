"""The operations are torch custom ops, and a user's launch leaves autograd and the compiler working."""

import functools

import numpy as np
import pytest

import workbench as wb

torch = pytest.importorskip("torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*:DeprecationWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def values(request):
    """Small integers, so that every order of summation gives the same result."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=torch.float32, grad=False):
        return torch.randint(1, 4, shape, generator=generator).to(request.param, dtype).requires_grad_(grad)

    torch.compiler.reset()
    return draw


# Ours, torch's, and the operands' shapes.
CALLS = {
    "matmul": (wb.matmul, torch.matmul, [(3, 4), (4, 5)]),
    "batched": (wb.matmul, torch.matmul, [(2, 1, 3, 4), (2, 4, 5)]),
    "weights": (functools.partial(wb.matmul, algorithm="naive"), torch.matmul, [(2, 3, 4), (4, 5)]),
    "vector first": (wb.matmul, torch.matmul, [(4,), (2, 4, 5)]),
    "vector last": (wb.matmul, torch.matmul, [(2, 3, 4), (4,)]),
    "dot": (wb.matmul, torch.matmul, [(4,), (4,)]),
    "bias": (lambda a, b, c: wb.matmul(a, b, bias=c), lambda a, b, c: a @ b + c, [(3, 4), (4, 5), (5,)]),
    "gemv": (wb.gemv_ordered, torch.matmul, [(2, 8), (8, 3)]),
    "powi": (lambda x: wb.powi(x.T, 3), lambda x: x.T**3, [(2, 3)]),
    "zeroth power": (lambda x: wb.powi(x - 1, 0), lambda x: (x - 1) ** 0, [(8,)]),
    "exponents": (
        lambda x, n: wb.powi(x - 1, (n - 1).to(torch.uint8)),
        lambda x, n: (x - 1) ** (n - 1).long(),
        [(5,), (4, 1)],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_gradients_are_torchs(name, values):
    ours, theirs, shapes = CALLS[name]
    operands = [values(*shape, grad=True) for shape in shapes]
    weights = values(*theirs(*operands).shape)
    got, wanted = (torch.autograd.grad(f(*operands), operands, weights, allow_unused=True) for f in (ours, theirs))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_second_derivatives_hold(values):
    a, b = (values(*shape, dtype=torch.double, grad=True) for shape in ((2, 2), (2, 1)))
    assert torch.autograd.gradgradcheck(lambda a, b: wb.powi(wb.matmul(a, b), -2), (a, b), fast_mode=True)


TRACERS = {
    "compile": lambda f, args: torch.compile(f, backend="aot_eager", fullgraph=True),
    "dynamic": lambda f, args: torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True),
    "make_fx": lambda f, args: make_fx(f)(*args),
    "symbolic": lambda f, args: make_fx(f, tracing_mode="symbolic")(*args),
    "jit.trace": lambda f, args: torch.jit.trace(f, args, check_trace=False),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_holds_the_operations(tracer, values):
    def network(x, w):
        wide = wb.matmul(x.half(), w.half(), out_dtype=torch.float32)
        return wb.powi(wide + wb.gemv_ordered(x, w), 2, out=torch.empty_like(wide)) + 1

    args = values(3, 4), values(4, 5)
    network(*args)  # On a GPU, this leaves calls to replay, which tracing must not take.
    graph, x, w = TRACERS[tracer](network, args), values(3, 4), values(4, 5)
    assert torch.equal(graph(x, w), (2 * x @ w) ** 2 + 1)


@pytest.mark.parametrize("tracer", ["make_fx", "jit.trace", "graph breaks"])
def test_plans_blueprints_and_lists_survive_tracing(tracer, values):
    x, w = values(3, 4), values(4, 2)
    plan, power = wb.plan_matmul(x, w), wb.plan_powi(x @ w, 2)

    def network(x, w):
        return wb.matmul(power(plan(x, w), 2), [[1], [2]]) + wb.matmul(x, w, blueprint=plan.blueprint)

    network(x, w)
    graph = torch.compile(network, backend="eager") if tracer == "graph breaks" else TRACERS[tracer](network, (x, w))
    x = values(3, 4)
    assert torch.equal(graph(x, w), (x @ w) ** 2 @ x.new_tensor([[1], [2]]) + x @ w)


def test_a_compiled_function_has_gradients(values):
    x, w = values(3, 4, grad=True), values(4, 5, grad=True)
    compiled = torch.compile(lambda x, w: wb.powi(wb.matmul(x, w), 2).sum(), backend="aot_eager", fullgraph=True)
    got, wanted = torch.autograd.grad(compiled(x, w), (x, w)), torch.autograd.grad(((x @ w) ** 2).sum(), (x, w))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_the_ops_pass_torchs_own_checks(values):
    x, w = values(3, 4, grad=True), values(4, 5, grad=True)
    wb.powi(x, 1)
    ops = torch.ops.warp_workbench
    for op, args in (ops.matmul, (x, w)), (ops.gemv_ordered, (x, w)), (ops.powi, (w.detach().T, None, 2)):
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


def test_autocast_applies_as_to_torchs_own_operations(values):
    x, w = values(3, 4), values(4, 5)
    for ours, theirs in (wb.matmul, torch.matmul), (wb.gemv_ordered, torch.matmul):
        ours(x, w)
        with torch.autocast(x.device.type, torch.bfloat16):
            torch.testing.assert_close(ours(x, w), theirs(x, w), rtol=0, atol=0)
            assert wb.powi(x.bfloat16(), 2).dtype == torch.pow(x.bfloat16(), 2).dtype
        assert ours(x, w).dtype == torch.float32


def test_meta_tensors_give_shapes():
    result = wb.matmul(
        torch.empty(7, 3, 4, dtype=torch.int8, device="meta"), torch.empty(4, dtype=torch.int16, device="meta")
    )
    assert (result.shape, result.dtype) == ((7, 3), torch.int16)


def test_a_gradient_is_never_dropped(values):
    x = values(4, grad=True)
    with pytest.raises(ValueError, match="x carries a gradient"):
        wb.powi(x, 2, out=torch.empty_like(x))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="gradient, which would be lost"):
        wb.powi(torch.autograd.forward_ad.make_dual(x, x), 2)


@functools.cache
def product():
    return wb.Kernel.from_cuda("""
    __device__ __noinline__ double times(const double* a, const double* b) { return *a * *b; }
    __global__ void k(const long long* at, double* a, const double* b, double* y) {
      y[at[threadIdx.x]] = times(a + threadIdx.x, b + threadIdx.x);
    }""")


def multiplied(a, b):
    product().launch(1, 4, torch.arange(4, device=a.device), a, b.contiguous(), y := torch.empty_like(a))
    return y


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return multiplied(x, x)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * multiplied(ctx.saved_tensors[0], gradient)


def test_a_launch_marks_what_it_writes_and_nothing_else(values):
    tensors = [values(4, dtype=dtype) for dtype in (torch.long, *[torch.double] * 3)]
    before = [tensor._version for tensor in tensors]
    product().launch(1, 1, *tensors)
    assert [tensor._version > old for tensor, old in zip(tensors, before, strict=True)] == [False, False, False, True]
    assert torch.autograd.gradcheck(lambda x: Square.apply(x.exp()), values(4, dtype=torch.double, grad=True))


def test_a_spec_launch_does_too():
    @wb.Kernel.from_spec
    def copy(w, x, y):
        y[w.unit] = x[w.unit]

    copy.launch(1, 4, x := torch.ones(4), y := torch.ones(4))
    assert (x._version, y._version) == (0, 1)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_launch_is_a_graph_break(backend, values):
    compiled = torch.compile(lambda x: multiplied(x + 1, x) + float(wb.powi(np.float32([2]), 2)[0]), backend=backend)
    for x in values(2, 4, dtype=torch.double):
        assert torch.equal(compiled(x), (x + 1) * x + 4)


@pytest.mark.parametrize("tracer", ["make_fx", "jit.trace"])
def test_a_tracer_is_refused_a_bare_launch_but_not_one_in_a_custom_op(tracer, values):
    x = values(4, dtype=torch.double)
    with pytest.raises(wb.Unavailable, match="is being traced"):
        TRACERS[tracer](multiplied, (x, x))
    op = torch.library.custom_op(
        "tests::multiplied", multiplied, mutates_args=(), schema="(Tensor a, Tensor b) -> Tensor"
    )
    assert torch.equal(TRACERS[tracer](lambda a, b: op(a, b), (x, x.clone()))(x + 1, x), (x + 1) * x)


def test_a_blueprint_is_part_of_a_compiled_graph(values):
    x, w = values(3, 4), values(4, 2, grad=True)
    compiled = torch.compile(lambda blueprint: wb.matmul(x, w, blueprint=blueprint), backend="eager", fullgraph=True)
    for dtype in (torch.float32, torch.float16):
        assert torch.equal(compiled(wb.plan_matmul(x, w, out_dtype=dtype).blueprint), (x @ w).to(dtype))
        assert compiled(wb.plan_matmul(x, w, out_dtype=dtype).blueprint).dtype == dtype


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_differentiates_and_maps_them(values):
    xs, w = values(2, 4), values(4, 3)
    ours, theirs = (
        torch.vmap(torch.func.grad(lambda x, f=f, g=g: g(f(x, w), 2).sum()))(xs)
        for f, g in ((wb.matmul, wb.powi), (torch.matmul, torch.pow))
    )
    assert torch.equal(ours, theirs)


def test_a_tensor_can_be_resized_after_a_call():
    x = torch.ones(4, dtype=torch.double)
    assert torch.equal(multiplied(x, wb.powi(x, 2)), x)
    assert x.resize_(1000).shape == (1000,)


def quantised_weights(values, dtype="int4"):
    """Weights of 64 x 16 with scales of 1/2, 1 and 3/2, and the same in f32."""
    codes = values(16, 64, dtype=torch.float8_e4m3fn) if dtype == "e4m3" else values(16, 32, dtype=torch.uint8) * 0x13
    weights = wb.Scaled(codes, values(16, 2) / 2, (1, 32), packed=-1 if dtype == "int4" else None).mT
    return weights, weights.dequantise()


@pytest.mark.parametrize("dtype", ["int4", "e4m3"])
@pytest.mark.parametrize("shape", [(64,), (3, 64), (2, 3, 64)])
def test_gradients_pass_through_quantised_weights(values, shape, dtype):
    (w, wide), x, bias = quantised_weights(values, dtype), values(*shape, grad=True), values(16, grad=True)
    results = wb.matmul(x.half(), w, bias=bias, out_dtype=torch.float32), x @ wide + bias
    turned = wb.matmul(w.mT, x[..., None])[..., 0] + bias
    weights = values(*results[1].shape)
    got, wanted, other = (torch.autograd.grad(y, (x, bias), weights) for y in (*results, turned))
    torch.testing.assert_close((results[0], got, other), (results[1], wanted, wanted), rtol=0, atol=0)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_holds_a_scaled_product(tracer, values):
    def network(x, scales, codes):
        rows = wb.Scaled(x.to(torch.float8_e4m3fn), x[:, :1].abs())
        nibbles, whole = wb.Scaled(codes[:32].T, scales.T, (1, 32), packed=-1).mT, wb.Scaled(codes, 0.5)
        return wb.matmul(rows, nibbles, out_dtype=torch.bfloat16) + wb.matmul(x.half(), whole)

    first, other = ((values(3, 64), values(2, 16), values(64, 16, dtype=torch.int8)) for _ in range(2))
    traced = TRACERS[tracer](network, first)
    torch.testing.assert_close(traced(*other), network(*other), rtol=0, atol=0)


def test_autocast_narrows_the_activations_and_leaves_quantised_operands(values):
    (w, wide), x = quantised_weights(values), values(3, 64)
    with torch.autocast(x.device.type, torch.bfloat16):
        results = wb.matmul(x, w), wb.matmul(x.to(torch.float8_e5m2), w)
    torch.testing.assert_close(results, ((x @ wide).bfloat16(), x @ wide), rtol=0, atol=0)


def test_scales_take_no_gradient(values):
    w = wb.Scaled(values(4, 4, dtype=torch.int8), values(1, 4, grad=True))
    plan = wb.plan_matmul(x := values(2, 4), w)
    for call in (wb.matmul, plan):
        with pytest.raises(ValueError, match=r"b\.scales carries a gradient"):
            call(x, w)
    with torch.no_grad():
        torch.testing.assert_close(plan(x, w), x @ w.dequantise())


def test_a_repeated_scaled_call_follows_its_blocks_and_its_arrays(values):
    x, codes, scales = values(3, 96, dtype=torch.half), values(96, 16, dtype=torch.int8), values(2, 16)
    plan = wb.plan_matmul(x, first := wb.Scaled(codes, scales, (64, 1)), out_dtype=torch.float32)
    for w in (first, first, wb.Scaled(codes, scales, (48, 1)), wb.Scaled(codes + 1, scales * 2, (64, 1)), first):
        torch.testing.assert_close(wb.matmul(x, w, out_dtype=torch.float32), x.float() @ w.dequantise(), rtol=0, atol=0)
        if w.block == first.block:
            torch.testing.assert_close(plan(x, w), x.float() @ w.dequantise(), rtol=0, atol=0)
