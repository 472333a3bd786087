"""Finds what a kernel does with the pointers among its parameters, from its PTX alone.

The analysis ignores the order of instructions. Each value gets a mask of the origins that it may derive from. Bit 2i
stands for the value of origin i, and bit 2i + 1 for whatever is loaded through it.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from workbench.emulator.ptx import syntax
from workbench.emulator.ptx.syntax import TYPES, Address, Instruction, Operand, Variable, names_in

# Two fixed origins: the addresses of the module's variables, and addresses in shared or local memory.
VARIABLES, ON_CHIP = 0b01, 0b0100
COMPUTED = 0b010000  # the result of arithmetic, and so no plain copy of its origins
_FLOAT = re.compile(r"\.(b?f16|t?f32|f64|e4m3|e5m2)")
_SPACES = ("global", "shared", "local", "param", "const")
_STORES = ("st", "red", "atom", "tensormap")


class Origin(NamedTuple):
    """A place among the kernel's parameters that a pointer may come from."""

    parameter: int
    loaded: range | None  # the bytes that are loaded; None if the parameter's address is taken


class PointerUses(NamedTuple):
    """Each number is a mask of origins.

    The default describes a kernel that only loads and stores through its arguments.
    """

    origins: tuple[tuple[Origin, int], ...] = ()  # each origin with its bit
    stored: frozenset[tuple[int, int]] = frozenset()  # addresses in global memory, and the values stored there
    accessed: frozenset[int] = frozenset()  # addresses of accesses to global memory
    written: frozenset[int] = frozenset()
    compared: frozenset[tuple[int, int]] = frozenset()  # pairs of values that are compared or subtracted
    added: frozenset[tuple[int, int]] = frozenset()


def loaded_through(mask: int) -> int:
    """The mask of a value that is loaded through an address with this mask."""
    even = (1 << (mask.bit_length() | 1) + 1) // 3  # 0b0101...01
    return (mask & even) << 1 | mask & ~even


def pointer_uses(module: syntax.ParsedModule, entry: syntax.ParsedFunction) -> PointerUses:
    return _Flows(module, entry).uses()


class _Flows:
    """A data-flow graph.

    Its nodes are the registers, the parameters of calls, and one node for each of shared and local memory.
    """

    def __init__(self, module: syntax.ParsedModule, entry: syntax.ParsedFunction) -> None:
        self._module, self._entry = module, entry
        self._positions = {parameter.name: position for position, parameter in enumerate(entry.parameters)}
        self._origins: dict[Origin, int] = {}
        self._masks = defaultdict[Hashable, int](int, {COMPUTED: COMPUTED})
        self._edges = defaultdict[Hashable, list[tuple[Hashable, bool]]](list)  # with whether it is a load
        self._accessed: set[Hashable] = set()
        self._written: set[Hashable] = set()
        self._pairs: dict[str, set[tuple[Hashable, Hashable]]] = {"stored": set(), "compared": set(), "added": set()}
        self._functions = [entry]
        for function in self._functions:  # It grows as calls are found.
            self._function, self._scopes = function, list[dict[str, Variable]]()
            self._add_block(function.body or syntax.StatementBlock())

    def uses(self) -> PointerUses:
        masks, due = self._masks, list(self._masks)
        while due:
            mask = masks[source := due.pop()]
            for target, is_load in self._edges.get(source, ()):
                if more := (loaded_through(mask & ~COMPUTED) if is_load else mask) & ~masks[target]:
                    masks[target] |= more
                    due.append(target)
        accessed, written = (frozenset(masks[node] for node in nodes) for nodes in (self._accessed, self._written))
        stored, compared, added = (frozenset((masks[a], masks[b]) for a, b in pairs) for pairs in self._pairs.values())
        return PointerUses(tuple(self._origins.items()), stored, accessed, written, compared, added)

    def _add_block(self, block: syntax.StatementBlock) -> None:
        self._scopes.append(scope := {})
        for statement in block.statements:
            if isinstance(statement, Instruction):
                self._add_instruction(statement)
            elif isinstance(statement, syntax.StatementBlock):
                self._add_block(statement)
            elif isinstance(statement, Variable) and statement.count is None:
                scope[statement.name] = statement
        self._scopes.pop()

    def _origin(self, parameter: str, loaded: range | None) -> Hashable:
        origin = Origin(self._positions[parameter], loaded)
        self._masks[origin] = self._origins.setdefault(origin, 1 << 2 * (3 + len(self._origins)))
        return origin

    def _nodes(self, *operands: Operand) -> Iterator[Hashable]:
        for name in names_in(*(x._replace(coordinates=None) if isinstance(x, Address) else x for x in operands)):
            declared = next((scope[name] for scope in reversed(self._scopes) if name in scope), None)
            if variable := declared or self._module.variables.get(name):
                if variable.space not in ("reg", "param"):
                    self._masks[variable] = ON_CHIP if variable.space in ("shared", "local") else VARIABLES
                yield variable
            elif self._function is self._entry and name in self._positions:
                yield self._origin(name, None)
            else:
                yield self._function, name

    def _connect(self, sources: list[Hashable], targets: list[Hashable], *, is_load: bool = False) -> None:
        for source in sources:
            self._edges[source] += [(target, is_load) for target in targets]

    def _add_instruction(self, instruction: Instruction) -> None:
        opcode, operands = instruction.opcode, instruction.operands
        name = opcode.partition(".")[0]
        if name == "call":
            self._add_call(operands)
        elif any(isinstance(operand, Address) for operand in operands):
            self._add_access(opcode.split("."), operands)
        elif len(operands) > 1 and (name in ("mov", "selp") or not _FLOAT.search(opcode)):
            sources = [*self._nodes(*operands[1:])]
            if name in ("setp", "set", "sub", "xor", "add") and len(sources) > 1:
                first = ("computed", sources[0]) if name in ("sub", "xor") else sources[0]
                self._connect([sources[0], COMPUTED] * (first is not sources[0]), [first])
                self._pairs["added" if name == "add" else "compared"].add((first, sources[1]))
            if name not in ("setp", "set"):
                self._connect(sources, targets := [*self._nodes(operands[0])])
                if name not in ("mov", "selp", "cvta"):
                    self._connect([COMPUTED], targets)

    def _add_call(self, operands: tuple[Operand, ...]) -> None:
        named = next((name for x in operands if not hasattr(x, "bracket") for name in names_in(x)), "")
        functions = self._module.functions
        callees = [functions[named]] if named in functions else [x for x in functions.values() if not x.is_entry]
        passed = [*self._nodes(*(operand for operand in operands if hasattr(operand, "bracket")))]
        for callee in callees:
            self._functions += [callee] * (callee not in self._functions)
            for node, formal in zip(passed, (*callee.results, *callee.parameters), strict=False):
                ends: list[Hashable] = [node, (callee, formal.name)]
                self._connect(*([end] for end in ends[:: -1 if formal in callee.results else 1]))

    def _add_access(self, parts: list[str], operands: tuple[Operand, ...]) -> None:
        spaces = [space for part in parts if (space := part.partition("::")[0]) in _SPACES]
        addresses = [operand for operand in operands if isinstance(operand, Address)]
        position, name = operands.index(addresses[0]), parts[0]
        results, values = [*self._nodes(*operands[:position])], [*self._nodes(*operands[position + 1 :])]
        element = next((part for part in reversed(parts) if part in TYPES), "b8")
        size = TYPES[element].itemsize * next((int(part[1]) for part in parts if part in ("v2", "v4", "v8")), 1)
        if spaces == ["param"] and self._function is self._entry and addresses[0].base in self._positions:
            loaded = range(addresses[0].offset, addresses[0].offset + size)
            return self._connect([self._origin(addresses[0].base or "", loaded)], results)
        pointer = [*self._nodes(addresses[0])]
        if spaces == ["param"]:  # This is a call's parameter, or a kernel's that is reached through a register.
            self._connect(values, pointer)
            is_passed = any(isinstance(node, Variable) and node.space == "param" for node in pointer)
            return self._connect(pointer, results, is_load=self._function is self._entry and not is_passed)
        if name == "cp" or "cp_fenceproxy" in parts:
            return self._add_copy(parts, spaces, addresses)
        memories: list[Hashable] = [*spaces] or ["global", "shared", "local"]
        if "global" in memories and not name.startswith(("prefetch", "mbarrier")):
            self._accessed.update(pointer)
            self._written.update(pointer if name in _STORES or "store" in parts else ())
        if name in _STORES:
            self._connect(values, memories)
            self._pairs["stored"].update(itertools.product(pointer, values) if "global" in memories else ())
        if size >= 8 and not _FLOAT.search(f".{element}"):
            self._connect([memory for memory in memories if memory in ("shared", "local")], results)
            self._connect(pointer, results, is_load=not {"shared", "local"}.intersection(spaces))
        return None

    def _add_copy(self, parts: list[str], spaces: list[str], addresses: list[Address]) -> None:
        if "global" not in spaces or len(addresses) < 2:
            return
        outwards = spaces[0] == "global"
        pointer = [*self._nodes(addresses[0 if outwards else 1])]
        self._accessed.update(pointer)
        if "tensor" in parts:  # The copy goes to the address that the descriptor holds.
            self._accessed.add(inside := ("descriptor", *pointer))
            self._connect(pointer, [inside], is_load=True)
        if outwards:
            self._written.update(pointer)
            self._pairs["stored"].update((node, "shared") for node in pointer)
        else:
            self._connect(pointer, ["shared"], is_load=True)
