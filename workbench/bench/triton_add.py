"""A small Triton kernel to time."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def add(x: tl.tensor, y: tl.tensor, z: tl.tensor, n: int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(z + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)
