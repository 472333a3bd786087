import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def reverse(x, buffer, y, MENDED: tl.constexpr):
    at = tl.arange(0, 256)
    tl.store(buffer + at, tl.load(x + at))  # !
    if MENDED:
        tl.debug_barrier()
    tl.store(y + at, tl.load(buffer + 255 - at))  # !


@triton.jit
def shift_in_place(x, buffer, y, MENDED: tl.constexpr):
    at = tl.arange(0, 128)
    inside = at < tl.load(x + 100)
    values = tl.load(buffer + at + 32, inside)  # !
    if MENDED:
        tl.debug_barrier()
    tl.store(buffer + at, values + at, inside)  # !


@triton.jit
def locked_sum(x, buffer, y, MENDED: tl.constexpr):
    """Whoever comes first overwrites. Threads that read the count after the exchange would take the other branch."""
    at, lock, count = tl.arange(0, 256), buffer, buffer + 1
    values = tl.load(x + at)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    earlier = tl.load(count)  # !
    if MENDED:
        tl.debug_barrier()
    if earlier == 0:
        tl.atomic_xchg(count, 1)  # !
    else:
        values += tl.load(y + at)
    tl.store(y + at, values)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def drain(x, y, SIZE: tl.constexpr, ATOMIC: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    values = tl.load(x + at)
    if ATOMIC:
        tl.atomic_add(x + at, -values, sem="relaxed")
    else:
        tl.store(x + at, 0)
    tl.store(y + at, values)


@triton.jit
def write_twice(x, y, rounds):
    """The loop is long enough for other warps to run between the two stores."""
    at = tl.arange(0, 64)
    values = tl.load(x + at)
    tl.store(x + at, 0)
    for _ in range(rounds):
        values += tl.load(y + at, volatile=True)
    tl.store(x + at, values)


@triton.jit
def squash(x):
    at = x + tl.arange(0, 32)
    tl.store(at, libdevice.erf(libdevice.tanh(tl.load(at))))


@triton.jit
def count_down(x, y):
    if tl.load(x) > 0:
        tl.store(y + tl.arange(0, 128), 1)
    tl.store(x, 0)


@triton.jit
def weighted_rows(x, weights, y):
    rows, columns = tl.arange(0, 16), tl.arange(0, 32)
    terms = (tl.load(x + rows)[:, None] + tl.load(weights + columns)[None, :]) * tl.load(weights + 32 + columns)[
        None, :
    ]
    tl.store(y + rows, tl.sum(terms, 1))


@triton.jit
def promoted_dot(a, b, c):
    at = 64 * tl.arange(0, 64)[:, None] + tl.arange(0, 64)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at), max_num_imprecise_acc=32))


@triton.jit
def move_tiles(x, y, source, target, source_step, target_step):
    """Each program moves one tile of 64 by 32 elements between two arrays of 256 by 64."""
    tile = tl.make_tensor_descriptor(x, [256, 64], [64, 1], [64, 32]).load([source + source_step * tl.program_id(0), 0])
    tl.make_tensor_descriptor(y, [256, 64], [64, 1], [64, 32]).store([target + target_step * tl.program_id(0), 0], tile)
