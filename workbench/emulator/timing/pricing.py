"""Prices each straight run of the PTX from the machine code that the assembler has made of it.

The assembler hoists, merges and unrolls, so a run's price is not the sum of its instructions'. Each basic block of
machine code is given to the run that decides when it executes, and is cut into *steps*: instructions that a warp issues
without waiting for a scoreboard or for another warp.
"""

import itertools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.targets import SCHEDULERS, WARP_SIZE
from workbench.emulator.timing.card import Card
from workbench.emulator.timing.events import LOAD, STORE, StraightRun
from workbench.emulator.timing.hardware import (
    BRANCH_LATENCY,
    FP64,
    INTEGER,
    ISSUE,
    MULTIPLIER,
    PIPES,
    SPECIAL,
    SPECIAL_LATENCY,
    TENSOR,
)
from workbench.emulator.timing.machine_code import NO_SCOREBOARD, MachineBlock, MachineInstruction

STEP = np.dtype(
    [
        ("pipes", "f4", PIPES),  # the cycles for which it holds each
        ("stall", "f4"),  # the cycles that it takes a warp which has the scheduler to itself
        # The next four are about its last instruction. Only that may set scoreboards or make an event.
        ("latency", "f4"),
        ("wavefronts", "f4"),  # the least that it takes in L1 or shared memory
        ("repeats", "f4"),  # how many times it makes its event's access
        ("product", "f4"),  # the cycles of a wgmma on the tensor cores
        *((name, "i4") for name in ("site", "waits", "result_scoreboard", "source_scoreboard")),
        ("local", "i4"),  # LOAD or STORE if it accesses local memory, and else 0
    ]
)
# The steps of a run. If the assembler has unrolled it, those from `unrolled` on stand for `copies` executions.
PRICE = np.dtype([(name, "i4") for name in ("first", "unrolled", "stop", "copies")])

_PIPE_OF = {
    **dict.fromkeys(("IMAD", "IDP", "IMUL", "HFMA2", "HADD2", "HMUL2"), MULTIPLIER),
    **dict.fromkeys(("IADD3", "LOP3", "PLOP3", "SHF", "LEA", "ISETP", "SEL", "PRMT", "MOV", "IABS", "VIMNMX"), INTEGER),
    **dict.fromkeys(("IMNMX", "FSETP", "FSEL", "FMNMX", "FSET", "F2FP", "I2FP", "SGXT", "BMSK", "CS2R"), INTEGER),
    **dict.fromkeys(("DFMA", "DADD", "DMUL", "DSETP"), FP64),
    **dict.fromkeys(("MUFU", "F2F", "F2I", "I2F", "FRND", "POPC", "FLO", "BREV", "FCHK"), SPECIAL),
}
_ACCESSES = {"LDG", "STG", "LD", "ST", "LDS", "STS", "LDSM", "STSM", "LDGSTS", "ATOM", "ATOMG", "ATOMS", "RED", "REDG"}
_UNRECORDED = {"LDL", "STL", "SHFL", "MOVM"}  # These pass through L1 too, even with no event.
_INDEXED = {"LDC": "ld.const", "LDL": "ld.local", "STL": "st.local"}  # Parameters and spills make no event.
_WITH_EVENTS = re.compile(r"BAR|SYNCS|UTMA(LDG|STG|REDG)|UBLK|.GMMA|(WARPGROUP\.|LDG)?DEPBAR|UCGABAR|ARRIVES")
# The assembler makes at most one machine instruction of these, so their number tells how often it has copied a run.
_ONE_TO_ONE = {
    re.compile(r"(ld|st)\.(global|shared)|bar\.sync"): ("LDG", "STG", "LDS", "STS", "BAR"),
    re.compile(r"(fma|mul|add|sub)(\.\w+)*\.f(32|64)$"): ("F", "D"),
    re.compile(r"(sin|cos|ex2|lg2|rcp|rsqrt|sqrt|tanh)\.approx.*f32"): ("MUFU",),
}
_TWO_PASSES = re.compile(r"IMAD\.(WIDE|HI)")
_WGMMA = "wgmma.mma_async"
_LONGEST_STEP = 16  # instructions; warps that share a scheduler take turns by steps
_LONGEST_SLOW_PATH = 10
_SWAP_LOOP = 4  # A loop of compare-and-swap passes through shared memory about this many times for one update.


class Prices(NamedTuple):
    runs: NDArray  # a PRICE for each
    steps: NDArray  # Step 0 is empty, for an event that no instruction stands for.
    instructions: list[Sequence[MachineInstruction]]  # of each step


def prices_of(blocks: Sequence[MachineBlock], runs: Sequence[StraightRun], counts: NDArray, card: Card) -> Prices:
    """`counts` says how often each run was executed."""
    opcodes = {line: opcode for run in runs for line, opcode in run.opcodes.items()}
    sites, owned = frozenset[int]().union(*(run.sites for run in runs)), _owned(blocks, runs, counts, opcodes)
    prices, instructions = np.zeros(len(runs), PRICE), list[Sequence[MachineInstruction]]([()])
    for number in np.flatnonzero(counts).tolist():
        once, unrolled, copies = _versions(owned[number], runs[number].opcodes)
        first = len(instructions)
        instructions += _cut(once)
        middle = len(instructions)
        instructions += _cut(unrolled)
        prices[number] = first, middle, len(instructions), copies
    steps = np.zeros(len(instructions), STEP)
    steps[0] = (0,) * PIPES, 0, 0, 0, 1, 0, -1, 0, NO_SCOREBOARD, NO_SCOREBOARD, 0
    steps[1:] = [_step(own, sites, opcodes, card) for own in instructions[1:]]
    return Prices(prices, steps, instructions)


def pipe_of(instruction: MachineInstruction) -> int:
    """The pipe that an instruction needs beside its issue slot, or else ISSUE."""
    if ".MMA" in instruction.opcode:  # The assembler gives half of its f16 arithmetic to idle tensor cores.
        return ISSUE
    return TENSOR if instruction.name[1:] == "MMA" else _PIPE_OF.get(instruction.name, ISSUE)


def _has_event(instruction: MachineInstruction) -> bool:
    return instruction.name in _ACCESSES or bool(_WITH_EVENTS.match(instruction.opcode))


def _is_rare(block: MachineBlock, opcodes: Mapping[int, str]) -> bool:
    """Whether it is a division's slow path, a shuffle's path for diverged lanes, or the endless loop after an exit."""
    code = block.instructions
    calls = any(x.name == "CALL" and not opcodes.get(x.line, "").startswith("call") for x in code)
    is_slow_path = calls and len(code) <= _LONGEST_SLOW_PATH and not any(map(_has_event, code))
    return is_slow_path or code[0].target in block.labels or any(x.opcode == "WARPSYNC.COLLECTIVE" for x in code)


def _owned(
    blocks: Sequence[MachineBlock], runs: Sequence[StraightRun], counts: NDArray, opcodes: Mapping[int, str]
) -> dict[int, list[MachineBlock]]:
    """Gives each block to a run. Arithmetic moves freely between blocks, so accesses and branches decide first."""
    run_of = {line: number for number, run in enumerate(runs) for line in run.opcodes}
    position = {label: at for at, block in enumerate(blocks) for label in block.labels}
    targets = ((at, position.get(block.instructions[-1].target, len(blocks))) for at, block in enumerate(blocks))
    loop_heads, owned = {target for at, target in targets if target <= at}, defaultdict(list)
    for at, block in enumerate(blocks):
        known = [x for x in block.instructions if x.line in run_of]
        if not known or _is_rare(block, opcodes):
            continue
        anchors = [run_of[x.line] for x in known if _has_event(x) or (x.target and opcodes[x.line].startswith("bra"))]
        if anchors:  # Runs under an `if` have become predicated instructions, and execute less often than their block.
            owner = max(anchors, key=counts.__getitem__)
        elif at + 1 in loop_heads:  # It holds what has been hoisted out of the loop.
            owner = min((run_of[x.line] for x in known), key=counts.__getitem__)
        else:
            owner = statistics.mode(run_of[x.line] for x in known)
        owned[owner].append(_with_own_products(block, runs[owner], opcodes))
    return owned


def _with_own_products(block: MachineBlock, run: StraightRun, opcodes: Mapping[int, str]) -> MachineBlock:
    """The assembler may give a wgmma the line of another instruction. Their order then tells them apart."""
    own = [line for line, opcode in run.opcodes.items() if opcode.startswith(_WGMMA)]
    if not own or all(opcodes.get(x.line, "").startswith(_WGMMA) for x in block.instructions if "GMMA" in x.name):
        return block
    lines = itertools.cycle(own)
    return MachineBlock(
        block.labels, [x._replace(line=next(lines)) if "GMMA" in x.name else x for x in block.instructions]
    )


def _copies(code: Sequence[MachineInstruction], opcodes: Mapping[int, str]) -> int:
    """How many copies of a run's work this code holds."""
    repeats = Counter((x.line, x.opcode) for x in code if x.line in opcodes and not x.opcode.endswith(("MOV", "U32")))
    sure = [
        count
        for (line, opcode), count in repeats.items()
        if any(ptx.match(opcodes[line]) and opcode.startswith(names) for ptx, names in _ONE_TO_ONE.items())
    ]
    # An instruction may become a sequence with repeats of its own, and a loop's test is not copied.
    by_line = defaultdict(list)
    for (line, _), count in repeats.items():
        if not opcodes[line].startswith(("bra", "setp")):
            by_line[line].append(count)
    usual = [max(statistics.multimode(counts)) for counts in by_line.values()]
    return max(statistics.multimode(sure)) if sure else statistics.median_low(usual or [1])


def _versions(
    blocks: Sequence[MachineBlock], opcodes: Mapping[int, str]
) -> tuple[list[MachineInstruction], list[MachineInstruction], int]:
    """Returns the code for one execution of a run, its unrolled loop if it has one, and the copies in that."""
    loops = [x.instructions for x in blocks if x.instructions[-1].target in x.labels]
    loops = [code for code in loops if opcodes.get(code[-1].line, "").startswith("bra")]
    loops.sort(key=lambda code: _copies(code, opcodes))
    code = loops[0] if loops else [instruction for block in blocks for instruction in block.instructions]
    # The last copy is kept, since that is the remainder loop if there is one.
    copies, left, once = _copies(code, opcodes), Counter((x.line, x.opcode) for x in code), []
    wanted = {key: max(round(count / copies), 1) for key, count in left.items()}
    for instruction in code:
        left[key := (instruction.line, instruction.opcode)] -= 1
        once += [instruction] * (left[key] < wanted[key])
    most = _copies(loops[-1], opcodes) if loops else 1
    return once, loops[-1] if most > 1 else [], most


def _cut(code: Sequence[MachineInstruction]) -> Iterator[Sequence[MachineInstruction]]:
    start = 0
    for stop, last in enumerate(code, 1):
        sets = last.result_scoreboard != NO_SCOREBOARD or last.source_scoreboard != NO_SCOREBOARD
        ends = sets or _has_event(last) or last.name in _UNRECORDED or stop - start == _LONGEST_STEP
        if ends or stop == len(code) or code[stop].waits:
            yield code[start:stop]
            start = stop


def _mma_cycles(opcode: str, card: Card) -> float:
    """An m16n8 product of 32 bytes along k takes the same time for each type, except that f64 has an fma's rate."""
    shape = re.search(r"\.(16|8)x?8x?(\d+)", opcode)
    rows, depth = (int(shape[1]), int(shape[2])) if shape else (16, 16)
    if opcode.startswith("DMMA"):
        return rows * 8 * depth * SCHEDULERS / (2 * card.fp64_rate)
    size = 4 if "TF32" in opcode else {"HMMA": 2, "BMMA": 1 / 8}.get(opcode[:4], 1)
    return rows * 8 * depth * size * SCHEDULERS / card.mma_rate


def _stall(instruction: MachineInstruction, card: Card) -> float:
    """A fence beyond the block waits for its earlier stores to reach L2, and then for its own answer."""
    if instruction.name == "MEMBAR" and not instruction.opcode.endswith(".CTA"):
        return 2 * card.l2_latency
    return max(instruction.stall, 1) + BRANCH_LATENCY * (instruction.name in ("BRA", "BRX", "CALL", "RET"))


def _step(
    code: Sequence[MachineInstruction], sites: frozenset[int], opcodes: Mapping[int, str], card: Card
) -> tuple[object, ...]:
    rates = {
        MULTIPLIER: card.integer_rate,
        INTEGER: card.integer_rate,
        FP64: card.fp64_rate,
        SPECIAL: card.special_rate,
    }
    pipes, last = [float(len(code))] + [0.0] * (PIPES - 1), code[-1]
    for instruction in code:
        if (pipe := pipe_of(instruction)) == TENSOR:
            pipes[pipe] += _mma_cycles(instruction.opcode, card)
        elif pipe != ISSUE:
            pipes[pipe] += WARP_SIZE * SCHEDULERS / rates[pipe] * (2 if _TWO_PASSES.match(instruction.opcode) else 1)
    # At best, shared memory serves the lanes of a vector load in pairs.
    wavefronts = last.words * (1 if last.name in (*_UNRECORDED, "LDG") else 0.5 if last.name == "LDS" else 0)
    product = 0.0
    if shape := re.search(r"GMMA\.64x(\d+)", last.opcode):
        # The four warps share the reading of B. A row of either operand has 32 bytes, and a wavefront 128.
        columns, is_a_shared = int(shape[1]), not re.match(r"\s*R\d+, R\d+", last.operands)
        product, wavefronts = 2 * 16 * columns * 16 * SCHEDULERS / card.wgmma_rate, columns / 16 + 4 * is_a_shared
    is_swap_guess = last.name == "LDS" and opcodes.get(last.line, "").startswith(("atom", "red"))
    is_indexed = opcodes.get(last.line, "").startswith(_INDEXED.get(last.name, "none"))
    site = last.line if last.line in sites and (_has_event(last) or is_indexed) and not is_swap_guess else -1
    latency = SPECIAL_LATENCY if last.name in _PIPE_OF or last.name == "SHFL" else card.shared_latency
    timing = (
        sum(_stall(instruction, card) for instruction in code),
        latency,
        wavefronts,
        _SWAP_LOOP if "CAST" in last.opcode else 1,
        product,
    )
    return (
        pipes,
        *timing,
        site,
        code[0].waits,
        last.result_scoreboard,
        last.source_scoreboard,
        {"LDL": LOAD, "STL": STORE}.get(last.name, 0),
    )
