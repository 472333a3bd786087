"""Every scalar instruction form that the executor models, on the GPU and on the CPU."""

import functools
import itertools
import re

import numpy as np
import pytest

from tests.operands import Dice, draw, edges
from tests.ptx_harness import run_form, size_of, types_in
from workbench.emulator.ptx.syntax import TYPES

pytestmark = pytest.mark.gpu

CASES = 8192
INT, WORD, BITS, W32 = "(u|s)(16|32|64)", "(u|s)(32|64)", "b(16|32|64)", "(u|s)32"
ANY_INT, ROUND, WHOLE = "(u|s)(8|16|32|64)", "(rn|rz|rm|rp)", "(rni|rzi|rmi|rpi)"
FTZ, SAT, RELU, X2, FINITE = "(|.ftz)", "(|.sat)", "(|.relu)", "(|x2)", "(|.satfinite)"
ORDER, FLOAT_ORDER = "(eq|ne|lt|le|gt|ge)", "(eq|ne|lt|le|gt|ge|equ|neu|ltu|leu|gtu|geu|num|nan)"
CONSTANT = (
    "0f(00000000|80000000|000116C2|80400001|3DCCCCCD|40400000|C0E80000|C3020CCD|7149F2CA|7F000001|7F800000|7FC00001)"
)
ONE, TWO, THREE = "=D, $T", "=D, $T, $T", "=D, $T, $T, $T"

# (a|b) stands for each of its choices; D and T for the first and the last type that the first opcode names.
INTEGERS = f"""
(add|sub|min|max|div|rem|mul.lo|mul.hi).{INT} {TWO}
(add|sub).sat.s32 {TWO}
(add|min|max).(u|s)16x2 {TWO}
(min|max).relu.(s32|s16x2) {TWO}
(mad.lo|mad.hi|sad).{INT} {THREE}
(mad|mad24).hi.sat.s32 {THREE}
mul24.(lo|hi).{W32} {TWO}
mad24.(lo|hi).{W32} {THREE}
mul.wide.(u|s)16 =u32, $T, $T
mul.wide.{W32} =u64, $T, $T
mad.wide.(u|s)16 =u32, $T, $T, $u32
mad.wide.{W32} =u64, $T, $T, $u64
add.cc.{WORD} {TWO}; addc.cc.T {TWO}; addc.T {TWO}
sub.cc.{WORD} {TWO}; subc.cc.T {TWO}; subc.T {TWO}
add.cc.{WORD} {TWO}; subc.cc.T {TWO}; addc.T {TWO}
sub.cc.{WORD} {TWO}; addc.cc.T {TWO}; subc.T {TWO}
mad.(lo|hi).cc.{WORD} {THREE}; madc.(lo|hi).cc.T {THREE}; madc.hi.T {THREE}; madc.lo.T {THREE}
(abs|neg).s(16|32|64) {ONE}
(and|or|xor).(b16|b32|b64|pred) {TWO}
(not|mov).(b16|b32|b64|pred) {ONE}
cnot.{BITS} {ONE}
brev.b(32|64) {ONE}
lop3.b32 {THREE}, (0|1|0x1E|0x80|0x96|0xCA|0xE8|0xFF)
lop3.(and|or).b32 =D|=pred, $T, $T, $T, (0x80|0x6A), $pred
(shl|shr).{BITS} =D, $T, $u32
shr.{INT} =D, $T, $u32
shf.(l|r).(wrap|clamp).b32 {THREE}
(popc|clz).b(32|64) =u32, $T
bfind(|.shiftamt).{WORD} =u32, $T
bfe.{WORD} =D, $T, $u32, $u32
bfi.b(32|64) =D, $T, $T, $u32, $u32
bmsk.(wrap|clamp).b32 {TWO}
szext.(wrap|clamp).{W32} {TWO}
fns.b32 {THREE}
prmt.b32(|.f4e|.b4e|.rc8|.ecl|.ecr|.rc16) {THREE}
(dp4a|dp2a.lo|dp2a.hi).{W32}.{W32} {THREE}
(vadd|vsub|vavrg|vabsdiff|vmin|vmax)(2|4).(u32.u32.u32|s32.s32.s32|u32.s32.u32|s32.u32.s32)(|.sat|.add) {THREE}
vset(2|4).(u32.u32|s32.s32|u32.s32).{ORDER}(|.add) {THREE}
mov.b32 =D, {{$b16, $b16}}; mov.b32 {{=b16, =b16}}, $T
mov.b64 =D, {{$b32, $b32}}; mov.b64 {{=b32, =b32}}, $T
mov.b64 =D, {{$b16, $b16, $b16, $b16}}; mov.b64 {{=b16, =b16, =b16, =b16}}, $T
"""
FLOATS = f"""
(add|sub|mul)(|.rn|.rz|.rm|.rp){FTZ}{SAT}.f32 {TWO}
(add|sub|mul|div).{ROUND}.f64 {TWO}
(add|sub|mul)(|.rn){FTZ}{SAT}.f16{X2} {TWO}
(add|sub|mul)(|.rn).bf16{X2} {TWO}
(fma|mad).{ROUND}{FTZ}{SAT}.f32 {THREE}
(fma|mad).{ROUND}.f64 {THREE}
fma.rn{FTZ}(|.sat|.relu).f16{X2} {THREE}
fma.rn{RELU}.bf16{X2} {THREE}
(abs|neg){FTZ}.(f32|f16|f16x2) {ONE}
(abs|neg).(f64|bf16|bf16x2) {ONE}
(min|max){FTZ}(|.NaN)(|.xorsign.abs).(f32|f16|f16x2) {TWO}
(min|max)(|.NaN)(|.xorsign.abs).bf16{X2} {TWO}
(min|max).f64 {TWO}
copysign.f(32|64) {TWO}
div.(rn|rz|rm|rp|approx|full){FTZ}.f32 {TWO}
(rcp|sqrt).{ROUND}(.f32|.ftz.f32|.f64) {ONE}
(rcp|sqrt|rsqrt|sin|cos|lg2|ex2).approx{FTZ}.f32 {ONE}
(rcp.approx.ftz|rsqrt.approx{FTZ}).f64 {ONE}
div.(approx|full){FTZ}.f32 =D, $T, {CONSTANT}
(rcp|sqrt|rsqrt|sin|cos|lg2|ex2|tanh).approx.f32 =D, {CONSTANT}; mov.f32 {ONE}
(rcp|sqrt|rsqrt|sin|cos|lg2|ex2).approx.ftz.f32 =D, {CONSTANT}; mov.f32 {ONE}
(rcp.approx.ftz|rsqrt.approx{FTZ}).f64 =D, (3.0|0.1|1e300); mov.f64 {ONE}
ex2.approx.(f16|ftz.bf16){X2} {ONE}
tanh.approx.(f32|f16|f16x2|bf16|bf16x2) {ONE}
"""
PREDICATES = f"""
setp.{ORDER}.{INT} =pred, $T, $T
setp.(lo|ls|hi|hs).u(16|32|64) =pred, $T, $T
setp.(eq|ne).{BITS} =pred, $T, $T
setp.{FLOAT_ORDER}.(f32|ftz.f32|f64|f16|ftz.f16|bf16) =pred, $T, $T
setp.{FLOAT_ORDER}.(f16|ftz.f16|bf16)x2 =pred|=pred, $T, $T
setp.lt.(s32|f32|f64) =pred|=pred, $T, $T
setp.lt.(and|or|xor).(s32|u64|f32|f64|f16x2|bf16x2) =pred|=pred, $T, $T, (|!)$pred
set.(eq|lt).(u32|s32|f32).(u16|s32|u64|f32|f64) {TWO}
set.(ne|gtu).ftz.(u32|f32|f16).f32 {TWO}
set.(ne|ge).(f16|bf16).(s16|u32|s64|f16|f32|f64) {TWO}
set.(ne|leu).(u16|s16|u32|s32).(f16|bf16) {TWO}
set.(ne|leu){FTZ}.(f16x2|u32|s32).f16x2 {TWO}
set.(ne|leu).(bf16x2|u32|s32).bf16x2 {TWO}
set.lt.(and|or|xor).(u32.s32|f32.f32|f16.f16|f16x2.f16x2|u32.bf16x2) {TWO}, (|!)$pred
selp.(b16|s32|u64|f32|f64) {TWO}, $pred
slct.(b16|s32|u64|f32|f64).(s32|f32) =D, $D, $D, $T
slct.ftz.(b16|s32|u64|f32|f64).f32 =D, $D, $D, $T
testp.(finite|infinite|number|notanumber|normal|subnormal).f(32|64) =pred, $T
"""
CONVERSIONS = f"""
cvt.{ANY_INT}.{ANY_INT} {ONE}
cvt.(u|s)(8|16).(u32|s64) =u32, $T
cvt.(u|s)(32|64).(u|s)(8|16) =D, $u32
cvt.sat.(u8.s8|s8.u8|u16.s8|u16.s16|s16.u16|u32.s16|u32.s32|s32.u32|u64.s32|u64.s64|s64.u64) {ONE}
cvt.sat.((u|s)8.(u|s)16|(u|s)(8|16).{W32}|(u|s)(8|16|32).(u|s)64) {ONE}
cvt.{WHOLE}.{ANY_INT}.(f16|f32|f64) {ONE}
cvt.{WHOLE}.{INT}.bf16 {ONE}
cvt.(rmi|rpi).ftz{SAT}.(u8|s16|s32|u32|s64).f32 {ONE}
cvt.rzi.(u|s)(8|16).f(32|64) =u32, $T
cvt.{ROUND}.(f16|f32|f64).{ANY_INT} {ONE}
cvt.{ROUND}.bf16.{INT} {ONE}
cvt.rn.sat.(f16|f32|f64).(s32|u64) {ONE}
cvt(|.rni|.rzi|.rmi|.rpi)({FTZ}{SAT}.f32.f32|{SAT}.f64.f64|{SAT}.f16.f16|.bf16.bf16) {ONE}
cvt.{ROUND}{FTZ}{SAT}.(f32.f64|f16.f32) {ONE}
cvt.{ROUND}({SAT}.f16.f64|.bf16.f64|{FTZ}.bf16.f32|.bf16.f16|.f16.bf16) {ONE}
cvt({FTZ}{SAT}.f64.f32|{FTZ}{SAT}.f32.f16|{FTZ}.f32.bf16|{SAT}.f64.f16|.f64.bf16|.bf16.f16|.f16.bf16) {ONE}
cvt.(rn|rz){RELU}{FINITE}.(f16|bf16).f32 {ONE}
cvt.(rn|rz){RELU}{FINITE}.(f16|bf16)x2.f32 {TWO}
cvt.(rna{FINITE}|(rn|rz){RELU}).tf32.f32 {ONE}
cvt.rn.satfinite{RELU}.(e4m3|e5m2)x2.f32 {TWO}
cvt.rn.satfinite{RELU}.(e4m3|e5m2)x2.f16x2 {ONE}
cvt.rn{RELU}.f16x2.(e4m3|e5m2)x2 {ONE}
cvt.pack.sat.(u|s)16.s32 =u32, $s32, $s32
cvt.pack.sat.(u|s)(8|4|2).s32.b32 =u32, $s32, $s32, $b32
"""


def expanded(pattern):
    if choice := re.search(r"\(([^()]*)\)", pattern):
        before, after = pattern[: choice.start()], pattern[choice.end() :]
        return [form for option in choice[1].split("|") for form in expanded(before + option + after)]
    types = [word for word in pattern.split()[0].split(".") if word in TYPES]
    return [re.sub(r"\b[DT]\b", lambda letter: types[0 if letter[0] == "D" else -1], pattern)]


FORMS = sorted(
    {form for line in (INTEGERS + FLOATS + PREDICATES + CONVERSIONS).split("\n") if line for form in expanded(line)}
)


@functools.cache
def drawn(name, position):
    dice = Dice(position)
    return np.array([draw(dice, name) for _ in range(CASES)], f"u{size_of(name)}")


def operands_for(form):
    """Random values, after every pair of edge values for the first two sources."""
    types = types_in(form, "$")
    operands = [drawn(name, position).copy() for position, name in enumerate(types)]
    for operand, values in zip(operands, zip(*itertools.product(*map(edges, types[:2])), strict=True), strict=False):
        operand[: len(values)] = values
    return operands


def results(form, operands, backend):
    """Which payload an f64 NaN has is the assembler's choice when there are several sources."""
    arrays = run_form(form, operands, backend)
    if types_in(form, "=") == ["f64"] and len(operands) > 1:
        arrays[0][np.isnan(arrays[0].view(np.float64))] = 2**63 - 1
    return np.array(arrays, np.uint64).T


@pytest.mark.parametrize("form", FORMS)
def test_same_bits(form):
    operands = operands_for(form)
    gpu, ptx = (results(form, operands, backend) for backend in ("gpu", "ptx"))
    wrong = np.flatnonzero((gpu != ptx).any(axis=1))

    def shown(values):
        return " ".join(f"{value:#x}" for value in values)

    assert not wrong.size, "\n".join(
        f"{shown(operand[i] for operand in operands)}: gpu {shown(gpu[i])}, ptx {shown(ptx[i])}" for i in wrong[:8]
    )
