"""One instruction while it is lowered: its modifiers to take, its operands to check, and its rows to emit."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

from workbench.core.dtypes import I32, I64, U32, U64, DType, NDArray, bits_type
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.floats import PREDICATE
from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.machine.addresses import (
    PARAMETERS,
    base_address,
)
from workbench.emulator.ptx.rows import Mark, Row
from workbench.emulator.ptx.scope import Fixed, Frame, Named, Unit
from workbench.emulator.ptx.special import SPECIAL_REGISTERS
from workbench.emulator.ptx.syntax import (
    TYPES,
    Address,
    Float,
    Group,
    Instruction,
    Name,
    Operand,
    Variable,
    malformed,
)
from workbench.emulator.ptx.variables import literal_bits
from workbench.emulator.ptx.vm import control, handlers, memory
from workbench.emulator.ptx.vm import state as s

SPACES = {
    "global": s.IN_GLOBAL,
    "const": s.IN_GLOBAL,
    "local": s.IN_LOCAL,
    "shared": s.IN_SHARED,
    "shared::cta": s.IN_SHARED,
    "shared::cluster": s.IN_CLUSTER,
}
ORDERINGS = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "mmio")
SCOPES = ("cta", "cluster", "gpu", "sys")


class Slot(int):
    """A register's offset, where an operand may stand."""


class Operation:
    def __init__(self, unit: Unit, frame: Frame, instruction: Instruction, name: str) -> None:
        self.unit, self.frame, self.instruction, self.name = unit, frame, instruction, name
        self.modifiers = instruction.opcode.split(".")[name.count(".") + 1 :]
        self.guard = self._temporaries = 0
        self._widenings: list[tuple[Meaning, int, int]] = []
        if guard := instruction.guard:
            slot = self.source(Name(guard.text), PREDICATE)
            first = instruction.operands[:1]
            if any(isinstance(x, Group) and Name(guard.text) in x.items for x in first):  # its rows may change it
                slot = self.value(integers.arithmetic("mov", PREDICATE), Slot(slot))
            self.guard = slot + guard.negated

    def finish(self) -> None:
        if self.modifiers:
            self.fail(f"the modifier .{self.modifiers[0]} is unknown, or does not go with the others")
        for meaning, register, narrow in self._widenings:
            self.emit(handlers.lanewise(meaning), register, narrow)

    def fail(self, what: str) -> NoReturn:
        source = self.unit.module.syntax.source_of(self.instruction)
        raise malformed(self.instruction.line, f"in {self.instruction.opcode}, {what}.", source)

    def refuse(self, what: str) -> NoReturn:
        raise self.unit.module.syntax.refusal(self.instruction, f"{what} ({self.instruction.opcode})")

    # Modifiers. Each is taken once, in any order.

    def flag(self, name: str) -> bool:
        return self.optional([name]) is not None

    def optional(self, names: Collection[str]) -> Any:
        for modifier in self.modifiers:
            if modifier in names:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def choice(self, names: Collection[str]) -> Any:
        return self.optional(names) or self.fail(f"one of .{', .'.join(names)} is missing")

    def ignore(self, *names: str) -> None:
        """Takes modifiers that change no result here."""
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in names]

    def type(self, allowed: Collection[str]) -> str:
        name: str = self.optional(TYPES) or self.fail(f"a type is missing, such as .{next(iter(allowed))}")
        return name if name in allowed else self.fail(f"the type must be one of .{', .'.join(allowed)}, not .{name}")

    def space(self, allowed: Collection[str] = SPACES) -> int:
        return SPACES.get(self.optional(allowed), s.GENERIC)

    # Operands.

    def operands(self, count: int, optional: int = 0) -> list[Any]:
        """Those that are optional and absent are None."""
        found = self.instruction.operands
        if not count <= len(found) <= count + optional:
            self.fail(f"{count}{' or more' * bool(optional)} operands are needed, not {len(found)}")
        return [*found, *[None] * (count + optional - len(found))]

    def items(self, operand: Operand, count: int) -> Sequence[Operand]:
        """Those of a vector. One needs no braces."""
        self.register_type(operand)  # refuses a vector register by name
        items = operand.items if isinstance(operand, Group) and operand.bracket == "{" else (operand,)
        return items if len(items) == count else self.fail(f"a vector of {count} is needed, not of {len(items)}")

    def pair(self, operand: Operand) -> Sequence[Operand]:
        """`d|p`, or `d` and a sink."""
        return operand.items if isinstance(operand, Group) and operand.bracket == "|" else (operand, Name("_"))

    def immediate(self, operand: Operand, allowed: Collection[int]) -> int:
        return (
            operand
            if isinstance(operand, int) and operand in allowed
            else self.fail(f"a constant in {allowed} is needed")
        )

    def mark(self, operand: Operand) -> Mark:
        found = self.frame.find(operand.text) if isinstance(operand, Name) else None
        return found if isinstance(found, Mark) else self.fail(f"{getattr(operand, 'text', operand)} is not a label")

    def variable(self, name: str | None) -> Variable | None:
        found = (self.frame.find(name) or self.unit.module.syntax.variables.get(name)) if name else None
        if isinstance(found, Variable) and found.unmodelled:
            self.refuse(found.unmodelled)
        if name and "." in name and not found:
            self.variable(name.partition(".")[0])  # refuses an element of a vector register
        return found if isinstance(found, Variable) else None

    def register_type(self, operand: Operand) -> DType | None:
        variable = self.variable(operand.text) if isinstance(operand, Name) else None
        return TYPES[variable.type] if variable and variable.space == "reg" else None

    def _register(self, variable: Variable, name: str) -> int:
        registers = self.frame.registers
        if (variable, name) not in registers:
            registers[variable, name] = self.unit.allocate(TYPES[variable.type].itemsize)
        return registers[variable, name]

    def constant(self, value: int | Float, dtype: DType) -> Slot:
        return Slot(self.unit.fixed_slot(Fixed("bits", literal_bits(value, dtype), dtype.itemsize)))

    def temporary(self, dtype: DType) -> Slot:
        """A register that holds its value within this instruction."""
        self._temporaries += 1
        return Slot(self.unit.own_slot(self._temporaries, dtype))

    def source(self, operand: Operand, dtype: DType, *, may_be_wider: bool = False) -> Slot:
        if isinstance(operand, Slot):
            return operand
        if isinstance(operand, int | Float):
            return self.constant(operand, dtype)
        if isinstance(operand, Group) and len(operand.items) == 1:
            return self.source(operand.items[0], dtype, may_be_wider=may_be_wider)
        if not isinstance(operand, Name):
            self.fail("a register or a constant is needed")
        variable = self.variable(operand.text)
        if variable and variable.space == "reg" and not operand.offset:
            slot, size = Slot(self._register(variable, operand.text)), TYPES[variable.type].itemsize
            self.unit.reads.append(Named(self.instruction, operand.text, slot, TYPES[variable.type]))
        else:
            if variable and variable.space in ("global", "const") and dtype.itemsize < 8:
                self.refuse(f"a 32-bit address of the .{variable.space} variable {variable.name}")
            (slot, size), may_be_wider = self._address_or_special(operand, variable), True
        if size > dtype.itemsize and may_be_wider:
            slot = self.value(integers.resize(bits_type(dtype), TYPES[f"u{8 * size}"]), slot)
        else:
            self._require_size(operand, size, dtype)
        if operand.negated and size != 1:
            self.fail(f"{operand.text} is negated, but is not a predicate")
        return self.value(integers.arithmetic("cnot", PREDICATE), slot) if operand.negated else slot

    def _require_size(self, operand: Name, size: int, dtype: DType) -> None:
        if size != dtype.itemsize:
            self.fail(f"{operand.text} has {8 * size} bits, where {8 * dtype.itemsize} are needed")

    def _address_or_special(self, operand: Name, variable: Variable | None) -> tuple[Slot, int]:
        unit, name = self.unit, operand.text
        if variable:
            base, displacement = self._place(variable)
            offset = displacement + operand.offset
            return self.value(integers.arithmetic("add", I64), base, offset) if offset else base, 8
        if function := unit.module.syntax.functions.get(name):
            if function.is_entry:
                self.refuse("dynamic parallelism")
            unit.address_taken.add(function)
            unit.reach(function)
            return self.constant(unit.module.address(name), U64), 8
        stem, _, axis = name.partition(".")
        if stem in ("%ctaid", "%clusterid") and axis in ("x", "y", "z"):
            block = Slot(s.BLOCK_INDEX + 128 * "xyz".index(axis))
            if stem == "%ctaid":
                return block, 4
            return self.value(integers.division("div", U32), block, Name(f"%cluster_nctaid.{axis}")), 4
        if name in ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"):
            self.emit(control.read_clock(), time := self.temporary(U64))
            return time, 8
        if name in ("%smid", "%warpid"):
            return self._place_on_gpu(name), 4
        if name not in SPECIAL_REGISTERS or not name.startswith("%"):
            self.fail(f"{name} is not declared, nor a special register that the emulator knows")
        unit.features |= {"reserved"} if "reserved" in name else set()
        size = {"%gridid": 8, "%is_explicit_cluster": 1}.get(name, 4)
        return Slot(unit.fixed_slot(Fixed("special", name, size))), size

    def _place_on_gpu(self, name: str) -> Slot:
        """Blocks go to the SMs in turn, and those that share an SM take its warp slots in turn."""
        self.unit.features |= {"seats", "ordered"}
        self.emit(control.read_seat(), seat := self.temporary(U32))
        multiply, add = integers.arithmetic("mul.lo", I32), integers.arithmetic("add", I32)
        block = self.value(add, self.value(multiply, seat, Name("%cluster_nctarank")), Name("%cluster_ctarank"))
        if name == "%smid":
            return self.value(integers.division("rem", U32), block, Name("%nsmid"))
        before, index = (Slot(self.unit.fixed_slot(Fixed("special", key, 4))) for key in ("warps", "warp"))
        blocks_before = self.value(integers.division("div", U32), block, Name("%nsmid"))
        return self.value(add, self.value(multiply, blocks_before, before), index)

    def _place(self, variable: Variable) -> tuple[Slot, int]:
        """A 64-bit register and a displacement that make a variable's address in its own space."""
        unit, frame = self.unit, self.frame
        if variable.space == "reg":
            self.fail(f"{variable.name} is a register, which has no address")
        if variable.space == "shared":
            unit.shared[variable] = None
            return Slot(unit.fixed_slot(Fixed("shared", variable, 8))), 0
        if variable in frame.passed and frame.function.is_entry:
            return self.constant(base_address(PARAMETERS), U64), frame.passed[variable]
        if variable.space in ("local", "param"):
            return self.stack_pointer, frame.passed[variable] if variable in frame.passed else frame.offsets[variable]
        if unit.module.syntax.variables.get(variable.name) is not variable:
            self.refuse(f"the .{variable.space} variable {variable.name} inside a function")
        for function in unit.module.load(variable):
            unit.address_taken.add(function)
            unit.reach(function)
        return self.constant(unit.module.address(variable.name), U64), 0

    @property
    def stack_pointer(self) -> Slot:
        return Slot(self.unit.own_slot("stack pointer", U64))

    def target(self, operand: Operand, dtype: DType, *, may_be_wider: bool = False) -> Slot:
        if isinstance(operand, Slot):
            return operand
        if isinstance(operand, Group) and len(operand.items) == 1:
            return self.target(operand.items[0], dtype, may_be_wider=may_be_wider)
        if operand == Name("_"):
            return Slot(s.SINK)
        variable = self.variable(operand.text) if isinstance(operand, Name) else None
        if not (isinstance(operand, Name) and variable and variable.space == "reg" and operand == Name(operand.text)):
            self.fail(f"the result needs a declared register, not {getattr(operand, 'text', operand)}")
        held, slot = TYPES[variable.type], Slot(self._register(variable, operand.text))
        shown = dtype if held.itemsize == dtype.itemsize and held.kind != "f" else held
        self.unit.results.append(Named(self.instruction, operand.text, slot, shown))
        if held.itemsize > dtype.itemsize and may_be_wider:
            signed = dtype if dtype.kind == "i" else bits_type(dtype)
            narrow = self.temporary(dtype)
            self._widenings.append((integers.resize(bits_type(held), signed), slot, narrow))
            return narrow
        self._require_size(operand, held.itemsize, dtype)
        return slot

    def address(self, operand: Operand) -> tuple[Slot, DType, int]:
        """A register, its type, and a displacement."""
        if not isinstance(operand, Address):
            self.fail("an address in brackets is needed")
        if operand.base is None:
            return self.constant(operand.offset, U64), U64, 0
        if (variable := self.variable(operand.base)) and variable.space != "reg":
            (base, displacement), dtype = self._place(variable), U64
        else:
            dtype = U32 if variable and TYPES[variable.type].itemsize == 4 else U64
            base, displacement = self.source(Name(operand.base), dtype), 0
        displacement += operand.offset
        return (base, dtype, displacement) if abs(displacement) < 2**31 else self.fail("the offset has over 32 bits")

    def wide_address(self, operand: Operand) -> tuple[Slot, int]:
        base, dtype, displacement = self.address(operand)
        return base if dtype == U64 else self.value(integers.resize(U64, U32), base), displacement

    # Rows.

    def emit(self, handler: Any, *operands: int | Mark | NDArray, **options: Any) -> None:
        self.frame.code.append(Row(handler, operands, self.instruction, self.guard, **options))

    def apply(self, meaning: Meaning, result: Operand, *operands: Operand, may_be_wider: bool = False) -> None:
        sources = [
            self.source(x, dtype, may_be_wider=may_be_wider)
            for x, dtype in zip(operands, meaning.operands, strict=True)
        ]
        self.emit(handlers.lanewise(meaning), self.target(result, meaning.result, may_be_wider=may_be_wider), *sources)

    def value(self, meaning: Meaning, *operands: Operand) -> Slot:
        """A step on the way."""
        self.apply(meaning, result := self.temporary(meaning.result), *operands)
        return result

    def compute(self, meaning: Meaning) -> None:
        """The whole instruction."""
        self.apply(meaning, *self.operands(1 + len(meaning.operands)))

    def locate(self, operand: Operand, space: int, size: int, *, write: bool) -> None:
        """Checks an access, for the next row."""
        variable = self.variable(operand.base) if isinstance(operand, Address) else None
        if space == s.GENERIC and variable and variable.space in SPACES:
            space = SPACES[variable.space]
        self.locate_at(*self.address(operand), space, size, write=write)

    def locate_at(
        self, base: int, dtype: DType, displacement: int, space: int, size: int, *, write: bool, lanes: int = 0
    ) -> None:
        """With `lanes`, the addresses of that many lanes count, whichever are active."""
        self.emit(memory.locate(space, dtype), base, displacement, size, write, lanes, False)

    @property
    def whole_warp(self) -> Slot:
        return self.constant(-1, U32)

    def converge(self) -> None:
        """Waits for all lanes, as .sync.aligned demands."""
        self.ignore("sync", "aligned")
        self.emit(handlers.nothing(), self.whole_warp, kind=s.TOGETHER)

    def in_python(self, action: Callable[[Any], None]) -> None:
        """For rare and heavy instructions. The action gets a `Stop`."""
        self.emit(handlers.trap(), action=action)
