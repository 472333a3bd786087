"""Branches, calls and exits.

A call passes everything on the thread's stack. The callee's frame starts with the number of the place to return to,
followed by its results and its parameters. Each function has registers of its own, so only a recursive one must save
them.
"""

import math
from collections.abc import Sequence

from workbench.core.dtypes import I64, U32, U64, DType, bits_type
from workbench.emulator.arithmetic import integers
from workbench.emulator.graphs import closure
from workbench.emulator.ptx import syntax
from workbench.emulator.ptx.emitter import Emitter
from workbench.emulator.ptx.instructions.registry import instruction
from workbench.emulator.ptx.instructions.system import SYSTEM_CALLS, stop_with_trap
from workbench.emulator.ptx.micro_ops import CodeLabel, Slot, branch
from workbench.emulator.ptx.scope import RETURN_SITE, Fixed, FunctionFrame, ProgramBuilder
from workbench.emulator.ptx.syntax import TYPES, Address, Group, Name, Operand, ParsedFunction, Variable
from workbench.emulator.ptx.variables import lay_out
from workbench.emulator.ptx.vm import control, memory
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.ptx.vm.handlers import BRANCH


@instruction("bra")
def go_to(op: Emitter) -> None:
    op.ignore("uni")
    op.emit(BRANCH, target=op.label(op.operands(1)[0]))


@instruction("brx.idx")
def go_to_indexed(op: Emitter) -> None:
    op.ignore("uni")
    index, table = op.operands(2)
    targets = op.frame.find(table.text) if isinstance(table, Name) else None
    if not isinstance(targets, syntax.Targets):
        op.fail("a list of .branchtargets is needed")
    labels = [op.label(Name(label)) for label in targets.labels]
    op.emit(control.jump(), index=op.source(index, U32), count=len(labels), targets=labels)


@instruction("exit", "ret")
def leave(op: Emitter) -> None:
    op.ignore("uni")
    op.operands(0)
    if op.name == "exit" or op.frame.function.is_entry:
        op.emit(control.exit_lanes())
    else:
        op.emit(BRANCH, target=op.frame.end)


@instruction("trap", "brkpt")
def trap(op: Emitter) -> None:
    op.operands(0)
    op.in_python(stop_with_trap, Effects("python", "control"))


def _push(op: Emitter, base: Slot, offset: int, dtype: DType, slot: Slot) -> None:
    facts = op.locate_at(base, U64, offset, s.IN_LOCAL, dtype.itemsize, write=True)
    op.emit(memory.store(bits_type(dtype), bits_type(dtype), 1), facts, values=[slot])


def _pull(op: Emitter, base: Slot, offset: int, dtype: DType, slot: Slot) -> None:
    facts = op.locate_at(base, U64, offset, s.IN_LOCAL, dtype.itemsize, write=False)
    op.emit(memory.load(bits_type(dtype), bits_type(dtype), 1, False), facts, values=[slot])


def _pass(op: Emitter, item: Operand, formal: Variable, base: Slot, offset: int, *, inwards: bool) -> None:
    """Copies an argument into the callee's frame, which starts at `base`, or copies a result out of it."""
    variable = op.variable(item.text) if isinstance(item, Name) else None
    if not variable or variable.space != "param":
        dtype = TYPES[formal.type]
        move, find = (_push, op.source) if inwards else (_pull, op.target)
        move(op, base, offset, dtype, find(item, dtype))
        return
    if variable.size != formal.size or variable.size > 2**14:
        op.fail(
            f"{variable.name} has {variable.size} bytes, but the callee takes {formal.size}, and the limit is 16,384"
        )
    dtype = TYPES[f"u{8 * math.gcd(8, variable.size, variable.alignment, formal.alignment)}"]
    (own, _, start), carried = op.address(Address(variable.name, 0)), op.temporary(dtype)
    for byte in range(0, variable.size, dtype.itemsize):
        ends = [(own, start + byte), (base, offset + byte)]
        source, target = ends if inwards else reversed(ends)
        _pull(op, *source, dtype, carried)
        _push(op, *target, dtype, carried)


def _declared(op: Emitter, item: Operand) -> Variable:
    variable = op.variable(item.text) if isinstance(item, Name) else None
    return variable or op.fail("the arguments of an indirect call must be declared variables")


@instruction("call")
def call(op: Emitter) -> None:
    op.ignore("uni")
    operands = list(op.instruction.operands)
    results = _bracketed(operands)
    if not operands or not isinstance(callee := operands.pop(0), Name):
        op.fail("a function or a register is needed")
    arguments, builder = _bracketed(operands), op.builder
    function = builder.module.syntax.functions.get(callee.text)
    if function and function.body is None and function.name in SYSTEM_CALLS:
        return _system_call(op, function, results, arguments)
    if function and (function.is_entry or function.body is None):
        op.refuse("dynamic parallelism" if function.is_entry or "cuda" in function.name else function.name)
    if function and (len(results), len(arguments)) != (len(function.results), len(function.parameters)):
        op.fail(f"{function.name} has {len(function.results)} results and {len(function.parameters)} parameters")
    items = [*results, *arguments]
    formals = [*function.results, *function.parameters] if function else [_declared(op, item) for item in items]
    passed = list(zip(items, formals, lay_out(formals, RETURN_SITE + 4)[0], strict=True))

    after, back = CodeLabel(), CodeLabel()
    if op.guard:  # Branch around the call, since the callee may change the guard.
        op.frame.code.append(branch(after, op.instruction, op.guard ^ 1))
        op.guard = 0
    frame_size, stack = builder.fixed_slot(Fixed("frame", op.frame.function, 8)), op.stack_pointer
    base = op.value(integers.arithmetic("add", I64), stack, frame_size)
    for item, formal, offset in passed[len(results) :]:
        _pass(op, item, formal, base, offset, inwards=True)
    _push(op, base, RETURN_SITE, U32, op.constant(len(builder.return_sites), U32))
    builder.return_sites.append(back)
    op.apply(integers.arithmetic("mov", I64), stack, base)
    if function:
        op.frame.callees.add(function)
        op.emit(BRANCH, {"leaves": False}, target=builder.reach(function).start)
    else:
        index = op.value(integers.arithmetic("sub", I64), callee, builder.module.first_function)
        index = op.value(integers.arithmetic("min", U64), index, len(builder.module.functions))
        index = op.value(integers.resize(U32, U64), index)
        jump = op.emit(control.jump(), {"leaves": False}, index=index, count=0, targets=[])
        op.frame.indirect_calls.append(jump)
        builder.reach_by_pointer(formals)
    op.frame.code.append(back)
    op.apply(integers.arithmetic("mov", I64), base, stack)
    op.apply(integers.arithmetic("sub", I64), stack, stack, frame_size)
    for item, formal, offset in passed[: len(results)]:
        _pass(op, item, formal, base, offset, inwards=False)
    op.frame.code.append(after)
    return None


def _bracketed(operands: list[Operand]) -> Sequence[Operand]:
    first = operands[0] if operands else None
    if isinstance(first, Group) and first.bracket == "(":
        del operands[0]
        return first.items
    return ()


def _system_call(
    op: Emitter, function: ParsedFunction, results: Sequence[Operand], arguments: Sequence[Operand]
) -> None:
    types, make_action = SYSTEM_CALLS[function.name]
    if len(arguments) != len(types) or len(results) > 1:
        op.fail(f"{function.name} takes {len(types)} arguments")
    slots = [op.temporary(dtype) for dtype in (U32, *types)]
    for item, dtype, slot in zip(arguments, types, slots[1:], strict=True):
        _pull(op, *op.address(Address(_declared(op, item).name, 0))[::2], dtype, slot)
    op.builder.features.add("ordered")
    op.in_python(make_action(*slots), Effects("python", "control", reads=True, space=s.GENERIC), slots[1:], slots[:1])
    for item in results:
        _push(op, *op.address(Address(_declared(op, item).name, 0))[::2], U32, slots[0])


def _implicit(builder: ProgramBuilder, frame: FunctionFrame) -> Emitter:
    """An emitter for a function's prologue or epilogue."""
    instruction = syntax.Instruction("call", (), None, frame.function.line, frame.function.location, implicit=True)
    return Emitter(builder, frame, instruction, "call")


def begin(builder: ProgramBuilder, frame: FunctionFrame) -> None:
    """Emits a function's prologue, which loads the parameters that are declared as registers."""
    op = _implicit(builder, frame)
    if frame.function.is_entry:
        op.apply(integers.arithmetic("mov", I64), op.stack_pointer, 0)
    for variable in frame.function.parameters:
        if variable.space == "reg":
            if frame.function.is_entry:
                op.fail("a kernel's parameters must be .param")
            dtype = TYPES[variable.type]
            _pull(op, op.stack_pointer, frame.passed[variable], dtype, op.target(Name(variable.name), dtype))


def end(builder: ProgramBuilder, frame: FunctionFrame) -> None:
    """Emits a function's epilogue, which stores the results that are declared as registers."""
    op = _implicit(builder, frame)
    frame.code.append(frame.end)
    if frame.function.is_entry:
        op.emit(control.exit_lanes())
    for variable in frame.function.results:
        if variable.space == "reg":
            dtype = TYPES[variable.type]
            _push(op, op.stack_pointer, frame.passed[variable], dtype, op.source(Name(variable.name), dtype))


def link(builder: ProgramBuilder) -> bool:
    """Completes indirect calls and returns, now that all functions are known. Returns whether any is recursive."""
    starts = [builder.frames[f].start if f in builder.address_taken else -1 for f in builder.module.functions]
    taken = builder.address_taken
    callees = {f: x.callees | taken if x.indirect_calls else x.callees for f, x in builder.frames.items()}
    recursive = False
    for frame in builder.frames.values():
        for jump in frame.indirect_calls:
            jump.operands = jump.operands._replace(count=len(starts), targets=starts)
        if frame.function.is_entry:
            continue
        op, saved = _implicit(builder, frame), []
        if frame.function in closure(callees[frame.function], callees.get):
            recursive = True
            registers = [(TYPES[variable.type], slot) for (variable, _), slot in frame.registers.items()]
            saved = [(frame.reserve(dtype.itemsize, dtype.itemsize), dtype, slot) for dtype, slot in registers]
        body, frame.code = frame.code[1:], frame.code[:1]
        for offset, dtype, slot in saved:
            _push(op, op.stack_pointer, offset, dtype, slot)
        frame.code += body
        for offset, dtype, slot in saved:
            _pull(op, op.stack_pointer, offset, dtype, slot)
        _pull(op, op.stack_pointer, RETURN_SITE, U32, site := op.temporary(U32))
        op.emit(control.jump(), index=site, count=len(builder.return_sites), targets=builder.return_sites)
    return recursive
