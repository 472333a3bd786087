import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def softmax(x, out, columns, stride, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, at < columns, float("-inf"))
    tl.store(out + tl.program_id(0) * stride + at, tl.softmax(row), at < columns)


@triton.jit
def dot(a, b, out):
    at = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)))


@triton.jit
def layer_norm(x, weight, bias, out, columns, epsilon=1e-5, BLOCK: tl.constexpr = 128):
    at = tl.arange(0, BLOCK)
    inside, row = at < columns, tl.program_id(0) * columns
    values = tl.load(x + row + at, inside, 0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values) / columns, 0)
    result = centred * tl.rsqrt(tl.sum(centred * centred) / columns + epsilon) * tl.load(weight + at, inside)
    if bias is not None:
        result += tl.load(bias + at, inside)
    tl.store(out + row + at, result, inside)


@triton.jit
def matmul(a, b, out, m, n, k, TILE: tl.constexpr):
    rows, columns = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    lhs = tl.make_block_ptr(a, (m, k), (k, 1), (rows, 0), (TILE, 32), (1, 0))
    rhs = tl.make_block_ptr(b, (k, n), (n, 1), (0, columns), (32, TILE), (1, 0))
    total = tl.zeros((TILE, TILE), out.dtype.element_ty)
    for _ in range(0, k, 32):
        left = tl.load(lhs, boundary_check=(0, 1), padding_option="zero")
        right = tl.load(rhs, boundary_check=(0, 1), padding_option="zero")
        total = tl.dot(left, right, total, out_dtype=total.dtype)
        lhs, rhs = tl.advance(lhs, (0, 32)), tl.advance(rhs, (32, 0))
    tl.store(
        tl.make_block_ptr(out, (m, n), (n, 1), (rows, columns), (TILE, TILE), (1, 0)), total, boundary_check=(0, 1)
    )


@triton.jit
def causal_attention(q, k, v, out, scale, DEPTH: tl.constexpr):
    rows, depth = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, DEPTH)
    queries = tl.load(q + rows[:, None] * DEPTH + depth)
    peak, norm = tl.full((64,), float("-inf"), tl.float32), tl.zeros((64,), tl.float32)
    total = tl.zeros((64, DEPTH), tl.float32)
    for start in range(0, tl.program_id(0) * 64 + 64, 32):
        keys = start + tl.arange(0, 32)
        scores = tl.dot(queries, tl.load(k + keys[:, None] * DEPTH + depth).T) * scale
        scores = tl.where(rows[:, None] >= keys, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = tl.dot(weights.to(queries.dtype), tl.load(v + keys[:, None] * DEPTH + depth), total * decay[:, None])
        peak, norm = higher, norm * decay + tl.sum(weights, 1)
    tl.store(out + rows[:, None] * DEPTH + depth, total / norm[:, None])


@triton.jit
def scans(x, sums, ordered, largest, REVERSE: tl.constexpr):
    at = tl.arange(0, 8)[:, None] * 64 + tl.arange(0, 64)
    values = tl.load(x + at)
    tl.store(sums + at, tl.cumsum(values, 1, reverse=REVERSE))
    tl.store(ordered + at, tl.sort(values))
    tl.store(largest + tl.arange(0, 8), tl.argmax(values, 1))


@triton.jit
def atomics(x, bins, peak, count, step, BLOCK: tl.constexpr):
    at = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)) * step
    values = tl.load(x + at, at < count, 0)
    tl.atomic_add(bins + (tl.abs(values) * 8).to(tl.int32), 1, at < count)
    tl.atomic_max(peak, tl.max(values))


@triton.jit
def described_transpose(x, out, rows, columns):
    source = tl.make_tensor_descriptor(x, (rows, columns), (columns, 1), (32, 32))
    target = tl.make_tensor_descriptor(out, (columns, rows), (rows, 1), (32, 32))
    row, column = tl.program_id(0) * 32, tl.program_id(1) * 32
    target.store((column, row), source.load((row, column)).T)


@triton.jit
def assorted(x, picked, counts, noise, seed):
    at = tl.arange(0, 256)
    values = tl.load(x + at, eviction_policy="evict_last")
    tl.store(picked + at, tl.gather(tl.flip(values, 0), at * 7 % 256, 0), cache_modifier=".cs")
    tl.store(counts + tl.arange(0, 16), tl.histogram((tl.abs(values) * 16).to(tl.int32), 16))
    tl.store(noise + at, tl.randn(seed, at) * tl.sigmoid(values) + libdevice.tanh(values) + tl.erf(values))


@triton.jit
def described_matmul(a, b, out, k):
    lhs = tl.make_tensor_descriptor(a, (128, k), (k, 1), (128, 64))
    rhs = tl.make_tensor_descriptor(b, (64, k), (k, 1), (64, 64))
    total = tl.zeros((128, 64), tl.float32)
    for start in range(0, k, 64):
        total = tl.dot(lhs.load((0, start)), rhs.load((0, start)).T, total)
    tl.make_tensor_descriptor(out, (128, 64), (64, 1), (128, 64)).atomic_add((0, 0), total)


@triton.jit
def doubled(x):
    return 2 * x


@triton.jit(debug=True)
def checked_map(x, limit, FUNCTION: tl.constexpr, THROUGH: tl.constexpr):
    values = tl.load(x + tl.arange(0, 32))
    tl.device_assert(values < limit, "too large")
    tl.store(x + tl.arange(0, 32), FUNCTION(values).to(THROUGH))


@triton.jit
def scale_each(pointers, by):
    x = tl.load(pointers + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(x, tl.load(x) * by)
