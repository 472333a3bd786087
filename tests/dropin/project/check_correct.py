"""What works on a GPU, and what a GPU refuses. All of these pass under --emulate."""

import copy
import io
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import kernels
import numpy as np
import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint
from triton.tools.tensor_descriptor import TensorDescriptor

import workbench as wb

CUDA = torch.device("cuda", 0)


def ramp(n=100):
    return torch.arange(n, dtype=torch.float32, device="cuda")


def test_a_kernel_runs():
    torch.testing.assert_close(kernels.scale(ramp(), 2.0), 2 * ramp())
    compiled = kernels.scale_kernel.warmup(ramp(), ramp(), 2.0, 100, BLOCK=128, grid=(1,))
    compiled[1, 1, 1](ramp(), y := ramp(), 4.0, 100, 128, True)
    assert y.equal(4 * ramp())
    assert 4 <= compiled.n_regs <= 32


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).to(0),
        lambda: torch.ones(2).to("cuda", torch.half, True),
        lambda: torch.ones(2).to(ramp()),
        lambda: torch.ones(2).type_as(ramp()),
        lambda: torch.as_tensor(np.ones(2), device="cuda"),
        lambda: torch.randn(2, device=CUDA, generator=torch.Generator("cuda").manual_seed(1)),
        lambda: torch.cat([ramp(), ramp()]).sort().indices[torch.tensor([1])] * torch.tensor(2),
        lambda: ramp().new_zeros(2).to(torch.half),
        lambda: copy.deepcopy(torch.nn.Linear(2, 2).to("cuda")).weight,
        lambda: torch.nn.Linear(2, 2, device="cuda").bias,
        lambda: torch.cuda.FloatTensor([1, 2]),
        lambda: torch.ones(2).type(torch.cuda.HalfTensor),
        lambda: torch.ones(2).type(ramp().type()),
        lambda: torch.jit.trace(torch.sin, ramp())(ramp()),
        lambda: torch.jit.script(torch.nn.Linear(4, 4).cuda())(ramp(4)),
        lambda: torch.nn.DataParallel(torch.nn.Linear(4, 4))(torch.ones(1, 4)),
        lambda: torch.vmap(lambda x: x + torch.ones(1, device=x.device))(ramp()),
    ],
)
def test_a_tensor_is_on_the_device(make):
    tensor = make()
    assert (tensor.device, tensor.is_cuda, tensor.get_device(), tensor.cpu().is_cuda) == (CUDA, True, 0, False)


@pytest.mark.parametrize("is_default", [True, False])
def test_a_generators_state_is_a_seed_and_an_offset(is_default):
    generator = torch.cuda.default_generators[0] if is_default else torch.Generator("cuda")

    def draw():
        """As a dropout kernel's launcher does, after one of torch's own draws."""
        values = torch.rand(3, device="cuda", generator=None if is_default else generator).tolist()
        state = generator.get_state()
        seed, offset = state.view(torch.int64).tolist()
        state.view(torch.int64)[1] += 8
        generator.set_state(state)
        assert generator.get_offset() == offset + 8
        return values, seed, offset

    assert generator.manual_seed(7).get_state().view(torch.int64).tolist() == [7, 0]
    first, saved, later = draw(), generator.get_state(), [draw(), draw()]
    assert len({(*values,) for values, _, _ in (first, *later)}) == len({at for *_, at in (first, *later)}) == 3
    generator.set_state(saved)
    assert [draw(), draw()] == later
    generator.manual_seed(7)
    assert [draw(), draw(), draw()] == [first, *later]
    with torch.random.fork_rng():
        forked = draw()
    assert (draw() == forked) == is_default
    copies = [torch.Generator("cuda").set_state(generator.get_state()), *[copy.deepcopy(generator)] * (not is_default)]
    expected = draw()[0]
    assert all(torch.rand(3, device="cuda", generator=other).tolist() == expected for other in copies)


def test_the_default_device_and_saved_tensors():
    with torch.device("cuda"):
        tensors = [torch.ones(2), torch.ones(2, device="cpu")]
    torch.save(tensors, file := io.BytesIO())
    for location, expected in ((None, [True, False]), ("cpu", [False, False]), ("cuda", [True, True])):
        assert [x.is_cuda for x in torch.load(io.BytesIO(file.getvalue()), map_location=location)] == expected


def test_crossing_copies():
    host = np.ones(2, "f4")
    device = torch.as_tensor(host, device="cuda")
    device.cpu().zero_()
    torch.from_numpy(host).cuda().zero_()
    assert (device.add_(1).tolist(), host.tolist(), device.cuda() is device) == ([2, 2], [1, 1], True)


def test_a_tensor_left_on_the_host_is_refused():
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        kernels.scale(torch.ones(4), 2.0)
    with pytest.raises(RuntimeError, match="same device"):
        ramp(4) + torch.ones(4)
    with pytest.raises(TypeError, match=r"Tensor.cpu\(\)"):
        ramp().numpy()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:1")
    kernels.scale_kernel[(1,)](torch.ones(4, pin_memory=True), y := ramp(4), 2.0, 4, BLOCK=128)
    assert y.tolist() == [2] * 4


def test_autograd_autocast_and_an_optimiser():
    layer = torch.nn.Linear(4, 4).cuda()
    with torch.autocast("cuda"):
        assert layer(ramp(4)).dtype == torch.half
    before = layer.bias.detach().clone()
    kernels.Scale.apply(layer(ramp(4))).sum().backward()
    assert (layer.bias.grad.device, layer.bias.grad.tolist()) == (CUDA, [3] * 4)
    torch.optim.AdamW(layer.parameters()).step()
    assert (layer.bias < before).all()
    (host := torch.ones(2, requires_grad=True)).sum().backward()
    assert not host.grad.is_cuda


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_checkpoint_runs_its_kernels_and_draws_again(is_reentrant):
    def layer(x):
        return kernels.Scale.apply(torch.nn.functional.dropout(x)).square()

    result = checkpoint(layer, x := (ramp() + 1).requires_grad_(), use_reentrant=is_reentrant)
    result.sum().backward()
    torch.testing.assert_close(x.grad, 2 * result / x)


def test_gradients_follow_copies_between_host_and_device():
    host, device = torch.ones(4, requires_grad=True), ramp(4).requires_grad_()
    kernels.Scale.apply(host.cuda() + device).cpu().backward(torch.ones(4))
    assert (host.grad.numpy().tolist(), device.grad.device) == ([3] * 4, CUDA)
    gradients = torch.autograd.grad(kernels.Scale.apply(host.cuda() * device).sum(), (host, device))
    assert [x.is_cuda for x in gradients] == [False, True]


def tripled(x: torch.Tensor) -> torch.Tensor:
    return kernels.scale(x.contiguous(), 3.0)


def test_torchs_own_checks_of_an_operator():
    assert torch.autograd.gradcheck(kernels.Scale.apply, ramp(4).double().requires_grad_())
    operator = torch.library.custom_op("project::checked", tripled, mutates_args=())
    operator.register_fake(torch.empty_like)
    operator.register_autograd(lambda _, gradient: operator(gradient))
    assert set(torch.library.opcheck(operator, (ramp().requires_grad_(),)).values()) == {"SUCCESS"}


def test_a_function_transform_reaches_a_kernel():
    class Tripled(kernels.Scale):
        forward, setup_context = staticmethod(tripled), staticmethod(lambda *_: None)
        vmap = staticmethod(lambda _, axes, x: (tripled(x.flatten()).view_as(x), axes[0]))

    assert torch.vmap(Tripled.apply)(x := ramp().view(4, 25)).equal(3 * x)


def test_autocast_widens_what_a_gpu_does():
    x = ramp(4).half()
    with torch.autocast("cuda"):
        results = x.softmax(0), x.sum(), x**2, torch.nn.functional.layer_norm(x, (4,), weight=x), x.sin(), x @ x
    assert [x.dtype for x in results] == [torch.float32] * 4 + [torch.half] * 2


def test_a_tensor_says_where_it_is():
    assert repr(ramp(1)) == "tensor([0.], device='cuda:0')"
    assert [isinstance(x, torch.cuda.FloatTensor) for x in (ramp(), ramp().cpu(), ramp().int())] == [True, False, False]
    assert not ramp().type(torch.FloatTensor).is_cuda
    assert not torch.tensor([ramp().sum()]).is_cuda


def test_what_the_cpus_operations_lack():
    assert torch.histc(ramp(6).int() % 4, 4, 0, 3).equal(torch.tensor([2, 2, 1, 1], device="cuda").int())
    assert torch._softmax(ramp(4).half(), 0, True).equal(ramp(4).softmax(0))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        x = ramp(4).view(1, 1, 1, 4)
        assert torch.nn.functional.scaled_dot_product_attention(x, x, x).equal(x)


def test_a_benchmark_may_mark_and_profile(capfd):
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with profile, torch.cuda.nvtx.range("sum"), torch.cuda._DeviceGuard(0):
        assert doubled_sum() == 9900
    assert "aten::sum" in profile.key_averages().table()
    assert "Failed to record" not in capfd.readouterr().err
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
    assert triton.testing.get_dram_gbps() > 0


def test_a_custom_operator():
    assert kernels.triple(ramp()).equal(3 * ramp())
    with pytest.raises(NotImplementedError, match="CPU"):
        kernels.triple(torch.ones(2))


def test_a_kernel_takes_the_place_of_torchs_own_on_the_device():
    x = ramp(4).requires_grad_()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("neg", lambda x: kernels.scale(x, -2.0), "CUDA")
        library.impl("mul.Tensor", kernels.scale, "CUDA")
        for host in (torch.arange(4), torch.arange(4).half()):
            torch.testing.assert_close(host * 0.5, host / 2)
        library.impl("no_such_operator", lambda x: x, "CUDA")
        (result := -x).backward(torch.ones(4, device="cuda"))
        assert (result.tolist(), x.grad.tolist(), (-x.cpu()).tolist()) == ([0, -2, -4, -6], [-2] * 4, [0, -1, -2, -3])
    assert (-x)[1] == -1


def test_any_object_with_an_address_is_a_pointer():
    x, y = ramp(8), torch.empty(4, device="cuda")
    second_half = types.SimpleNamespace(dtype=x.dtype, data_ptr=lambda: x.data_ptr() + 16)
    compiled = kernels.scale_kernel[(1,)](second_half, y, 2.0, 4, BLOCK=128)
    assert y.tolist() == [8, 10, 12, 14]
    with pytest.raises(wb.KernelFault, match="out_of_bounds"):
        kernels.scale_kernel[(1,)](second_half, ramp(), 2.0, 5, BLOCK=128)
    with pytest.raises(TypeError, match="takes 6 arguments"):
        compiled[1, 1, 1](x, y, 2.0, 4)


def test_what_a_tracer_has_faked_lies_nowhere():
    with FakeTensorMode():
        assert (torch.ones(2, device="cuda") + torch.ones(2)).shape == (2,)


def doubled_sum():
    return kernels.scale(ramp(), 2.0).sum().item()


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, lambda n: ProcessPoolExecutor(n, get_context("spawn"))])
def test_other_threads_and_processes(pool):
    with pool(1) as workers:
        assert workers.submit(doubled_sum).result() == 9900


def test_streams_and_events():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert (torch.cuda.current_stream(), doubled_sum()) == (stream, 9900)
        torch._C._cuda_setStream(stream_id=stream.stream_id, device_index=0, device_type=stream.device_type)
        assert torch.cuda.ExternalStream(torch._C._cuda_getCurrentRawStream(0)) == stream
    torch.cuda.current_stream().wait_stream(stream)
    end.record()
    assert start.elapsed_time(end) > 0


def test_a_table_of_addresses():
    tensors = [ramp()[at:] for at in (3, 5, 7)]
    kernels.gather_firsts[(3,)](torch.tensor([x.data_ptr() for x in tensors], device="cuda"), y := ramp(3))
    assert y.tolist() == [3, 5, 7]


def test_descriptors_from_the_host_and_from_the_kernel():
    x, y = ramp(512).view(32, 16), torch.empty(16, 16, device="cuda")
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    kernels.copy_tile[(1,)](TensorDescriptor.from_tensor(x, [16, 16]), y)
    assert y.equal(x[16:])


def test_the_tuner_takes_the_first_configuration_that_compiles():
    assert kernels.tuned_sum(ramp(), reset_to_zero=["total"]) == 4950


def test_the_tuner_passes_over_what_does_not_fit_for_every_key():
    configs = [triton.Config({"SIZE": size}, num_warps=8) for size in (256, 16)]
    kernel = triton.autotune(configs, key=["key"])(kernels.square)
    for key in (2, 3):
        kernel[(1,)](torch.ones(256, 256, device="cuda"), y := torch.zeros(256**2, device="cuda"), key)
        assert y.sum() == 16**3


def test_a_projects_own_tuner_times_nothing():
    class Tuner(triton.runtime.Autotuner):
        def run(self, *args, **keywords):
            self.nargs = dict(zip(self.arg_names, args, strict=False))
            best = min(self.configs, key=lambda config: self._bench(*args, config=config, **keywords))
            return self.fn.run(*args, **keywords, **best.all_kwargs())

    configs, kernel = [triton.Config({"BLOCK": size}) for size in (128, 256)], kernels.scale_kernel
    Tuner(kernel, kernel.arg_names, configs, [], None, None, do_bench=pytest.fail)[(1,)](ramp(), y := ramp(), 2.0, 100)
    assert y.equal(2 * ramp())


@pytest.mark.allow_fault("out_of_bounds")
@pytest.mark.allow_fault("uninitialized")
def test_an_overrun_that_is_allowed_is_not_blamed_on_the_tuner():
    kernel = triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], key=[])(kernels.scale_kernel)
    kernel[(1,)](ramp(100), y := torch.zeros(128, device="cuda"), 2.0, 128)
    assert y[:100].equal(2 * ramp())


def test_what_the_host_has_written_is_defined():
    x = torch.empty(100, device="cuda")
    x[:50], x[50:] = 1, ramp(50)
    assert kernels.scale(x, 2.0).equal(2 * x)


def test_allowed_faults():
    kernels.tolerated_last_wins[(2,)](y := torch.zeros(1, dtype=torch.int32, device="cuda"))
    assert y.item() == 1


@pytest.mark.allow_fault("race", kernel="last_wins")
def test_a_marker_allows_a_fault():
    kernels.last_wins[(2,)](y := torch.zeros(1, dtype=torch.int32, device="cuda"))
    assert y.item() == 1


def test_a_test_may_expect_a_fault():
    with pytest.raises(wb.KernelFault, match="out_of_bounds"):
        kernels.scale(ramp(), 2.0, GUARDED=False)


@pytest.mark.parametrize(("flag", "expected"), [(True, 7), (False, 9), (5, 7), (6, 9)])
def test_an_integer_for_a_flag_counts_by_its_lowest_bit(flag, expected):
    kernels.choose[(1,)](y := ramp(1), flag)
    assert y.item() == expected


def test_the_workbenchs_own_calls():
    result = wb.matmul(ramp(4).view(2, 2), ramp(2))
    assert (result.device, result.tolist()) == (CUDA, [1, 3])
    wb.Kernel.from_triton(kernels.scale_kernel).launch(1, ramp(4), y := ramp(4), 2.0, 4, BLOCK=128)
    assert y.tolist() == [0, 2, 4, 6]


def test_torch_compile_generates_kernels_and_takes_the_users():
    def loss(x):
        return (
            (kernels.scale(x.detach(), 2.0, GUARDED=True) * x.sin() + torch.ones(100, device="cuda"))
            .softmax(0)[:7]
            .sum()
        )

    x, y = (ramp().div(50).requires_grad_() for _ in range(2))
    results = [torch.compile(loss, fullgraph=True)(x), loss(y)]
    for result in results:
        result.backward()
    torch.testing.assert_close((results[0], x.grad), (results[1], y.grad))
    assert x.grad.is_cuda
    on_host = torch.compile(lambda x: x.cos() + 1)(torch.zeros(3))
    assert on_host.numpy().tolist() == [2, 2, 2]
    torch.compiler.reset()


def test_a_compiled_function_knows_where_its_tensors_are():
    def moves(x, host):
        made = torch.ones(1, device=x.device)
        return made, host + 1, host.cuda(), host.type_as(x), x.to("cpu", torch.half), x.to(host), x + x.is_cuda

    compiled = torch.compile(moves, fullgraph=True, backend="aot_eager")
    for x in (ramp(1).cpu(), ramp(1), ramp(1).cpu()):
        torch.testing.assert_close(compiled(x, torch.ones(1)), moves(x, torch.ones(1)))
    torch.compiler.reset()


def test_torch_compile_takes_flex_attention_and_its_modes():
    x = (ramp(2048) % 5).view(1, 1, 128, 16).requires_grad_()
    result = torch.compile(flex_attention)(x, x, x)
    torch.testing.assert_close(result, torch.nn.functional.scaled_dot_product_attention(x, x, x))
    assert torch.autograd.grad(result.sum(), x)[0].is_cuda
    assert torch.compile(lambda x: x + 1, mode="reduce-overhead")(ramp()).equal(ramp() + 1)
    torch.compiler.reset()


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_torch_compile_times_none_of_a_reductions_configurations():
    x = ramp(6000).view(2000, 3) % 7
    assert torch.compile(lambda x: (x * x).sum(0), dynamic=True)(x).equal((x * x).sum(0))
    torch.compiler.reset()


def test_a_product_may_be_wider_than_its_operands():
    x = torch.full((2, 2), 257.0, device="cuda").half()
    assert torch.mm(x, x, torch.float32).equal(torch.addmm(x.float() * 0, x, x, out_dtype=torch.float32))
    assert torch.mm(x, x, out_dtype=torch.float32)[0, 0] == 2 * 257**2


def test_quantised_operands_stay_on_the_device():
    weights, x = wb.quantise(ramp(512).view(8, 64), "int4", (1, 32)), torch.eye(64, device="cuda").half()
    assert (weights.values.is_cuda, weights.scales.is_cuda, weights.scales.stride()) == (True, True, (1, 8))
    assert wb.matmul(x, weights.T, out_dtype=torch.float32).equal(weights.dequantise().T)
