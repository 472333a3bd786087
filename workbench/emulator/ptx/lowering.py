"""Lowering: turns a kernel's syntax into a program of micro-ops that the executor can run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from workbench.core.architectures import Architecture
from workbench.core.cxx import source_name
from workbench.core.interrupts import uncollected
from workbench.core.layouts import round_up
from workbench.core.progress import Task, shown
from workbench.emulator.ptx.instructions import calls, lower_instruction
from workbench.emulator.ptx.instrument import Instrumenter
from workbench.emulator.ptx.micro_ops import CodeLabel, Listing, assemble, in_flow_order
from workbench.emulator.ptx.program import Details, Program
from workbench.emulator.ptx.scope import MAX_FRAME_BYTES, FunctionFrame, ProgramBuilder
from workbench.emulator.ptx.shortcuts import with_shortcuts
from workbench.emulator.ptx.syntax import (
    Instruction,
    Label,
    NotUnderstood,
    StatementBlock,
    Targets,
    Variable,
    unmodelled,
)
from workbench.emulator.ptx.variables import LoadedModule, SharedMemory
from workbench.emulator.ptx.variants import Variant

_COLD_SECONDS = 10  # for a first kernel, when none of the handlers has been compiled


def lower(
    module: LoadedModule,
    name: str,
    architecture: Architecture,
    variant: Variant | None = None,
    rewrite: Callable[[Listing], Listing] = with_shortcuts,
) -> Program:
    """Lowers the entry `name` and what it reaches; the rest of the module is not looked at.

    rewrite: the last pass over the code of a program that has no monitor.
    """
    entry = module.syntax.functions[name]
    builder, done = ProgramBuilder(module, entry, architecture, variant is not None), 0
    builder.reach(entry)
    with shown(Task(f"compiling the instructions of {source_name(name)}, once", _COLD_SECONDS)), uncollected():
        while done < len(builder.frames):
            _lower_function(builder, list(builder.frames.values())[done])
            done += 1
        recursive = calls.link(builder)
        frame_sizes = {function: round_up(frame.size, 16) for function, frame in builder.frames.items()}
        # Callees get the lower pcs, so that lanes that skip a call wait for those that make it.
        code: Listing = [item for frame in reversed(builder.frames.values()) for item in in_flow_order(frame.code)]
        watchers = variant and Instrumenter(code, variant, builder)
        code = watchers.instrumented(sum(frame_sizes.values())) if watchers else rewrite(code)
    if sum(frame_sizes.values()) > MAX_FRAME_BYTES:
        raise unmodelled(entry.line, "functions that need over 512 KiB of local memory together, its limit")
    words, micro_ops = assemble(code)
    start, shared = builder.frames[entry].start.pc, SharedMemory(builder.shared)
    built = builder.fixed, builder.features, shared, frame_sizes, recursive
    details, bare = Details(micro_ops, builder.results), dict.fromkeys(("handler", "operands"), cast(Any, None))
    in_python = {pc: replace(op, **bare) for pc, op in micro_ops.items() if op.in_python}
    program = Program(module, entry, words, lambda: details, in_python, start, *built, builder.register_bytes)
    if watchers:
        program.register_bytes, program.shadow = watchers.register_bytes, watchers.shadow
        program.sites, program.stops = watchers.sites, watchers.stops
    return program


def _lower_function(builder: ProgramBuilder, frame: FunctionFrame) -> None:
    function = frame.function
    if function.body is None:
        raise unmodelled(function.line, f"{function.name}, which this module does not define")
    frame.scopes.append({variable.name: variable for variable in frame.passed})
    frame.code.append(frame.start)
    calls.begin(builder, frame)
    _lower_block(builder, frame, function.body)
    calls.end(builder, frame)


def _lower_block(builder: ProgramBuilder, frame: FunctionFrame, block: StatementBlock) -> None:
    scope: dict[str, Variable | CodeLabel | Targets] = {}
    frame.scopes.append(scope)
    for label in block.statements:  # Labels come first, since a branch may go forwards.
        if isinstance(label, Label):
            if label.name in scope:
                raise NotUnderstood(label.line, f"the label {label.name} is defined twice.")
            scope[label.name] = CodeLabel()
        elif isinstance(label, Targets):
            scope[label.name] = label
    for statement in block.statements:
        if isinstance(statement, Instruction):
            lower_instruction(builder, frame, statement)
        elif isinstance(statement, Label) and isinstance(place := scope[statement.name], CodeLabel):
            frame.code.append(place)
        elif isinstance(statement, StatementBlock):
            _lower_block(builder, frame, statement)
        elif isinstance(statement, Variable):
            if statement.space == "reg" and statement.shape:
                raise NotUnderstood(statement.line, f"the register {statement.name} cannot be an array.")
            scope[statement.name + "<" * (statement.count is not None)] = statement
            if statement.space in ("local", "param"):
                frame.offsets[statement] = frame.reserve(statement.size, statement.alignment)
    frame.scopes.pop()
