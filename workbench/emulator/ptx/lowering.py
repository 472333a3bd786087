"""From a kernel's syntax to a program that the virtual machine can run."""

import functools
import logging

from workbench.core.architectures import Architecture, architecture_of
from workbench.core.cxx import source_name
from workbench.core.layouts import round_up
from workbench.emulator.numba_internals import event
from workbench.emulator.ptx.dataflow import read_unset
from workbench.emulator.ptx.instructions import calls, lower_instruction
from workbench.emulator.ptx.instrument import Instrumenter
from workbench.emulator.ptx.program import Program
from workbench.emulator.ptx.rows import Code, Mark, assemble, in_flow_order
from workbench.emulator.ptx.scope import MAX_FRAME_BYTES, Frame, Unit
from workbench.emulator.ptx.syntax import Block, Instruction, Label, Targets, Variable, malformed, unmodelled
from workbench.emulator.ptx.variables import LoadedModule, lay_out_shared
from workbench.emulator.ptx.variants import Variant

MODELLED_FEATURES = {"clusters", "wgmma"}
RECURSION_BYTES = 2**16  # of stack for each thread. A frame holds every register of its function

log = logging.getLogger("workbench")


def lower(module: LoadedModule, name: str, architecture: Architecture, variant: Variant | None = None) -> Program:
    """Lowers the entry `name` and what it reaches; the rest of the module is not looked at."""
    entry = module.syntax.functions[name]
    if not MODELLED_FEATURES.issuperset(architecture_of(module.syntax.capability).features):
        raise unmodelled(entry.line, f"sm_{module.syntax.capability}: compile for sm_80 to sm_90a")
    unit, done = Unit(module, entry, architecture, variant is not None), 0
    unit.reach(entry)
    with event.install_listener("numba:compile", _Notice(source_name(name))):
        while done < len(unit.frames):
            _lower_function(unit, list(unit.frames.values())[done])
            done += 1
        recursive = calls.link(unit)
        frame_sizes = {function: round_up(frame.size, 16) for function, frame in unit.frames.items()}
        # Callees lie first, so that lanes that skip a call wait for those that make it.
        code: Code = [item for frame in reversed(unit.frames.values()) for item in in_flow_order(frame.code)]
        unset = read_unset(unit.frames[entry].code, unit.reads, unit.results) if variant and variant.check else []
        watchers = variant and Instrumenter(code, variant, round_up(unit.register_bytes, 64), unset)
        code = watchers.instrumented(unit.frames[entry].start, sum(frame_sizes.values())) if watchers else code
    words, rows = assemble(code)

    static = [variable for variable in unit.shared if not variable.external]
    dynamic = [variable for variable in unit.shared if variable.external]
    arrays, dynamic_start, static_shared = lay_out_shared(static, max([16, *(v.alignment for v in dynamic)]))
    starts = {variable: array.start for variable, array in zip(static, arrays, strict=True)}
    if sum(frame_sizes.values()) > MAX_FRAME_BYTES:
        raise unmodelled(entry.line, "functions that need over 512 KiB of local memory together, its limit")
    return Program(
        module,
        entry,
        words,
        rows,
        unit.frames[entry].start.pc,
        watchers.register_bytes if watchers else unit.register_bytes,
        unit.fixed,
        arrays,
        starts | dict.fromkeys(dynamic, dynamic_start),
        dynamic_start,
        static_shared,
        frame_sizes,
        sum(frame_sizes.values()) + RECURSION_BYTES * recursive,
        recursive,
        unit.features,
        unit.results,
        source_name(dynamic[0].name) if dynamic else "dynamic_shared",
        *((watchers.sites, watchers.stops, watchers.shadow) if watchers else ([], [], 0)),
    )


def _lower_function(unit: Unit, frame: Frame) -> None:
    function = frame.function
    if function.body is None:
        raise unmodelled(function.line, f"{function.name}, which this module does not define")
    frame.scopes.append({variable.name: variable for variable in frame.passed})
    frame.code.append(frame.start)
    calls.begin(unit, frame)
    _lower_block(unit, frame, function.body)
    calls.end(unit, frame)


def _lower_block(unit: Unit, frame: Frame, block: Block) -> None:
    scope: dict[str, Variable | Mark | Targets] = {}
    frame.scopes.append(scope)
    for label in block.statements:  # a branch may go forwards
        if isinstance(label, Label):
            if label.name in scope:
                raise malformed(label.line, f"the label {label.name} is defined twice.")
            scope[label.name] = Mark()
        elif isinstance(label, Targets):
            scope[label.name] = label
    for statement in block.statements:
        if isinstance(statement, Instruction):
            lower_instruction(unit, frame, statement)
        elif isinstance(statement, Label) and isinstance(mark := scope[statement.name], Mark):
            frame.code.append(mark)
        elif isinstance(statement, Block):
            _lower_block(unit, frame, statement)
        elif isinstance(statement, Variable):
            if statement.space == "reg" and statement.shape:
                raise malformed(statement.line, f"the register {statement.name} cannot be an array.")
            scope[statement.name + "<" * (statement.count is not None)] = statement
            if statement.space in ("local", "param"):
                frame.offsets[statement] = frame.reserve(statement.size, statement.alignment)
    frame.scopes.pop()


@functools.cache  # once for all of a template's instances
def _announce(kernel: str) -> None:
    log.warning("workbench: compiling the emulator's code for the instructions of %s; it is cached.", kernel)


class _Notice(event.Listener):  # type: ignore[misc]
    """Says why a first run is slow."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel

    def on_start(self, _: object) -> None:
        _announce(self._kernel)

    def on_end(self, _: object) -> None:
        pass
