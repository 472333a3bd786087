"""Inputs and outputs recorded on an H100 and on other cards, replayed through the executor."""

import re

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.helpers import ROOT
from tests.ptx_harness import header, operand_types, run_instruction
from workbench.core.dtypes import BF16
from workbench.core.fragments import accumulator_fragment, lhs_fragment, rhs_fragment


def recorded(name):
    with np.load(ROOT / "tests" / "data" / "vectors" / f"{name}.npz") as data:
        return dict(data)


SCALAR = recorded("scalar") | recorded("approx")
SUMS, SHUFFLES, TENSOR, CUBLAS = map(recorded, ("approx_sums", "shfl", "tensor", "cublas"))


@pytest.mark.parametrize("opcode", SCALAR)
def test_scalar_instruction(opcode):
    *operands, expected = SCALAR[opcode]
    result_type, *types = operand_types(opcode, len(operands))
    got = run_instruction(opcode, result_type, types, operands)
    np.testing.assert_array_equal(got, expected.astype(got.dtype))


@pytest.mark.parametrize("opcode", [name for name in SUMS if name != "blocks"])
def test_checksums_over_whole_blocks_of_inputs(opcode):
    for block, expected in zip(np.array_split(SUMS["blocks"], 24), np.array_split(SUMS[opcode], 24), strict=True):
        inputs = block.astype(np.uint64)[:, None] << 16 | np.arange(2**16, dtype=np.uint64)
        results = run_instruction(opcode, "f32", ["f32"], [inputs.ravel()]).reshape(inputs.shape)
        np.testing.assert_array_equal((results * (2 * inputs + 1)).sum(axis=1), expected)


@pytest.mark.parametrize("mode", SHUFFLES)
def test_shuffle(mode):
    kernel = wb.Kernel.from_cuda(f"""
    __global__ void shuffle(unsigned (*rows)[6]) {{
      unsigned* r = rows[blockIdx.x * 32 + threadIdx.x];
      if (r[3] >> threadIdx.x & 1)
        asm volatile("{{ .reg .pred p; shfl.sync.{mode}.b32 %0|p, %2, %3, %4, %5; selp.u32 %1, 1, 0, p; }}"
                     : "=r"(r[4]), "=r"(r[5]) : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]));
    }}""")
    expected = np.ascontiguousarray(SHUFFLES[mode].transpose(1, 2, 0), np.uint32)
    rows = expected.copy()
    rows[..., 4:] = 7
    kernel.launch(len(rows), 32, rows, check=False)
    members = expected[..., 3] >> np.arange(32) & 1 == 1
    np.testing.assert_array_equal(rows[members], expected[members])


def registers(prefix, count):
    return "{" + ", ".join(f"%{prefix}{i}" for i in range(count)) + "}"


def tensor_kernel(instruction, counts, bits, steps, shared_b, target):
    """Each block loads its own fragments, which lie as [step][register][thread], and chains `steps` instructions."""
    size, threads = bits // 8, 128 if shared_b else 32
    lines = [f".reg .b{bits} %{name}<{count}>;" for name, count in counts.items()]

    def transfer(name, stride, step, store=False):
        lines.append(
            f"ld.param.u64 %at, [{name}]; mad.wide.u32 %at, %block, {stride * counts[name] * threads * size}, %at;"
        )
        lines.append(f"mad.wide.u32 %at, %thread, {size}, %at;")
        for i in range(counts[name]):
            place = f"[%at + {(step * counts[name] + i) * threads * size}]"
            lines.append(
                f"st.global.b{bits} {place}, %{name}{i};" if store else f"ld.global.b{bits} %{name}{i}, {place};"
            )

    transfer("c", 1, 0)
    for step in range(steps):
        transfer("a", steps, step)
        transfer("b", steps, step)
        if shared_b:
            lines.append("mov.u32 %to, tiles; mad.lo.u32 %to, %thread, 4, %to; bar.sync 0;")
            lines += [f"st.shared.b32 [%to + {512 * i}], %b{i};" for i in range(counts["b"])]
            lines.append("fence.proxy.async.shared::cta; bar.sync 0; wgmma.fence.sync.aligned;")
        lines.append(instruction(step))
        lines += ["wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"] * shared_b
    transfer("c", 1, 0, store=True)
    return wb.Kernel.from_ptx(f"""{header(target)}
    .visible .entry chain(.param .u64 a, .param .u64 b, .param .u64 c) {{
      .shared .align 128 .b8 tiles[8192];
      .reg .b64 %at, %described_a, %described_b; .reg .b32 %block, %thread, %to;
      mov.u32 %block, %ctaid.x; mov.u32 %thread, %tid.x;
      mov.u64 %described_a, tiles; shr.u64 %described_a, %described_a, 4;
      or.b64 %described_a, %described_a, {256 // 16 << 32 | 128 // 16 << 16};
      add.u64 %described_b, %described_a, {2048 // 16};
      {" ".join(lines)}
    }}""")


def as_registers(matrices, fragment, lines, warps=1):
    """[..., rows, columns] to [..., register, thread], as the kernel loads them."""
    per_register = max(4 // matrices.itemsize, 1)
    thread, value = np.indices((32 * warps, matrices.shape[-1] * matrices.shape[-2] // (32 * warps)))
    row, column = fragment(thread % 32, value)
    values = matrices[..., row + lines * (thread // 32), column]
    return np.ascontiguousarray(values.reshape(*values.shape[:-1], -1, per_register).swapaxes(-3, -2))


def dot_products(variant, a, b, c, target="H100"):
    """One for each row of a and b. They lie on the diagonals of the products, eight to a block."""
    kind, shape, inputs, result, *flags = variant.split("_")
    rows, depth = map(int, re.findall(r"\d+", shape if "m" in shape else f"m16{shape}"))
    a_type, b_type = (inputs.split("x") * 2)[:2]
    wide = kind == "wgmma"
    m, n = 64 if wide else rows, next((int(flag[1:]) for flag in flags if re.fullmatch(r"n\d+", flag)), 8)
    blocks, steps, diagonal = -(-len(a) // 8), a.shape[1] // depth, np.arange(8)
    lhs, rhs = (
        np.resize(side, (blocks, 8, steps, depth)).swapaxes(1, 2)[:, :, np.arange(lines) % 8]
        for side, lines in ((a, m), (b, n))
    )
    start = np.zeros((blocks, m, n), c.dtype)
    start[:, diagonal, diagonal] = np.resize(c, (blocks, 8))

    per_register, warps = max(4 // a.itemsize, 1), 4 if wide else 1
    a_data = as_registers(lhs, lhs_fragment(rows, per_register), 16, warps)
    c_data = as_registers(start, accumulator_fragment(rows), 16, warps)
    if wide:  # both operands in shared memory, as blocks of 8 lines of 16 bytes
        both = np.concatenate([lhs, rhs, np.zeros_like(lhs[:, :, : -n % 16])], axis=2).view(np.uint8)
        b_data = np.ascontiguousarray(both.reshape(blocks, steps, -1, 8, 2, 16).swapaxes(3, 4))
    else:
        b_data = as_registers(rhs.swapaxes(-1, -2), rhs_fragment(per_register), 0)
    bits = 64 if result == "f64" else 32
    counts = {
        name: data.nbytes // (blocks * repeats * 4 * warps * bits)
        for name, data, repeats in (("a", a_data, steps), ("b", b_data, steps), ("c", c_data, 1))
    }
    a_in, b_in, c_in = (registers(name, count) for name, count in counts.items())
    types = f"{'.satfinite' * ('sat' in flags)}.{result}.{a_type}.{b_type}"

    def instruction(step):
        if not wide:
            return f"mma.sync.aligned.m{m}n8k{depth}.row.col{types}.{result} {c_in}, {a_in}, {b_in}, {c_in};"
        operands = [
            c_in,
            a_in if "rs" in flags else "%described_a",
            "%described_b",
            int(step > 0 or "nod" not in flags),
        ]
        operands += [] if result == "s32" else [-1 if "nega" in flags else 1, 1]
        operands += [0] * (a.itemsize == 2) * (1 if "rs" in flags else 2)
        return f"wgmma.mma_async.sync.aligned.m64n{n}k{depth}{types} {', '.join(map(str, operands))};"

    kernel = tensor_kernel(instruction, counts, bits, steps, wide, target)
    kernel.launch(blocks, 32 * warps, a_data, b_data, c_data, target=target)
    places = as_registers(np.arange(m * n, dtype=c.dtype).reshape(m, n), accumulator_fragment(rows), 16, warps).ravel()
    got = c_data.reshape(blocks, -1)[:, places.argsort()].reshape(blocks, m, n)[:, diagonal, diagonal]
    return got.ravel()[: len(c)]


@pytest.mark.parametrize("variant", [key[:-2] for key in TENSOR if key.endswith(":a")])
def test_tensor_core(variant):
    a, b, c, d = (TENSOR[f"{variant}:{part}"] for part in "abcd")
    np.testing.assert_array_equal(dot_products(variant, a, b, c), d)


OTHER_CARDS = recorded("other_cards")  # See other_cards.LICENCE.
OPERANDS = {"fp16": ("f16", np.float16), "bf16": ("bf16", BF16), "tf32": ("tf32", np.float32)}
OPERANDS |= {"E4M3": ("e4m3", ml_dtypes.float8_e4m3fn), "E5M2": ("e5m2", ml_dtypes.float8_e5m2)}


@pytest.mark.parametrize("key", [key for key in OTHER_CARDS if ":d" in key])
def test_another_cards_tensor_core(key):
    card, operand, bits = re.split("_|:d", key)
    (name, dtype), result = OPERANDS[operand], np.dtype(f"f{int(bits) // 8}")
    a, b, c, d = (
        OTHER_CARDS[f"{card}_{operand}:{part}"].view(np.float32).astype(held).view(f"u{np.dtype(held).itemsize}")
        for part, held in (("a", dtype), ("b", dtype), ("c", result), (f"d{bits}", result))
    )
    got = dot_products(f"mma_k{a.shape[1]}_{name}_f{bits}", a, b, c, {"Ada": "L40S"}.get(card, card))
    np.testing.assert_array_equal(got, d)


@pytest.mark.parametrize("variant", [key[:-2] for key in CUBLAS if key.endswith(":a")])
def test_a_chain_of_wgmma_gives_the_bits_of_cublas(variant):
    inputs, mode = variant.split("_")
    a, b, d = (CUBLAS[f"{variant}:{part}"] for part in "abd")
    depth = 32 // a.itemsize
    a, b = (np.pad(side, ((0, 0), (0, -side.shape[1] % depth))) for side in (a, b))
    if inputs == "tf32":  # cuBLAS rounds its operands, where the tensor core would cut them
        a, b = (run_instruction("cvt.rn.tf32.f32", "u32", ["f32"], [x.ravel()]).reshape(x.shape) for x in (a, b))
    a, b = np.repeat(a, len(b), axis=0), np.tile(b, (len(a), 1))
    chains = a.shape[1] // 128 if mode == "default" else 1  # for fp8, it adds up short chains in f32
    total = sum(
        dot_products(f"wgmma_k{depth}_{inputs}_f32", *part, np.zeros(len(a), np.uint32)).view(np.float32)
        for part in zip(np.hsplit(a, chains), np.hsplit(b, chains), strict=True)
    )
    np.testing.assert_array_equal(total.astype(BF16 if mode == "bf16" else np.float32).view(d.dtype), d.ravel())
