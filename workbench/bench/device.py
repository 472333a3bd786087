"""The GPU benchmarks: public calls with their default plans on torch tensors, beside torch's own."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import workbench.ops.api as ops
from workbench.bench.cases import TimedGemv, TimedPowi
from workbench.bench.floors import Floors
from workbench.bench.matmul_cases import QUANTISED, TimedMatmul
from workbench.bench.results import Measurement
from workbench.bench.timing import device_times, host_times
from workbench.bench.user_launches import time_user_launches
from workbench.core.layouts import Shape
from workbench.gpu.device import Gpu
from workbench.gpu.graphs import input_sets
from workbench.ops.scaled import Scaled
from workbench.runtime.shipped import prepare


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # each case gets code made for its own shapes
    compiled: Callable[..., Any] = torch.compile(function, dynamic=False)
    return compiled


def _matmul_operands(case: TimedMatmul) -> list[Any]:
    def filled(blank: Any) -> Any:
        if isinstance(blank, Scaled):
            return Scaled.of(filled(blank.values), filled(blank.scales), blank.form)
        strides = [stride // blank.itemsize for stride in blank.strides]
        array = torch.empty_strided(blank.shape, strides, dtype=getattr(torch, blank.dtype.name), device="cuda")
        return array.random_() if array.dtype == torch.uint8 else array.copy_(_gaussian(blank.shape, array.dtype))

    return [*map(filled, case.blanks())]


def _gaussian(shape: Shape, dtype: Any) -> Any:
    return torch.randn(shape, device="cuda") * (30 if dtype == torch.int8 else 1)


def _cublas(a: Any, b: Any, dtype: str) -> Any:
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, dtype == "tf32"
    try:
        return torch._int_mm(a, b) if dtype == "int8" else a @ b
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _peer(case: TimedMatmul, a: Any, b: Any) -> tuple[str, Callable[[], Any]]:
    """torch's own product of such operands, and its name. Their preparation is not timed."""
    if case.dtype.startswith("e4m3"):
        scales = [a.scales, b.scales.mT.contiguous().mT] if "block" in case.dtype else [a.scales, b.scales]
        return "torch._scaled_mm", lambda: torch._scaled_mm(a.values, b.values, *scales, out_dtype=torch.bfloat16)
    if case.dtype == "int4_group":
        weights = torch._convert_weight_to_int4pack(b.values.mT, 8)
        with_zeros = torch.stack([b.scales, torch.zeros_like(b.scales)], -1)
        return "torch._weight_int4pack_mm", lambda: torch._weight_int4pack_mm(a, weights, b.block[0], with_zeros)
    if case.dtype in QUANTISED:  # torch has no kernel for these, so its users would keep their operands in bf16.
        wide_a, wide_b = (x.values if isinstance(x, Scaled) else x for x in (a, b))
        return "cuBLAS in bf16", functools.partial(torch.matmul, wide_a.bfloat16(), wide_b.bfloat16())
    return "cuBLAS", lambda: _cublas(a, b, case.dtype)


@functools.cache
def _cublas_rate(dtype: str) -> float:
    """cuBLAS's operations per microsecond on a large aligned product."""
    if dtype in QUANTISED and dtype != "e4m3":
        return _cublas_rate("bfloat16" if dtype.endswith("group") else "e4m3")
    case = TimedMatmul(4096, 4096, 4096, dtype, "NT")
    _, peer = _peer(case, *_matmul_operands(case))
    return case.operations / device_times({"": lambda _: peer()}, 1, 200)[""]


def is_tiny(case: TimedMatmul) -> bool:
    return case.batches > 1000 and case.m * case.n * case.k <= 6000


def summed_products(a: Any, b: Any) -> Any:
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a[..., None].to(wide) * b[..., None, :, :].to(wide)).sum(-2).to(a.dtype)


def time_matmul(family: str, case: TimedMatmul, floors: Floors, *, with_compile: bool) -> Measurement:
    first = _matmul_operands(case)
    operands = [first, *(_matmul_operands(case) for _ in range(input_sets(case.least_bytes) - 1))]
    floor = floors.matmul(case.least_bytes, case.operations, _cublas_rate(case.dtype))
    product = functools.partial(ops.matmul, algorithm=case.algorithm, **case.options)
    names, theirs = zip(*(_peer(case, *pair) for pair in operands), strict=True)
    calls = {"product": lambda i: product(*operands[i]), names[0]: lambda i: theirs[i]()}
    if with_compile and is_tiny(case):  # for larger matrices, torch.compile just calls cuBLAS
        summed = _compiled(summed_products)
        calls["torch.compile"] = lambda i: summed(*operands[i])
    peers = device_times(calls, len(operands), floor)
    references = {}
    # batch_invariant is timed apart, since with a deep K it takes far longer.
    if case.algorithm == "auto" and case.dtype not in QUANTISED:
        chosen = {ops.plan_matmul(*first, batch_invariant=mode, **case.options).blueprint for mode in (False, True)}
        invariant = {"batch_invariant": lambda i: product(*operands[i], batch_invariant=True)}
        references = dict.fromkeys(invariant, peers["product"])
        references |= device_times(invariant, len(operands), 2 * floor, replays=3) if len(chosen) > 1 else {}
    return Measurement(family, str(case), peers.pop("product"), peers, floor, references)


def time_gemv(family: str, case: TimedGemv, floors: Floors, *, with_compile: bool) -> Measurement:
    dtype = getattr(torch, case.dtype)
    size = (case.n * case.k + case.m * (case.n + case.k)) * dtype.itemsize
    sets = input_sets(size)
    stored = (case.n, case.k) if case.layout == "NK" else (case.k, case.n)
    xs = [torch.randn(case.m, case.k, device="cuda", dtype=dtype) for _ in range(sets)]
    ws = [torch.randn(stored, device="cuda", dtype=dtype) for _ in range(sets)]
    ws = [w.T if case.layout == "NK" else w for w in ws]
    blueprint: Any = ops.plan_gemv(xs[0], ws[0]).blueprint
    floor = floors.gemv(size, 2 * case.m * case.n * case.k, case.k // blueprint.width)

    calls = {"product": lambda i: ops.gemv_ordered(xs[i], ws[i]), "cuBLAS": lambda i: xs[i] @ ws[i]}
    if with_compile and case.m == 1:  # for more rows, torch.compile just calls cuBLAS
        summed = _compiled(lambda x, w: (x.T.float() * w.float()).sum(0).to(x.dtype))
        calls["torch.compile"] = lambda i: summed(xs[i], ws[i])
    peers = device_times(calls, sets, floor)
    references = {}
    if case.layout == "NK" and case.m == 1:
        plain = {"warp kernel": lambda i: ops.gemv_ordered(xs[i], ws[i], warps=4)}
        references = device_times(plain, sets, 10 * floor, replays=3)
    return Measurement(family, str(case), peers.pop("product"), peers, floor, references)


def time_powi(family: str, case: TimedPowi, floors: Floors, *, with_compile: bool) -> Measurement:
    dtype, (rows, columns) = getattr(torch, case.dtype), case.shape

    def base() -> Any:
        stored = {"dense": (rows, columns), "transposed": (columns, rows), "sliced": (rows, columns + 1)}[case.view]
        x = ((torch.rand(stored, device="cuda") * 1.5 + 0.5) * torch.randn(stored, device="cuda").sign()).to(dtype)
        return {"dense": x, "transposed": x.T, "sliced": x[:, 1:]}[case.view]

    def exponent() -> Any:
        if isinstance(case.exponent, int):
            return case.exponent
        shape = {"row": (columns,), "column": (rows, 1)}.get(case.exponent, case.shape)
        return torch.randint(-16, 17, shape, device="cuda", dtype=torch.int64 if "64" in case.exponent else torch.int32)

    size = 2 * rows * columns * dtype.itemsize + getattr(exponent(), "nbytes", 0)
    sets, floor = input_sets(size // 2), floors.elementwise(size)
    xs, exponents = [base() for _ in range(sets)], [exponent() for _ in range(sets)]
    calls = {"product": lambda i: ops.powi(xs[i], exponents[i]), "torch.pow": lambda i: torch.pow(xs[i], exponents[i])}
    if with_compile:
        power = _compiled(lambda x, n: torch.pow(x, n))
        calls["torch.compile"] = lambda i: power(xs[i], exponents[i])
    peers = device_times(calls, sets, floor)
    return Measurement(family, str(case), peers.pop("product"), peers, floor)


def time_host(gpu: Gpu) -> Iterator[Measurement]:
    """The host's time per call, on arrays so small that the GPU keeps up."""
    x, w = torch.randn(1, 256, device="cuda").bfloat16(), torch.randn(256, 256, device="cuda").bfloat16().T
    n = torch.randint(-16, 17, x.shape, device="cuda", dtype=torch.int32)
    out = torch.empty_like(x)
    gemv, powi = ops.plan_gemv(x, w), ops.plan_powi(x, n)

    def bare_launch(plan: ops.Plan, *tensors: Any) -> Callable[[], Any]:
        launcher = prepare(gpu, plan.launches, len(tensors))
        launcher.point_at(*(tensor.data_ptr() for tensor in tensors))
        launcher.launch(torch.cuda.current_stream().cuda_stream)
        ((config, function, table),), launch = launcher.calls, gpu.cu.cuLaunchKernelEx
        return lambda keep_alive=launcher: launch(config, function, table, 0)  # type: ignore[misc]

    contests: dict[str, tuple[Callable[[], Any], str, Callable[[], Any]]] = {
        "matmul": (lambda: ops.matmul(x, w), "torch", lambda: torch.matmul(x, w)),
        "matmul, bias": (lambda: ops.matmul(x, w, bias=x), "torch", lambda: torch.addmm(x, x, w)),
        "gemv_ordered": (lambda: ops.gemv_ordered(x, w), "torch", lambda: torch.matmul(x, w)),
        "gemv_ordered, out": (lambda: ops.gemv_ordered(x, w, out=out), "torch", lambda: torch.matmul(x, w, out=out)),
        "powi, tensor": (lambda: ops.powi(x, n), "torch", lambda: torch.pow(x, n)),
        "powi, scalar": (lambda: ops.powi(x, 7), "torch", lambda: torch.pow(x, 7)),
        "prepared gemv, out": (lambda: gemv(x, w, out=out), "bare launch", bare_launch(gemv, x, w, out)),
        "prepared powi, out": (lambda: powi(x, n, out=out), "bare launch", bare_launch(powi, x, n, out)),
    }
    for case, (product, name, peer) in contests.items():
        times = host_times({"product": product, name: peer})
        yield Measurement("host time", case, times.pop("product"), times)
    yield from time_user_launches()
