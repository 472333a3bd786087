"""One launch of each kernel in this folder."""

import importlib
import math
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.testing.values import Random

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


class Arrays(list):
    """Makes seeded arrays, and keeps them in order."""

    def __init__(self):
        self._random = Random(0)

    def __call__(self, dtype, *shape):
        """Floats from -1 to 1, bytes of any value, or other integers up to 1000."""
        dtype = np.dtype(dtype)
        if dtype.kind not in "iu":
            return self._kept(2 * self._random.random_sample(shape) - 1, dtype)
        return self._kept(self._random.randint(-1000 * (dtype.kind == "i"), 1000, shape, np.int64), dtype)

    def zeros(self, dtype, *shape):
        return self._kept(np.zeros(shape), dtype)

    def _kept(self, values, dtype):
        self.append(values.astype(dtype))
        return self[-1]


class Launch:
    """`kernel` is "file.name". `expect` takes the arrays as they were, in float64, and gives some by position."""

    def __init__(self, kernel, grid, block, arguments, expect=None, tolerance=1e-5, **options):
        self.file, _, self.name = kernel.partition(".")
        self.geometry = (grid,) if self.file == "tritons" else (grid, block)
        self.arguments, self.expect, self.tolerance, self.options = arguments, expect, tolerance, options

    def kernel(self):
        if self.file == "tritons":
            return wb.Kernel.from_triton(getattr(importlib.import_module("tests.kernels.tritons"), self.name))
        return wb.Kernel.from_cuda(Path(__file__).with_name(f"{self.file}.cu"), self.name)

    def run(self, backend):
        """The arrays afterwards, held to what is expected of them."""
        arguments = self.arguments(arrays := Arrays())
        expected = self.expect(*(array.astype("f8") for array in arrays)) if self.expect else {}
        self.kernel().launch(*self.geometry, *arguments, backend=backend, **self.options)
        for position, values in expected.items():
            found = arrays[position].astype("f8")
            np.testing.assert_allclose(found, np.broadcast_to(values, found.shape), 0, self.tolerance)
        return arrays


def wmma(m, n, k, types, stored, summed, tolerance):
    def operands(new):
        return new(stored, 32, 32), new(stored, 32, 32), new(summed, 32, 32), new.zeros(summed, 4, 32, 32)

    def expect(a, b, c, d):
        for block, (lhs, rhs) in enumerate([(a, b), (a, b.T), (a.T, b), (a.T, b.T)]):
            before, after = (c.T, d[block].T) if block % 2 else (c, d[block])
            after[:m, :n] = (before + lhs @ rhs)[:m, :n]
        return {3: d}

    form, name = f"<{m}, {n}, {k}, {types}>", f"m{m}n{n}k{k}-{stored}-{summed}"
    return {
        f"wmma-{name}": Launch(f"wmma.layouts{form}", 4, 32, operands, expect, tolerance),
        f"fragments-{name}": Launch(
            f"wmma.elements{form}", 1, 32, lambda new: (*operands(new), new.zeros("f8", 2, 3, 32, 16))
        ),
    }


def narrow_wmma(k, name, of_bytes):
    return Launch(
        f"wmma.narrow<{k}, experimental::precision::{name}>",
        1,
        32,
        lambda new: (new("i1", 8, 1, 32), new("i1", 8, 32), new("i4", 8, 8)),
        lambda a, b, c: {2: (c + of_bytes(a.astype("i1"), b.astype("i1"))[..., :16].sum(2)).T},
    )


def mma(name, operand, summed):
    count = 16 // np.dtype(operand).itemsize
    return Launch(
        f"mma.{name}",
        1,
        32,
        lambda new: (new(operand, 32, count), new(operand, 32, count), new(summed, 32, 4), new.zeros(summed, 5, 32, 4)),
    )


def wgmma(form, lhs, rhs, summed, product=None, tolerance=1e-4):
    k = 128 // np.dtype(lhs).itemsize
    return Launch(
        f"wgmma.product<{form}>",
        4,
        128,
        lambda new: (new(lhs, 64, k), new(rhs, 64, k), new.zeros(summed, 4, 64, 64)),
        product and (lambda a, b, _: {2: product(a, b)}),
        tolerance,
    )


def edges(width, swizzle):
    def arguments(new):
        maps = [wb.TensorMap(new("f4", 3, 11, 2 * width - 4), (2, 8, width), swizzle=swizzle) for _ in range(2)]
        return *maps, width, new.zeros("f4", 8, 16 * width)

    def expect(source, *_):
        return {1: np.pad(source, ((1, 0), (1, 0), (4, 0)))[:-1, :-1, :-4] + 1}

    return Launch("copies.edges_3d", (2, 2, 2), 64, arguments, expect)


def box_5d(width, swizzle):
    def arguments(new):
        return wb.TensorMap(new("i4", 3, 2, 2, 4, 16), (2, 2, 2, 2, width), swizzle=swizzle), 64 * width, new("i4", 512)

    return Launch("copies.box_5d", 1, 512, arguments)


def reduce_boxes(name, dtype):
    def expect(values, sums, _):
        sums[2:] += np.hstack(values)[:7, :24]
        return {1: sums}

    def arguments(new):
        return new(dtype, 2, 8, 16), *(wb.TensorMap(new(dtype, 9, 24), (8, 16)) for _ in range(2))

    return Launch(f"copies.reduce_boxes<{name}>", 2, 128, arguments, expect, 1e-3)


def library(name, dtype):
    def expect(x, _):
        size, each = abs(x) + 2.0**-23, np.vectorize
        rows = np.exp(x), np.log1p(size), size**x, each(math.erf)(x), np.tanh(x), np.cbrt(x), np.arctan2(x, size + 1)
        return {1: [*rows, np.fmod(100 * x, 3), each(math.gamma)(size), np.sin((1e6 * x).astype(dtype))]}

    return Launch(f"language.library<{name}>", 1, 64, lambda new: (new(dtype, 64), new(dtype, 10, 64)), expect, 1e-4)


def triton_matmul(operand, summed, tile, tolerance, **options):
    return Launch(
        "tritons.matmul",
        lambda known: (-(-known["m"] // known["TILE"]), -(-known["n"] // known["TILE"])),
        None,
        lambda new: (new(operand, 70, 112), new(operand, 112, 80), new(summed, 70, 80), 70, 80, 112),
        lambda a, b, _: {2: a @ b},
        tolerance,
        TILE=tile,
        **options,
    )


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def tally(n):
    return n and 100 * n + 1 + tally(n - 1 if n % 2 else n // 2)


def variables(_):
    i = np.arange(32)
    scratch = np.array([1, -2, 3])[i % 3] * np.array([7, 3])[i % 2]
    return {0: scratch[::-1] * np.array([0.5, 0.25, -2])[i % 3] + list(b"warp" * 8)}


LAUNCHES = {}
for shape in (16, 16, 16), (32, 8, 16), (8, 32, 16):
    LAUNCHES |= wmma(*shape, "half, float", "f2", "f4", 1e-4)
    LAUNCHES |= wmma(*shape, "half, half", "f2", "f2", 2e-2)
    LAUNCHES |= wmma(*shape, "__nv_bfloat16, float", "bfloat16", "f4", 1e-4)
    LAUNCHES |= wmma(*shape, "signed char, int", "i1", "i4", 0)
LAUNCHES |= wmma(16, 16, 8, "precision::tf32, float, float", "f4", "f4", 2e-2)
LAUNCHES |= wmma(8, 8, 4, "double, double", "f8", "f8", 1e-12)

# fmt: off
LAUNCHES |= {
    "wmma-mixed-sums": Launch(
        "wmma.mixed_sums", 1, 32, lambda new: (new("f2", 16, 16), new("f2", 16, 16), new("f4", 16, 16)),
        lambda x, *_: {1: x + 2 * x @ x.T, 2: x + x @ x.T}, 1e-2),
    "wmma-s4": narrow_wmma(32, "s4", lambda a, b: sum((a << s >> 4).astype(int) * (b << s >> 4) for s in (0, 4))),
    "wmma-b1": narrow_wmma(128, "b1", lambda a, b: np.bitwise_count((a ^ b).view("u1"))),
    "mma-integers": mma("integers", "i1", "i4"),
    "mma-narrow": mma("narrow", "i1", "i4"),
    "mma-narrow-saturating": mma("narrow_saturating", "i1", "i4"),
    "mma-fp8": mma("fp8", E4M3, "f4"),
    "mma-tf32": mma("tf32", "f4", "f4"),
    "mma-bf16": mma("bf16", "bfloat16", "f4"),
    "mma-f64": Launch("mma.f64", 1, 32, lambda new: (new("f8", 32, 8), new("f8", 32, 4), new("f8", 32, 4))),
    "matrix-moves": Launch("mma.moves", 1, 32, lambda new: (new("u2", 32, 8), new("u2", 64, 8))),
    "wgmma-f16-transposed": wgmma("f16_transposed", "f2", "f2", "f4", lambda a, b: -a.T @ b),
    "wgmma-bf16-registers": wgmma("bf16_registers", "bfloat16", "bfloat16", "f4", lambda a, b: -a @ b),
    "wgmma-f16-sums": wgmma("f16_sums", "f2", "f2", "u4"),
    "wgmma-tf32": wgmma("tf32", "f4", "f4", "f4", lambda a, b: a @ b.T, 2e-2),
    "wgmma-tf32-registers": wgmma("tf32_registers", "f4", "f4", "f4", lambda a, b: a @ b.T, 2e-2),
    "wgmma-fp8": wgmma("fp8", E4M3, E5M2, "f4", lambda a, b: -a @ b.T, 5e-2),
    "wgmma-fp8-registers": wgmma("fp8_registers", E4M3, E4M3, "f4", lambda a, b: a @ b.T, 5e-2),
    "wgmma-fp8-f16-sums": wgmma("fp8_f16_sums", E5M2, E4M3, "u4"),
    "wgmma-s8": wgmma("s8", "i1", "u1", "i4", lambda a, b: a @ b.T),
    "tma-edges": edges(12, None),
    **{f"tma-edges-swizzle-{span}": edges(span // 4, span) for span in (32, 64, 128)},
    "tma-reduce-i32": reduce_boxes("int", "i4"),
    "tma-reduce-f16": reduce_boxes("half", "f2"),
    "tma-reduce-f32": reduce_boxes("float", "f4"),
    "tma-5d": box_5d(8, 32),
    "tma-short-rows": box_5d(8, 128),
    "tma-shorter-rows": box_5d(4, 64),
    "tiny-sums": Launch(
        "copies.tiny_sums", 1, 32,
        lambda new: (new("f4", 32), new.zeros("f4", 32), wb.TensorMap(new.zeros("f4", 32), (32,)))),
    "tma-multicast": Launch(
        "copies.multicast", 8, 256, lambda new: (wb.TensorMap(new("i4", 64, 32), (8, 32)), new("i4", 2, 4, 1024)),
        lambda x, _: {1: x.reshape(2, 1, 1024)}),
    "bulk-relay": Launch(
        "copies.bulk_relay", 4, 32, lambda new: (new("i4", 2, 2, 64), new("i4", 64), new("i4", 2, 2, 64)),
        lambda x, total, _: {1: total + x.sum((0, 1)), 2: x[:, ::-1]}),
    "remote-stores": Launch(
        "copies.remote_stores", 2, 32, lambda new: (new("u4", 2, 32), new("u4", 2, 32)),
        lambda x, _: {1: (x.astype(int) ^ x.sum(1, int, keepdims=True))[::-1]}),
    "groups-reduce-scan": Launch(
        "groups.reduce_and_scan", 1, 128,
        lambda new: (new("i4", 128), new("f4", 2, 2, 32), new("i4", 4, 128), new("f4", 2, 2, 32)),
        lambda _, x, *__: {3: x.sum((1, 2), keepdims=True) + x.cumsum(2)}),
    "groups-memcpy": Launch(
        "groups.staged_reverse", 3, 64, lambda new: (new("i4", 3, 150), new("i4", 3, 150), 150),
        lambda x, _: {1: x[:, ::-1]}, shared_bytes=600),
    "grid-sync": Launch(
        "groups.grid_rotate", 6, 64, lambda new: (new("i4", 384), new("i4", 384), 4),
        lambda a, _: {0: np.roll(a, -4 * 77) + 4}, cooperative=True),
    "cluster-histogram": Launch(
        "groups.cluster_histogram", (4, 2), 64, lambda new: (new("u1", 512), new.zeros("i4", 64)),
        lambda x, _: {1: np.bincount(x.astype(int) % 64, minlength=64)}, cluster=(2, 2)),
    "cub-radix-sort": Launch(
        "cub.radix_sort", 1, 64, lambda new: (new("f4", 256), new("i4", 256)),
        lambda x, _: {0: np.sort(x), 1: np.argsort(x)}),
    "cub-scan-reduce": Launch(
        "cub.scan_and_reduce", 1, 96, lambda new: (new("f8", 96), new("f8", 96), new("f8", 1)),
        lambda x, *_: {1: x.cumsum(), 2: x[:77].sum()}),
    "cub-merge-count": Launch(
        "cub.merge_and_count", 1, 64, lambda new: (new("i4", 192), new("u4", 16)),
        lambda x, _: {0: np.sort(x)[::-1], 1: np.bincount(x.astype(int) & 15)}),
    "ticket-lock": Launch(
        "waiting.ticket_lock", 3, 40, lambda new: (new.zeros("u4", 2), new.zeros("i8", 1), new("i4", 120)),
        lambda _, __, x: {0: 120, 1: x.sum()}),
    "odd-atomics": Launch(
        "waiting.odd_atomics", 2, 64, lambda new: (new("f4", 128), new.zeros("f4", 1), new("u2", 4), new("u8", 2)),
        lambda x, _, narrow, __: {1: x.max(), 2: narrow + 2 * np.arange(64).reshape(16, 4).sum(0)}),
    "packed-atomics": Launch(
        "waiting.packed_atomics", 1, 32,
        lambda new: (new("f4", 32, 4), new("f4", 32, 4), new("bfloat16", 32, 2), new("f2", 32)),
        lambda x, quads, *_: {1: quads + x * [1, 1, 1, 0]}),
    "look-back": Launch(
        "waiting.look_back", 20, 32,
        lambda new: (new("u4", 640), new("u4", 640), new.zeros("u8", 20), new.zeros("u4", 1)),
        lambda x, *_: {1: x.cumsum()}, seed=3),
    "named-barriers": Launch(
        "waiting.named_barriers", 1, 96, lambda new: (new("i4", 5, 32), new("i4", 3, 32), new("i4", 96)),
        lambda x, *_: {1: np.outer([0, 1, 1], x.sum(0)), 2: 8 * (x.sum(0) > 0).sum() + 2}),
    "barrier-copies": Launch(
        "waiting.barrier_copies", 1, 64, lambda new: (new("i4", 193), new.zeros("i4", 64)),
        lambda x, _: {1: (x[:-1] - 2 * x[1:]).reshape(3, 64).sum(0)[::-1]}),
    "pipeline": Launch(
        "waiting.two_stage_pipeline", 1, 64, lambda new: (new("f4", 5, 64), new("f4", 64), 5),
        lambda x, _: {1: x.sum(0)[::-1]}),
    "semaphore-latch": Launch(
        "waiting.semaphore_and_latch", 1, 40, lambda new: (new("i4", 40), new("i4", 40)), lambda x, _: {1: x.sum()}),
    "intrinsics": Launch("language.intrinsics", 1, 128, lambda new: (new("u1", 128, 8), new("u4", 128, 16))),
    "arguments": Launch(
        "language.arguments", 1, 33,
        lambda new: (
            (3, 0.1, new("f4", 33), (1, -2, 4), (new("f4", 33), True)), [new("f4", 33), new("f4", 33)], None, (2, -3), 2
        ),
        lambda x, _, a, b: {1: -(0.1 * x + 3 + [1, -2, 4] * 11 - 6 + a + b)}),
    "variables": Launch("language.variables", 1, 32, lambda new: (new("f4", 32),), variables),
    "virtual-calls": Launch(
        "language.virtual_calls", 1, 48, lambda new: (new("f4", 48), new("f4", 48)),
        lambda x, _: {1: x * x * np.where(x > 0, 1, np.pi)}),
    "mutual-recursion": Launch(
        "language.mutual_recursion", 1, 32, lambda new: (new("i8", 2, 16),), lambda _: {0: [*map(tally, range(16))]}),
    "small-floats": Launch(
        "language.small_floats", 1, 256,
        lambda new: (new("f4", 256, 2), new("u2", 256, 3), new("f4", 256, 4), new("bfloat16", 256, 4))),
    "library-f32": library("float", "f4"),
    "library-f64": library("double", "f8"),
    "printf": Launch("language.report", 1, 4, lambda new: (new("i4", 4), new("i4", 1))),
    "triton-softmax": Launch(
        "tritons.softmax", 5, None, lambda new: (new("f4", 5, 200), new("f4", 5, 200), 200, 200),
        lambda x, _: {1: softmax(x)}, BLOCK=256, num_warps=2),
    "triton-layer-norm": Launch(
        "tritons.layer_norm", (3,), None,
        lambda new: (new("bfloat16", 3, 96), new("f4", 96), None, new("f2", 3, 96), 96),
        lambda x, weight, _: {2: (x - x.mean(1)[:, None]) / x.std(1)[:, None] * weight}, 2e-3),
    "triton-matmul-bf16": triton_matmul("bfloat16", "f4", 64, 1e-4),
    "triton-matmul-tf32": triton_matmul("f4", "f4", 32, 3e-2, num_stages=2),
    "triton-matmul-f64": triton_matmul("f8", "f8", 32, 1e-12),
    "triton-matmul-fp8": triton_matmul(E5M2, "f4", 32, 1e-2),
    "triton-matmul-i8": triton_matmul("i1", "i4", 64, 0),
    "triton-matmul-cluster": triton_matmul("f2", "f4", 128, 1e-4, num_ctas=2),
    "triton-attention": Launch(
        "tritons.causal_attention", 2, None, lambda new: (*(new("f2", 128, 32) for _ in range(4)), 0.25),
        lambda q, k, v, _: {3: softmax(np.where(np.tri(128), q @ k.T / 4, -np.inf)) @ v}, 2e-3, DEPTH=32),
    "triton-scans": Launch(
        "tritons.scans", 1, None, lambda new: (*(new("f4", 8, 64) for _ in range(3)), new("i4", 8)),
        lambda x, *_: {1: x[:, ::-1].cumsum(1)[:, ::-1], 2: np.sort(x), 3: x.argmax(1)}, REVERSE=True),
    "triton-atomics": Launch(
        "tritons.atomics", 4, None, lambda new: (new("f4", 500), new.zeros("i4", 8), new.zeros("f4", 1), 500, 1),
        lambda x, *_: {1: np.bincount((abs(x) * 8).astype(int)), 2: x.max()}, BLOCK=128),
    "triton-assorted": Launch(
        "tritons.assorted", 1, None, lambda new: (new("f4", 256), new("f4", 256), new("i4", 16), new("f4", 256), 2**40),
        lambda x, *_: {1: x[::-1][np.arange(256) * 7 % 256], 2: np.bincount((abs(x) * 16).astype(int))}),
    "triton-described-matmul": Launch(
        "tritons.described_matmul", 1, None,
        lambda new: (new("f2", 128, 328), new("f2", 64, 328), new("f4", 128, 64), 328),
        lambda a, b, c: {2: c + a @ b.T}, 1e-3, num_warps=8),
    "triton-descriptors": Launch(
        "tritons.described_transpose", (2, 3), None, lambda new: (new("f2", 40, 72), new("f2", 72, 40), 40, 72),
        lambda x, _: {1: x.T}),
}
# fmt: on
