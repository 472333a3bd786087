"""Triton kernels under `autotune` and `heuristics`."""

import numpy as np
import pytest

import workbench as wb

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")


@triton.jit
def add_block_size(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(BLOCK < 256)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else at < n
    tl.store(x + at, tl.load(x + at, mask) + BLOCK, mask)


@triton.jit
def dot_ones(a, out, K: tl.constexpr):
    rows, steps = tl.arange(0, 16), tl.arange(0, K)
    product = tl.dot(tl.load(a + rows[:, None] * K + steps), tl.load(a + steps[:, None] * 16 + rows))
    tl.store(out + rows[:, None] * 16 + rows, product)


def tuned(*blocks, pre_hook=None, **options):
    configs = [triton.Config({"BLOCK": block}, num_warps=2, pre_hook=pre_hook) for block in blocks]
    even = triton.heuristics({"EVEN": lambda args: args["x"].size % args["BLOCK"] == 0})
    return wb.Kernel.from_triton(triton.autotune(configs, key=["n"], **options)(even(add_block_size)))


def grid(meta):
    return (triton.cdiv(meta["x"].size, meta["BLOCK"]),)


def block_taken(kernel, n=100, **keywords):
    run = kernel.launch(grid, wb.Strided(x := np.zeros(n, "i4")), n=n, **keywords)
    (block,) = set(x.tolist())
    assert run.grid == (-(-n // block), 1, 1)
    return block


@pytest.mark.parametrize("n", [100, 128])
def test_the_first_configuration_runs_and_heuristics_see_it(n, compiled_backend):
    assert block_taken(tuned(64, 32), n, backend=compiled_backend) == 64


def test_any_configuration_can_be_asked_for():
    kernel = tuned(64, 32)
    assert [block_taken(kernel, config=config) for config in kernel.configs] == [64, 32]
    assert block_taken(kernel, BLOCK=32) == 32
    assert kernel.launch(grid, np.zeros(100, "i4"), 100).block == (64, 1, 1)
    with pytest.raises(TypeError, match=r"config must be a triton\.Config"):
        block_taken(kernel, config=0)


def test_pruned_and_refuted_configurations_are_passed_over():
    def small(configs, positional, n):
        return [config for config in configs if config.kwargs["BLOCK"] <= min(n, positional["x"].size)]

    assert block_taken(tuned(128, 64, prune_configs_by={"early_config_prune": small})) == 64
    assert block_taken(tuned(256, 32)) == 32
    with pytest.raises(wb.CompileError, match="static_assert"):
        block_taken(tuned(256))


def test_a_configuration_that_needs_too_much_shared_memory_is_passed_over():
    configs = [triton.Config({"K": k}) for k in (64, 16)]
    kernel, small = wb.Kernel.from_triton(triton.autotune(configs, key=[])(dot_ones)), wb.Target("small", 90, 1, 2048)
    a, out = np.ones(1024, "bfloat16"), np.empty(256, "f4")
    kernel.launch(1, a, wb.Out(out), target=small)
    assert set(out) == {16}
    with pytest.raises(wb.InvalidConfig, match="shared memory"):
        kernel.launch(1, a, out, target=small, config=configs[0])


def test_a_configurations_hook_runs_before_each_launch():
    kernel, x = tuned(64, pre_hook=lambda args: args["x"].fill(1)), np.zeros(100, "i4")
    for _ in range(2):
        kernel.launch(grid, x, 100)
    assert set(x) == {65}


def test_a_plain_function_is_refused():
    with pytest.raises(TypeError, match=r"under @triton\.jit, not a function"):
        wb.Kernel.from_triton(grid)
