"""Random CUDA kernels that end, have no races, and so must give the same bits on the GPU and on the CPU.

    python -m tests.random_kernels --count 2000 --jobs 16      # compares the two; needs a GPU
    python -m tests.random_kernels --count 40 --record tests/data/random_kernels.json
    python -m tests.random_kernels --show 7

Every assignment folds its value into a row of the output, so the first row that differs names the statement.

About one kernel in a hundred does differ, because the assembler optimises the PTX. A difference is put down to that if
the GPU agrees with the CPU once the optimiser is off. With CUDA 13.0, it:
- keeps a NaN's bits where it drops -(-x) or min(x, x), or moves a negation into a selection (seeds 493, 481, 184);
- rounds an approximate function correctly if it can work out the operand (2349);
- takes tanh.approx never to give a NaN (2004);
- miscompiles: it loses a conversion of 0 or 1 to a float (576, 821), a negation before a three-way minimum (2217),
  and the constant of an add.s16x2 (1403); 1050 makes an illegal access, which it does not without the optimiser.
"""

import argparse
import hashlib
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import workbench as wb
from tests.operands import Dice, draw
from workbench.compilers.nvrtc import require_nvrtc
from workbench.gpu.driver import DriverError

BLOCKS, INPUTS, VARIABLES = 2, 8, 3


class Kind(NamedTuple):
    """A type of value. Its variables are named by its letter: u0, u1, ..."""

    declared: str
    drawn: str
    from_bits: str
    literals: str


KINDS = {
    "u": Kind("u32", "u32", "u32", "0u 1u 3u 7u 10u 32u 255u 1000u 0xFFFFu 0x80000000u 0x9E3779B9u 0xFFFFFFFFu"),
    "w": Kind("u64", "u64", "u64", "1ull 10ull 0xFFFFFFFFull 0x100000000ull 0x9E3779B97F4A7C15ull ~0ull"),
    "f": Kind("float", "f32", "__uint_as_float", "0.f -0.f 1.f -1.f 2.f .5f .1f 3.f -7.25f 1e-40f 1e30f"),
    "d": Kind("double", "f64", "__longlong_as_double", "0. 1. -1. 2. .1 3. 1e-310 1e300"),
    "h": Kind("u16", "f16", "u16", "u16(0x3C00) u16(0xB555)"),
    "b": Kind("u16", "bf16", "u16", "u16(0x3F80) u16(0xC049)"),
    "H": Kind("u32", "f16x2", "u32", "0x3C00B555u"),
    "B": Kind("u32", "bf16x2", "u32", "0x3F80C049u"),
}

# $u is an expression of kind u; $i and $l are signed ones, and $p is a condition. [[a b]] is a choice.
# ptx(opcode, result, sources...) is one instruction. An f64 passes through `tidy` wherever a NaN's bits would show.
EXPRESSIONS = {
    "u": """
        $u [[+ - * & | ^]] $u; $u [[+ - * & | ^]] $u; $u * $u + $u; [[~ -]]$u; $u [[<< >>]] ($u & 31); $i >> ($u & 31)
        $u [[<< >>]] [[1 5 16 31]]; $u >> [[3 8 20]] & [[1 15 255]]; [[quotient modulo]]($u, $u); $p
        [[quotient modulo]]($i, $i); $i [[/ %]] [[3 8 -7 1000]]; [[min max __umulhi __umul24 __uhadd __urhadd]]($u, $u)
        [[min max __mulhi __mul24 __hadd __rhadd]]($i, $i); [[__popc __clz __ffs __brev]]($u); __byte_perm($u, $u, $u)
        [[__popcll __clzll __ffsll]]($w); __funnelshift_[[l r lc rc]]($u, $u, $u); __sad($i, $i, $u); __usad($u, $u, $u)
        [[__dp4a __dp2a_lo __dp2a_hi]]($i, $i, $i); [[__dp4a __dp2a_lo __dp2a_hi]]($u, $u, $u); $w; $w >> 32
        ([[char u8 short u16]])$u; __v[[add sub addss subus absdiffu maxs minu avgu cmpgts seteq]][[2 4]]($u, $u)
        __v[[imax3 imin3 iaddmax]]_[[s32 s16x2 s32_relu]]($u, $u, $u); __float2[[int uint]]_$r($f); bits($f)
        __double2[[int uint]]_$r($d); __double2[[hi lo]]int(tidy($d)); $[[h b H B]]; local[$u % 8]; table[$u % 8]
        ptx(cvt.rni.s32.f16, u, h); ptx(cvt.rzi.u32.bf16, u, b); called($u, $f); abs($i | 1)
    """,
    "w": """
        $w [[+ - * & | ^]] $w; $w [[+ - * & | ^]] $w; [[~ -]]$w; $w [[<< >>]] ($u & 63); $l >> ($u & 63); $u; $i
        $w [[<< >>]] [[1 31 32 45]]; [[quotient modulo]]($w, $w); [[quotient modulo]]($l, $l); $l [[/ %]] [[3 16 -10]]
        [[min max __umul64hi]]($w, $w); [[min max __mul64hi]]($l, $l); u64($u) * $u + $w; i64($i) * $i; __brevll($w)
        __float2[[ll ull]]_$r($f); __double2[[ll ull]]_$r($d); bits($d); u64($u) << 32 | $u
    """,
    "f": """
        $f [[+ - * /]] $f; $f [[+ - *]] $f; $f * $f [[+ -]] $f; $f * $f - $f * $f; -$f
        __f[[add sub mul div]]_$r($f, $f)
        __fmaf_$r($f, $f, $f); __f[[sqrt rcp]]_$r($f); [[fminf fmaxf copysignf fdimf]]($f, $f); __uint_as_float($u)
        [[fabsf floorf ceilf truncf rintf roundf __saturatef sqrtf]]($f); [[__fdividef __powf]]($f, $f)
        [[__expf __exp10f __logf __log2f __sinf __cosf __tanf rsqrtf __frsqrt_rn]]($f); ptx(tanh.approx.f32, f, f)
        [[expf exp2f expm1f logf log2f log1pf sinf cosf tanhf atanf asinf erff cbrtf sinpif coshf]]($f)
        [[powf atan2f hypotf fmodf remainderf nextafterf]]($f, $f); ldexpf($f, $i % 300); __int2float_$r($i)
        __uint2float_$r($u); __[[ll ull]]2float_$r($w); __double2float_$r(tidy($d)); ptx(cvt.f32.f16, f, h)
        ptx(cvt.f32.bf16, f, b)
    """,
    "d": """
        $d [[+ - * /]] $d; $d [[+ - *]] $d; $d * $d [[+ -]] $d; -$d; __d[[add sub mul div]]_$r($d, $d); $f; $[[u i]]
        __fma_$r($d, $d, $d); __d[[sqrt rcp]]_$r($d); [[fmin fmax]]($d, $d); copysign($d, tidy($d))
        [[fabs floor ceil trunc rint round sqrt rsqrt]]($d); [[exp log sin cos tanh atan erf cbrt log1p]]($d)
        [[pow atan2 hypot fmod]]($d, $d); __[[ll ull]]2double_$r($w); __longlong_as_double($w)
    """,
    "h": """
        ptx([[add sub mul min max]].f16, h, h, h); ptx(fma.rn[[. .sat. .relu.]]f16, h, h, h, h)
        ptx(cvt.$r.f16.f32, h, f)
        ptx([[neg abs ex2.approx tanh.approx cvt.rni.f16]].f16, h, h); ptx(cvt.rn.f16.s32, h, u); $H >> [[0 16]]
    """,
    "b": """
        ptx([[add sub mul min max]].bf16, b, b, b); ptx(fma.rn[[. .relu.]]bf16, b, b, b, b); ptx(cvt.$r.bf16.f32, b, f)
        ptx([[neg abs ex2.approx.ftz tanh.approx]].bf16, b, b); $B >> [[0 16]]
    """,
    "H": """
        ptx([[add sub mul min max]].f16x2, H, H, H); ptx(fma.rn.f16x2, H, H, H, H); ptx([[neg abs]].f16x2, H, H)
        ptx(cvt.rn.f16x2.f32, H, f, f); u32($h) << 16 | $h
    """,
    "B": """
        ptx([[add sub mul min max]].bf16x2, B, B, B); ptx(fma.rn.bf16x2, B, B, B, B); ptx([[neg abs]].bf16x2, B, B)
        ptx(cvt.rn.bf16x2.f32, B, f, f); u32($b) << 16 | $b
    """,
    "p": """
        $u [[< >= !=]] $u; $i [[< >]] $i; $w < $w; $l <= $l; $f [[< <= > >= == !=]] $f; $d [[< >= !=]] $d; !($f < $f)
        $u & [[1 2 6]]; (t + $u) % 3; $p [[&& || !=]] $p; [[isnan isinf isfinite signbit]]($f); lane < [[1 7 16 31]]
    """,
}
# Among the lanes of MASK.
COLLECTIVES = """
    __[[ballot any all uni]]_sync(MASK, $p); __match_any_sync(MASK, $[[u w]] & 3); __match_all_sync(MASK, $p + 0, &same)
    __reduce_[[add min max and or xor]]_sync(MASK, $u); __reduce_[[min max]]_sync(MASK, $i)
    __shfl_sync(MASK, $u, __ffs(MASK) - 1)
    __shfl_sync(MASK, $u, 31 - __clz(MASK & ~0u >> 31 - lane >> 1 | MASK & -MASK))
"""
# Each has a row of counters to itself, so that the order of the threads does not matter.
ATOMICS = """
    atomicAdd((u32*)AT, $u); atomicAdd(AT, $w); atomicMax((int*)AT, $i); atomicMin((i64*)AT, $l); atomicXor(AT, $w)
    atomicOr((u32*)AT, 1u << $u % 32); atomicInc((u32*)AT, 11); atomicDec((u32*)AT, 5); atomicMax(AT, $w)
"""
PRELUDE = """\
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef long long i64; typedef unsigned long long u64;
__constant__ u32 table[8] = {2, 0xDEADBEEF, 0, 77, 0x80000000, 31, 0xFFFFFFFF, 0x3F800000};
template <class T> T quotient(T a, T b) { return b == 0 || b == T(-1) ? a : a / b; }
template <class T> T modulo(T a, T b) { return b == 0 || b == T(-1) ? a : a % b; }
template <class T> u64 bits(T x) { return x; }
u64 bits(float x) { return __float_as_uint(x); }
u64 bits(double x) { u64 b = __double_as_longlong(x); return b << 1 > 0xFFE0000000000000 ? 0x7FF8000000000000 : b; }
double tidy(double x) { return __longlong_as_double(bits(x)); }
__noinline__ u32 called(u32 a, float x) { while (a % 4 && x < 100) a += a / 8 + 1, x = x * x + 2; return a ^ x > 9; }
#define KEEP(row, x) out[row * threads + t] = out[row * threads + t] * 0x9E3779B97F4A7C15 + bits(x)
"""
FULL = "0xFFFFFFFFu"


def entries(text):
    return [entry.strip() for entry in re.split(r"[;\n]", text) if entry.strip()]


class Place(NamedTuple):
    """What may be written at a point in the kernel."""

    depth: int = 0
    whole_block: bool = True
    mask: str | None = FULL  # of the lanes that get here, if it is known
    may_leave_loop: bool = False


class Writer:
    def __init__(self, seed):
        self.dice, self.rows, self.names, self.wrappers = Dice(seed), 0, 0, {}
        self.kinds = self.dice.pick(("uuw", "uff", "ufdd", "ufhbHB", "uuwffdhbHB"))

    def name(self):
        self.names += 1
        return f"n{self.names}"

    def fill(self, template, depth=2):
        template = re.sub(r"\[\[(.*?)\]\]", lambda choices: self.dice.pick(choices[1].split()), template)
        template = template.replace("$r", self.dice.pick(("rn", "rz", "rd", "ru")))
        template = re.sub(r"ptx\((.*?)\)", lambda call: self.instruction(*call[1].split(", ")), template)
        return re.sub(r"\$(\w)", lambda kind: self.expression(kind[1], depth), template)

    def instruction(self, opcode, *kinds):
        opcode = opcode.replace(".rd.", ".rm.").replace(".ru.", ".rp.")
        name, types = opcode.replace(".", "_"), [KINDS[kind].declared for kind in kinds]
        result, *sources = (f'{ {"u16": "h", "u32": "r", "float": "f"}[of] }"(x{i})' for i, of in enumerate(types))
        parameters = ", ".join(f"{of} x{i}" for i, of in enumerate(types) if i)
        text = f"{opcode} {', '.join(f'%{i}' for i in range(len(kinds)))};"
        inputs = ", ".join('"' + source for source in sources)
        self.wrappers[name] = (
            f'{types[0]} {name}({parameters}) {{ {types[0]} x0; asm("{text}" : "={result} : {inputs}); return x0; }}'
        )
        return f"{name}({', '.join(f'${kind}' for kind in kinds[1:])})"

    def expression(self, kind, depth):
        dice = self.dice
        if kind in "il":
            return f"int({self.expression('u', depth)})" if kind == "i" else f"i64({self.expression('w', depth)})"
        if kind == "p":
            return f"bool({self.fill(dice.pick(entries(EXPRESSIONS['p'])), depth - 1)})"
        if depth > 0 and dice.below(4):
            template = dice.pick([*entries(EXPRESSIONS[kind]), f"$p ? ${kind} : ${kind}"])
            return f"{KINDS[kind].declared}({self.fill(template, depth - 1)})"
        leaf = dice.below(10)
        if leaf == 0:
            return f"({dice.pick(KINDS[kind].literals.split())})"
        return self.input(kind, dice.below(INPUTS)) if leaf < 4 else f"{kind}{dice.below(VARIABLES)}"

    def input(self, kind, index):
        return f"{KINDS[kind].from_bits}(in[{list(KINDS).index(kind) * INPUTS + index} * threads + t])"

    def assign(self, kind, template, depth=2):
        variable = f"{kind}{self.dice.below(VARIABLES)}"
        self.rows += 1
        return f"{variable} = {self.fill(template, depth)}; KEEP({self.rows - 1}, {variable});"

    def block(self, place, count=None):
        inner = place._replace(depth=place.depth + 1)
        statements = [self.statement(inner) for _ in range(count or 1 + self.dice.below(3))]
        return "{\n  " + "\n".join(statements).replace("\n", "\n  ") + "\n}"

    def statement(self, place):
        choices = [self.arithmetic] * 8 + [self.local_store, self.atomic]
        choices += [self.branch, self.loop, self.switch] * (place.depth < 3)
        choices += [self.voted_branch, self.uniform_loop] * (place.depth < 3 and place.mask is not None)
        choices += [self.leave] * 3 * place.may_leave_loop
        choices += [self.collective] * 2 * (place.mask is not None) + [self.shuffle] * (place.mask == FULL)
        choices += [self.exchange, self.shared_atomic, self.block_vote] * place.whole_block
        return self.dice.pick(choices)(place)

    def arithmetic(self, place):
        kind = self.dice.pick(self.kinds)
        return self.assign(kind, self.dice.pick(entries(EXPRESSIONS[kind])), self.dice.below(3))

    def local_store(self, place):
        return self.fill("local[$u % 8] [[= += ^=]] $u;", 1)

    def atomic(self, place):
        row, template = self.dice.pick(list(enumerate(entries(ATOMICS))))
        return self.fill(template.replace("AT", f"(counters + {8 * row} + $u % 8)"), 1) + ";"

    def branch(self, place):
        inner = place._replace(whole_block=False, mask=None)
        text = f"if ({self.fill('$p')}) {self.block(inner)}"
        return f"{text} else {self.block(inner)}" if self.dice.below(2) else text

    def voted_branch(self, place):
        mask, rest = self.name(), self.name()
        then, otherwise = (self.block(Place(place.depth, False, lanes)) for lanes in (mask, rest))
        vote = f"u32 {mask} = __ballot_sync({place.mask}, {self.fill('$p')}), {rest} = {place.mask} & ~{mask};"
        return f"{{ {vote}\nif ({mask} >> lane & 1) {then} else {otherwise} }}"

    def loop(self, place):
        n, body = self.name(), self.block(Place(place.depth, False, None, True), 2 + self.dice.below(3))
        if self.dice.below(3):
            return self.fill(f"for (u32 {n} = $u % 6; {n} < [[3 5 9]]; {n}++) ", 1) + body
        return f"{{ u32 {n} = 0; do {body} while (++{n} < 5 && {self.fill('$p')}); }}"

    def uniform_loop(self, place):
        n = self.name()
        return self.fill(f"for (u32 {n} = 0; {n} < [[2 3 blockIdx.x+1]]; {n}++) ") + self.block(place)

    def leave(self, place):
        return self.fill("if ($p) [[break continue]];")

    def switch(self, place):
        inner, count = place._replace(whole_block=False, mask=None), 2 + self.dice.below(5)
        labels = [*(f"case {value}" for value in range(count)), "default"]
        cases = "\n".join(f"{label}: {self.block(inner, 1)}{' break;' * bool(self.dice.below(4))}" for label in labels)
        return f"switch ({self.fill('$u', 1)} % {count + 2}) {{\n{cases}\n}}"

    def collective(self, place):
        return self.assign("u", self.dice.pick(entries(COLLECTIVES)).replace("MASK", place.mask), 1)

    def shuffle(self, place):
        kind = self.dice.pick("uwfd")
        return self.assign(kind, f"__shfl[[_ _up_ _down_ _xor_]]sync({FULL}, ${kind}, $u % 32, [[2 8 16 32 32]])", 1)

    def exchange(self, place):
        """The index is worked out after the barrier, from nothing that is shared."""
        part = self.dice.pick(("u8", "u16", "u32", "u64"))
        read = self.assign(self.dice.pick("uw"), f"(({part}*)tile)[$u % (blockDim.x * 8 / sizeof({part}))]", 1)
        return f"tile[threadIdx.x] = {self.fill('$w')}; __syncthreads();\n{read} __syncthreads();"

    def shared_atomic(self, place):
        update = self.fill("if ($p) " + self.dice.pick(entries(ATOMICS)).replace("AT", "(tile + $u % 16)"), 1)
        read = self.assign("w", "tile[lane % 16]")
        return (
            f"tile[threadIdx.x] = {self.fill('$w', 0)}; __syncthreads();\n"
            f"{update}; __syncthreads();\n{read} __syncthreads();"
        )

    def block_vote(self, place):
        return self.assign("u", "__syncthreads_[[count and or]]($p)")

    def kernel(self):
        body = self.block(Place(), 10)
        variables = "\n".join(
            f"{kind.declared} {', '.join(f'{letter}{i} = {self.input(letter, i)}' for i in range(VARIABLES))};"
            for letter, kind in KINDS.items()
        )
        wrappers = "\n".join(self.wrappers.values())
        return f"""{PRELUDE}{wrappers}
__global__ void generated(const u64* in, u64* out, u64* counters) {{
__shared__ u64 tile[128];
const u32 threads = gridDim.x * blockDim.x, t = blockIdx.x * blockDim.x + threadIdx.x, lane = t % 32;
{variables}
u32 local[8] = {{u0, u1, u2, t, 4, 5, 6, 7}};
int same;
{body}
}}
"""


class Case:
    def __init__(self, seed, options=()):
        writer = Writer(seed)
        self.source, dice = writer.kernel(), writer.dice
        self.rows, self.block = writer.rows, dice.pick((32, 64, 96, 128))
        self.options = options + dice.pick(((),) * 6 + (("--use_fast_math",), ("--fmad=false",)))
        count = INPUTS * BLOCKS * self.block
        self.inputs = np.array([draw(dice, kind.drawn) for kind in KINDS.values() for _ in range(count)], np.uint64)
        self.kernel = wb.Kernel.from_cuda(self.source, "generated", options=self.options)

    def run(self, backend):
        """A row for each assignment, then the counters, as rows too."""
        out = np.zeros((self.rows + 2, BLOCKS * self.block), np.uint64)
        self.kernel.launch(BLOCKS, self.block, self.inputs, out[: self.rows], out[self.rows :], backend=backend)
        return out


def digest(out):
    return hashlib.sha256(out.astype("<u8").tobytes()).hexdigest()[:16]


def compare(seed):
    """The digest of the GPU's output, and what is wrong, if anything is."""
    try:
        case = Case(seed)
        ptx = case.run("ptx")  # first, since a kernel that hangs is stopped here
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"
    gpu = case.run("gpu")
    for row, thread in np.argwhere(gpu != ptx)[:1]:
        where = next((line.strip() for line in case.source.split("\n") if f"KEEP({row}," in line), "the atomics")
        literal = Case(seed, ("--ptxas-options=-O0",)).run("gpu")
        cause = "the assembler's optimiser" if (literal[row] == ptx[row]).all() else "unknown"
        values = f"{gpu[row, thread]:#x} on gpu and {ptx[row, thread]:#x} on ptx"
        return digest(gpu), f"thread {thread} has {values} (cause: {cause}) after {where}"
    return digest(gpu), None


_gpu_faults = []


def compare_unless_faulted(seed):
    """After a fault on the GPU, a process can launch nothing more."""
    try:
        return None if _gpu_faults else compare(seed)
    except DriverError as error:
        _gpu_faults.append(seed)
        return None, f"{error} on gpu alone"


def outcomes(seeds, jobs):
    while seeds:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            results, seeds = zip(seeds, pool.map(compare_unless_faulted, seeds), strict=True), []
            for seed, result in results:
                if result:
                    yield seed, *result
                else:
                    seeds.append(seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--record", type=Path, help="where to write the digests of the GPU's outputs")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one kernel, and run none")
    options = parser.parse_args()
    if options.show is not None:
        return print(Writer(options.show).kernel())
    seeds, digests, failures = range(options.first, options.first + options.count), {}, 0
    for seed, recorded, problem in outcomes(seeds, options.jobs):
        digests[seed] = recorded
        if problem:
            failures += 1
            print(f"seed {seed}: {problem}", flush=True)
    if options.record:
        options.record.write_text(json.dumps({"nvrtc": require_nvrtc(), "digests": digests}, indent=1) + "\n")
    print(f"{len(seeds) - failures} of {len(seeds)} kernels give the same bits")
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
