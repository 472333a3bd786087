"""`Emitter` is what an instruction's function uses to take modifiers, check operands and emit micro-ops."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn, get_args

from workbench.core.dtypes import I32, I64, U32, U64, DType, bits_type
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.floats import PREDICATE
from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.machine.addresses import PARAMETERS, base_address
from workbench.emulator.ptx.micro_ops import CodeLabel, MicroOp, Slot
from workbench.emulator.ptx.scope import Fixed, FunctionFrame, Named, ProgramBuilder
from workbench.emulator.ptx.special import SPECIAL_REGISTERS
from workbench.emulator.ptx.syntax import (
    TYPES,
    Address,
    Float,
    Group,
    Instruction,
    Name,
    NotUnderstood,
    Operand,
    Variable,
)
from workbench.emulator.ptx.variables import literal_bits
from workbench.emulator.ptx.vm import control, handlers, memory
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects, Order, Scope

SPACES = {"global": s.IN_GLOBAL, "const": s.IN_GLOBAL, "local": s.IN_LOCAL}
SPACES |= {"shared": s.IN_SHARED, "shared::cta": s.IN_SHARED, "shared::cluster": s.IN_CLUSTER}
_HIGH = "'"  # After the name of a 128-bit register, this names its upper half.
_ORDERS, _SCOPES = get_args(Order), get_args(Scope)

Facts = dict[str, Any]  # fields of `Effects` that an instruction adds to those that its handler declares


class Emitter:
    """Lowers one instruction. `name` is the start of its opcode, and `modifiers` holds the parts not yet taken."""

    def __init__(self, builder: ProgramBuilder, frame: FunctionFrame, instruction: Instruction, name: str) -> None:
        self.builder, self.frame, self.instruction, self.name = builder, frame, instruction, name
        self.modifiers = instruction.opcode.split(".")[name.count(".") + 1 :]
        self.guard = self._temporaries = 0
        self._widenings: list[tuple[Meaning, Slot, Slot]] = []
        if guard := instruction.guard:
            slot = self.source(Name(guard.text), PREDICATE)
            first = instruction.operands[:1]
            # An early micro-op may overwrite the guard.
            if any(isinstance(x, Group) and Name(guard.text) in x.items for x in first):
                slot = self.value(integers.arithmetic("mov", PREDICATE), slot)
            self.guard = slot + guard.negated

    def finish(self) -> None:
        """Rejects modifiers that nothing took, and extends results into registers that are wider than their type."""
        if self.modifiers:
            self.fail(f"the modifier .{self.modifiers[0]} is unknown, or does not go with the others")
        for meaning, register, narrow in self._widenings:
            self.apply(meaning, register, narrow)

    def fail(self, what: str) -> NoReturn:
        """Raises the error for malformed PTX."""
        source = self.builder.module.syntax.source_of(self.instruction)
        raise NotUnderstood(self.instruction.line, f"in {self.instruction.opcode}, {what}.", source)

    def refuse(self, what: str) -> NoReturn:
        """Raises the error for valid PTX that the emulator does not model."""
        raise self.builder.module.syntax.refusal(self.instruction, f"{what} ({self.instruction.opcode})")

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
        """Takes modifiers that have no effect in the emulator."""
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in names]

    def type(self, allowed: Collection[str]) -> str:
        name: str = self.optional(TYPES) or self.fail(f"a type is missing, such as .{next(iter(allowed))}")
        return name if name in allowed else self.fail(f"the type must be one of .{', .'.join(allowed)}, not .{name}")

    def space(self, allowed: Collection[str] = SPACES) -> int:
        return SPACES.get(self.optional(allowed), s.GENERIC)

    def ordering(self, order: Order, scope: Scope | None = None) -> Facts:
        """Takes the memory order and the scope. The arguments are the instruction's defaults."""
        if self.flag("mmio"):
            order, scope = "relaxed", "sys"
        return {"order": self.optional(_ORDERS) or order, "scope": self.optional(_SCOPES) or scope}

    # Operands.

    def operands(self, count: int, optional: int = 0) -> list[Any]:
        """Checks the number of operands and returns them, with None for each optional one that is absent."""
        found = self.instruction.operands
        if not count <= len(found) <= count + optional:
            self.fail(f"{count}{' or more' * bool(optional)} operands are needed, not {len(found)}")
        return [*found, *[None] * (count + optional - len(found))]

    def items(self, operand: Operand, count: int) -> Sequence[Operand]:
        """The elements of a vector operand. A vector of one needs no braces."""
        self.register_type(operand)  # refuses a vector register by name
        items = operand.items if isinstance(operand, Group) and operand.bracket == "{" else (operand,)
        return items if len(items) == count else self.fail(f"a vector of {count} is needed, not of {len(items)}")

    def pair(self, operand: Operand) -> Sequence[Operand]:
        """Splits `d|p`. For a lone `d`, the second result is the sink `_`."""
        return operand.items if isinstance(operand, Group) and operand.bracket == "|" else (operand, Name("_"))

    def halves(self, operand: Operand) -> Sequence[Operand]:
        """The two 64-bit registers that stand for one of 128 bits."""
        (whole,) = self.items(operand, 1)
        if not isinstance(whole, Name):
            self.fail("a 128-bit register is needed")
        return whole, whole if whole.text == "_" else Name(whole.text + _HIGH)

    def immediate(self, operand: Operand, allowed: Collection[int]) -> int:
        if isinstance(operand, int) and operand in allowed:
            return operand
        self.fail(f"a constant in {allowed} is needed")

    def label(self, operand: Operand) -> CodeLabel:
        found = self.frame.find(operand.text) if isinstance(operand, Name) else None
        return (
            found if isinstance(found, CodeLabel) else self.fail(f"{getattr(operand, 'text', operand)} is not a label")
        )

    def variable(self, name: str | None) -> Variable | None:
        name = name and name.removesuffix(_HIGH)
        found = (self.frame.find(name) or self.builder.module.syntax.variables.get(name)) if name else None
        if isinstance(found, Variable) and found.unmodelled:
            self.refuse(found.unmodelled)
        if name and "." in name and not found:
            self.variable(name.partition(".")[0])  # refuses an element of a vector register
        return found if isinstance(found, Variable) else None

    def register_type(self, operand: Operand) -> DType | None:
        variable = self.variable(operand.text) if isinstance(operand, Name) else None
        return TYPES[variable.type] if variable and variable.space == "reg" else None

    def _register(self, variable: Variable, name: str) -> Slot:
        registers = self.frame.registers
        if (variable, name) not in registers:
            registers[variable, name] = self.builder.allocate(TYPES[variable.type].itemsize)
        return registers[variable, name]

    def constant(self, value: int | Float, dtype: DType) -> Slot:
        return self.builder.fixed_slot(Fixed("bits", literal_bits(value, dtype), dtype.itemsize))

    def temporary(self, dtype: DType) -> Slot:
        """A register that keeps its value only until the end of this instruction."""
        self._temporaries += 1
        return self.builder.own_slot(self._temporaries, dtype)

    def source(self, operand: Operand, dtype: DType, *, may_be_wider: bool = False) -> Slot:
        """The register from which to read an operand. Constants and special registers get one too."""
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
            slot = self._register(variable, operand.text)
            self.builder.reads.append(Named(self.instruction, operand.text, slot, TYPES[variable.type]))
        else:
            if variable and variable.space in ("global", "const") and dtype.itemsize < 8:
                self.refuse(f"a 32-bit address of the .{variable.space} variable {variable.name}")
            slot, may_be_wider = self._address_or_special(operand, variable), True
        size = slot.size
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

    def _address_or_special(self, operand: Name, variable: Variable | None) -> Slot:
        builder, name = self.builder, operand.text
        if variable:
            base, displacement = self._place(variable)
            offset = displacement + operand.offset
            return self.value(integers.arithmetic("add", I64), base, offset) if offset else base
        if function := builder.module.syntax.functions.get(name):
            if function.is_entry:
                self.refuse("dynamic parallelism")
            builder.address_taken.add(function)
            builder.reach(function)
            return self.constant(builder.module.address(name), U64)
        stem, _, axis = name.partition(".")
        if stem in ("%ctaid", "%clusterid") and axis in ("x", "y", "z"):
            block = Slot(s.BLOCK_INDEX + 128 * "xyz".index(axis), 4)
            if stem == "%ctaid":
                return block
            return self.value(integers.division("div", U32), block, Name(f"%cluster_nctaid.{axis}"))
        if name in ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"):
            self.emit(control.read_clock(), d=(time := self.temporary(U64)))
            return time
        if name in ("%smid", "%warpid"):
            return self._place_on_gpu(name)
        if name not in SPECIAL_REGISTERS or not name.startswith("%"):
            self.fail(f"{name} is not declared, nor a special register that the emulator knows")
        builder.features |= {"reserved"} if "reserved" in name else set()
        size = {"%gridid": 8, "%is_explicit_cluster": 1}.get(name, 4)
        return builder.fixed_slot(Fixed("special", name, size))

    def _place_on_gpu(self, name: str) -> Slot:
        """Computes %smid or %warpid. Blocks go to the SMs in turn, and those on one SM take its warp slots in turn."""
        self.builder.features |= {"seats", "ordered"}
        self.emit(control.read_seat(), d=(seat := self.temporary(U32)))
        multiply, add = integers.arithmetic("mul.lo", I32), integers.arithmetic("add", I32)
        block = self.value(add, self.value(multiply, seat, Name("%cluster_nctarank")), Name("%cluster_ctarank"))
        if name == "%smid":
            return self.value(integers.division("rem", U32), block, Name("%nsmid"))
        before, index = (self.builder.fixed_slot(Fixed("special", key, 4)) for key in ("warps", "warp"))
        blocks_before = self.value(integers.division("div", U32), block, Name("%nsmid"))
        return self.value(add, self.value(multiply, blocks_before, before), index)

    def _place(self, variable: Variable) -> tuple[Slot, int]:
        """Returns a 64-bit register and a displacement whose sum is a variable's address in its own state space."""
        builder, frame = self.builder, self.frame
        if variable.space == "reg":
            self.fail(f"{variable.name} is a register, which has no address")
        if variable.space == "shared":
            builder.shared[variable] = None
            return builder.fixed_slot(Fixed("shared", variable, 8)), 0
        if variable in frame.passed and frame.function.is_entry:
            return self.constant(base_address(PARAMETERS), U64), frame.passed[variable]
        if variable.space in ("local", "param"):
            return self.stack_pointer, frame.passed[variable] if variable in frame.passed else frame.offsets[variable]
        if builder.module.syntax.variables.get(variable.name) is not variable:
            self.refuse(f"the .{variable.space} variable {variable.name} inside a function")
        for function in builder.module.load(variable):
            builder.address_taken.add(function)
            builder.reach(function)
        return builder.fixed_slot(Fixed("variable", variable.name, 8)), 0

    @property
    def stack_pointer(self) -> Slot:
        return self.builder.own_slot("stack pointer", U64)

    def target(self, operand: Operand, dtype: DType, *, may_be_wider: bool = False) -> Slot:
        """The register to which to write a result."""
        if isinstance(operand, Slot):
            return operand
        if isinstance(operand, Group) and len(operand.items) == 1:
            return self.target(operand.items[0], dtype, may_be_wider=may_be_wider)
        if operand == Name("_"):
            return Slot(s.SINK, dtype.itemsize)
        variable = self.variable(operand.text) if isinstance(operand, Name) else None
        if not (isinstance(operand, Name) and variable and variable.space == "reg" and operand == Name(operand.text)):
            self.fail(f"the result needs a declared register, not {getattr(operand, 'text', operand)}")
        held, slot = TYPES[variable.type], self._register(variable, operand.text)
        shown = dtype if held.itemsize == dtype.itemsize and held.kind != "f" else held
        self.builder.results.append(Named(self.instruction, operand.text, slot, shown))
        if held.itemsize > dtype.itemsize and may_be_wider:
            signed = dtype if dtype.kind == "i" else bits_type(dtype)
            narrow = self.temporary(dtype)
            self._widenings.append((integers.resize(bits_type(held), signed), slot, narrow))
            return narrow
        self._require_size(operand, held.itemsize, dtype)
        return slot

    def address(self, operand: Operand) -> tuple[Slot, DType, int]:
        """Splits an address in brackets into its base register, that register's type, and a displacement."""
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
        """As `address`, with the base extended to 64 bits."""
        base, dtype, displacement = self.address(operand)
        return base if dtype == U64 else self.value(integers.resize(U64, U32), base), displacement

    # Micro-ops.

    def emit(self, handler: handlers.Handler, facts: Facts | None = None, /, **operands: Any) -> MicroOp:
        """Adds a micro-op under this instruction's guard. The operands are those that the handler declares."""
        effects = handler.effects._replace(**facts) if facts else handler.effects
        micro_op = MicroOp(handler, handler.operands.make(**operands), effects, self.instruction, self.guard)
        self.frame.code.append(micro_op)
        return micro_op

    def apply(self, meaning: Meaning, result: Operand, *operands: Operand, may_be_wider: bool = False) -> None:
        """Emits `result = meaning(*operands)` for each lane."""
        typed = zip(operands, meaning.operands, strict=True)
        a, b, c, d = ([self.source(x, dtype, may_be_wider=may_be_wider) for x, dtype in typed] * 4)[:4]
        target = self.target(result, meaning.result, may_be_wider=may_be_wider)
        self.emit(handlers.lanewise(meaning), result=target, a=a, b=b, c=c, d=d)

    def value(self, meaning: Meaning, *operands: Operand) -> Slot:
        """Computes an intermediate value into a temporary."""
        self.apply(meaning, result := self.temporary(meaning.result), *operands)
        return result

    @contextlib.contextmanager
    def only_if(self, test: Meaning, *operands: Operand) -> Iterator[None]:
        """The micro-ops that are emitted inside run only in the lanes that pass the test."""
        outer, self.guard = self.guard, 0
        passes = self.value(integers.arithmetic("mov", PREDICATE), 0)
        self.guard = outer
        self.apply(test, passes, *operands)
        self.guard = passes
        yield
        self.guard = outer

    def compute(self, meaning: Meaning) -> None:
        """Lowers an instruction whose operands are the meaning's result and then its operands."""
        self.apply(meaning, *self.operands(1 + len(meaning.operands)))

    def locate(self, operand: Operand, space: int, size: int, *, write: bool) -> Facts:
        """Emits the check of an access's addresses. Returns the facts for the access, which must be emitted next."""
        variable = self.variable(operand.base) if isinstance(operand, Address) else None
        if space == s.GENERIC and variable and variable.space in SPACES:
            space = SPACES[variable.space]
        return self.locate_at(*self.address(operand), space, size, write=write)

    def locate_at(
        self, base: Slot, dtype: DType, displacement: int, space: int, size: int, *, write: bool, lanes: int = 0
    ) -> Facts:
        """As `locate`, for an address that is already split. `lanes` is as in `Effects`."""
        extent = {"size": size, "lanes": lanes}
        handler = memory.locate(space, dtype)
        facts = extent if lanes else None
        self.emit(handler, facts, base=base, displacement=displacement, write=write, forgives=False, **extent)
        return {"space": space, **extent}

    @property
    def whole_warp(self) -> Slot:
        return self.constant(-1, U32)

    def declare(self, effects: Effects) -> None:
        """Emits a micro-op that has these effects but does no work."""
        self.emit(handlers.nothing(), members=self.whole_warp).effects = effects

    def converge(self) -> None:
        """Waits for all lanes of the warp, as .sync.aligned demands."""
        self.ignore("sync", "aligned")
        self.declare(Effects("other", "none", converges=True))

    def in_python(
        self,
        function: Callable[[Any], None],
        effects: Effects,
        sources: Sequence[Slot] = (),
        results: Sequence[Slot] = (),
    ) -> None:
        """Emits a call of a Python function, for an instruction that is rare or heavy. It is given a `StoppedWarp`."""
        micro_op = self.emit(handlers.trap(), sources=sources, results=results)
        micro_op.effects, micro_op.in_python = effects, function
