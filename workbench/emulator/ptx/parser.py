"""Parses PTX text into the records of `syntax.py`, with one regular expression for tokens and recursive descent."""

import contextlib
import math
import operator
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from workbench.core.errors import CompileError
from workbench.core.layouts import ceil_div
from workbench.emulator.ptx import syntax
from workbench.emulator.ptx.syntax import TYPES, Address, Float, Group, Name, NotUnderstood, Operand, Variable

MAX_TEXT = 2**25  # characters
MAX_NESTING = 64  # of braces, brackets and operators
MAX_VARIABLE_BYTES = 2**32
MAX_CONSTANT_BYTES = 2**16

_TOKEN = re.compile(
    r"""\n | //[^\n]* | /\*(?:.*?\*/|.*) | "(?:[^"\\\n]|\\[^\n])*"
    | [A-Za-z_$%][\w$]*(?:(?:\.|::)[\w$]+)* | \.[A-Za-z_][\w$]*(?:::\w+)*
    | \d+\.\d*(?:[eE][-+]?\d+)? | \d+[eE][-+]?\d+ | \d\w* | << | >> | \S""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_INTEGER = re.compile(r"(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?", re.ASCII)
_FLOAT_BITS = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
_ESCAPES = {b"t": b"\t", b"n": b"\n"}
_SPACES = {".reg", ".param", ".local", ".shared", ".global", ".const"}
_LINKAGE = {".visible", ".extern", ".weak", ".common"}
_TEXTURES = {".tex", ".texref", ".surfref", ".samplerref"}
_BINARY: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "*": (6, operator.mul),
    "/": (6, lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)),
    "+": (5, operator.add),
    "-": (5, operator.sub),
    "<<": (4, lambda a, b: a << b % 64),
    ">>": (4, lambda a, b: a >> b % 64),
    "&": (3, operator.and_),
    "^": (2, operator.xor),
    "|": (1, operator.or_),
}

Item = TypeVar("Item")


def parse(text: str) -> syntax.ParsedModule:
    if len(text) > MAX_TEXT:
        raise CompileError(f"the PTX has {len(text):,} characters, but the limit is {MAX_TEXT:,}. Split the module.")
    return _Parser(text).module()


def _unescaped(string: str) -> str:
    """Decodes a string. Compilers write a path's quotes, backslashes and non-ASCII bytes with C's escapes."""

    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes([int(escape[1], 8) % 256]) if escape[1] else _ESCAPES.get(escape[2], escape[2])

    return os.fsdecode(re.sub(rb"\\(?:([0-7]{1,3})|(.))", byte, os.fsencode(string[1:-1])))


def _is_name(token: str) -> bool:
    return token.isascii() and (token[:1].isalpha() or token.startswith(("_", "$", "%")))


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens: list[str] = []
        self._lines: list[int] = []
        line = 1
        for token in _TOKEN.findall(text):
            if token == "\n" or token.startswith(("//", "/*")):
                line += token.count("\n")
            else:
                self._tokens.append(token)
                self._lines.append(line)
        self._tokens += ["", ""]
        self._lines += [line, line]
        self._at = self._depth = 0
        self._module = syntax.ParsedModule()
        self._location: syntax.Location | None = None
        self._first_location: syntax.Location | None = None  # the first `.loc` in this function
        self._seen: dict[tuple[int, ...], syntax.Location] = {}  # the latest `.loc` for each file, line and column

    # Tokens.

    @property
    def _line(self) -> int:
        return self._lines[self._at]

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[self._at + ahead]

    def _next(self) -> str:
        if not (token := self._tokens[self._at]):
            self._fail("more")
        self._at += 1
        return token

    def _accept(self, token: str) -> bool:
        found = self._tokens[self._at] == token
        self._at += found
        return found

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            self._fail(repr(token))

    def _fail(self, wanted: str) -> NoReturn:
        found = repr(self._peek()[:40]) if self._peek() else "the end"
        raise NotUnderstood(self._line, f"expected {wanted}, but found {found}.")

    def _name(self) -> str:
        return self._next() if _is_name(self._peek()) else self._fail("a name")

    def _list(self, item: Callable[[], Item], closing: str) -> list[Item]:
        items: list[Item] = []
        while not self._accept(closing):
            if items:
                self._expect(",")
            items.append(item())
        return items

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise syntax.beyond_limit(self._line, f"this is nested over {MAX_NESTING} deep, which is the limit.")
        yield
        self._depth -= 1

    def _skip_past(self, token: str) -> None:
        while self._next() != token:
            pass

    def _skip_line(self) -> None:
        while self._peek() and self._line == self._lines[self._at - 1]:
            self._at += 1

    # Declarations.

    def module(self) -> syntax.ParsedModule:
        module = self._module
        self._expect(".version")
        self._next()
        self._expect(".target")
        if not (target := re.match(r"(?:sm|compute)_(\d{2,3})([af]?)", self._peek())):
            self._fail("a target such as sm_90a")
        module.capability, module.arch = int(target[1]), f"sm_{target[1]}{target[2]}"
        self._skip_line()
        if not (self._accept(".address_size") and self._accept("64")):
            self._fail(".address_size 64")
        while token := self._peek():
            external = token == ".extern"
            if token in _LINKAGE:
                self._next()
            if self._peek() in (".entry", ".func"):
                function = self._function()
                earlier = module.functions.get(function.name)
                if earlier and earlier.body and function.body:
                    raise NotUnderstood(function.line, f"{function.name} is defined twice.")
                module.functions[function.name] = earlier if earlier and earlier.body else function
            elif self._peek() in (".global", ".const", ".shared", ".tex"):
                module.variables.update((variable.name, variable) for variable in self._variables(external))
            elif self._accept(".alias"):
                self._alias()
            elif not self._note():
                self._fail("a function or a variable")
        return module

    def _alias(self) -> None:
        alias, functions = self._name(), self._module.functions
        self._expect(",")
        if (original := self._name()) in functions:
            functions[alias] = functions[original]
        self._expect(";")

    def _note(self) -> bool:
        """Consumes a directive that changes no result, such as `.loc`. Returns whether there was one."""
        if self._accept(".loc"):
            place = self._integer(), self._integer(), self._integer()
            inlined_at = None
            while self._accept(","):
                if self._accept("inlined_at"):
                    caller = self._integer(), self._integer(), self._integer()
                    inlined_at = self._seen.get(caller, syntax.Location(*caller[:2]))
                else:
                    self._expect("function_name")
                    self._operand()
            self._location = self._seen[place] = syntax.Location(*place[:2], inlined_at)
            self._first_location = self._first_location or self._location
        elif self._accept(".file"):
            number = self._integer()
            self._module.files[number] = _unescaped(self._next())
            self._skip_line()
        elif self._accept(".pragma"):
            self._skip_past(";")
        elif self._accept(".section"):
            self._skip_past("}")
        else:
            return False
        return True

    def _function(self) -> syntax.ParsedFunction:
        line, is_entry = self._line, self._next() == ".entry"
        results = self._list(self._parameter, ")") if not is_entry and self._accept("(") else []
        name = self._name()
        parameters = self._list(self._parameter, ")") if self._accept("(") else []
        directives = {}
        while self._peek().startswith("."):
            if not self._note():
                directive, values = self._next()[1:], list[int]()
                while self._peek()[:1].isdigit() or (values and self._accept(",")):
                    values.append(self._integer())
                directives[directive] = tuple(values)
        self._location = self._first_location = None
        body = None if self._accept(";") else self._block()
        return syntax.ParsedFunction(name, is_entry, line, results, parameters, directives, body, self._first_location)

    def _parameter(self) -> Variable:
        if self._peek() not in (".param", ".reg"):
            self._fail("a parameter")
        return self._declarator(self._attributes(external=False))

    def _variables(self, external: bool) -> list[Variable]:
        attributes = self._attributes(external)
        return self._list(lambda: self._declarator(attributes), ";")

    def _attributes(self, external: bool) -> dict[str, Any]:
        attributes: dict[str, Any] = {"space": self._next()[1:], "external": external}
        while (token := self._peek()).startswith("."):
            if token == ".b128" and attributes["space"] == "reg":
                attributes["type"] = "b64"  # See `Emitter.halves`.
            elif token in _TEXTURES or token in (".b128", ".v2", ".v4"):
                attributes["unmodelled"] = "textures and surfaces" if token in _TEXTURES else f"{token} variables"
                attributes["type"] = "b64"
            elif token[1:] in TYPES and ("type" not in attributes or "unmodelled" in attributes):
                attributes["type"] = token[1:]
            elif token == ".ptr" or (token in _SPACES and "points_to" in attributes):
                attributes["points_to"] = token[1:]
            elif token not in (".align", ".attribute"):
                self._fail("a type")
            self._next()
            if token == ".attribute":
                self._skip_past(")")
            elif token == ".align":
                alignment = self._integer()
                if not 0 < alignment <= 2**16 or alignment & alignment - 1:
                    raise NotUnderstood(
                        self._line, f"an alignment must be a power of two up to 65,536, not {alignment}."
                    )
                attributes["declared_alignment"] = 1 if "points_to" in attributes else alignment
        return attributes if "type" in attributes else self._fail("a type")

    def _declarator(self, attributes: dict[str, Any]) -> Variable:
        variable = Variable(name=self._name(), line=self._line, **attributes)
        if self._accept("<"):
            variable.count = self._integer()
            self._expect(">")
        while self._accept("["):
            variable.shape += (0 if self._peek() == "]" else self._integer(),)
            self._expect("]")
            if len(variable.shape) > MAX_NESTING:
                raise syntax.beyond_limit(
                    variable.line, f"{variable.name} has over {MAX_NESTING} axes, which is the limit."
                )
        if self._accept("="):
            variable.initial = self._initialiser()
            if variable.shape[:1] == (0,):
                inner = variable.shape[1:]
                variable.shape = (ceil_div(len(variable.initial), max(math.prod(inner), 1)), *inner)
        if variable.size > (most := MAX_CONSTANT_BYTES if variable.space == "const" else MAX_VARIABLE_BYTES):
            raise syntax.beyond_limit(
                variable.line, f"{variable.name} has over {most:,} bytes, the limit in .{variable.space}."
            )
        if len(variable.initial) > math.prod(variable.shape):
            raise NotUnderstood(variable.line, f"{variable.name} has more values than elements.")
        return variable

    def _initialiser(self) -> list[int | Float | syntax.Initial]:
        with self._nested():
            if self._accept("{"):
                # The assembler does not pad a short row, as C would.
                return [value for values in self._list(self._initialiser, "}") for value in values]
            if self._peek() != "(" and self._peek(1) == "(":  # generic(name), or a mask that picks a byte of an address
                mask = 0 if self._accept("generic") else self._integer()
                self._expect("(")
                inner, *rest = self._initialiser() or [0]
                self._expect(")")
                if rest or not isinstance(inner, syntax.Initial):
                    self._fail("an address before this")
                symbol = inner.symbol._replace(offset=inner.symbol.offset + self._offset())
                return [syntax.Initial(symbol, (mask.bit_length() - 1) // 8 % 8 if mask else None)]
            return [syntax.Initial(Name(self._name(), self._offset())) if _is_name(self._peek()) else self._literal()]

    # Code.

    def _block(self) -> syntax.StatementBlock:
        block = syntax.StatementBlock()
        self._expect("{")
        with self._nested():
            while not self._accept("}"):
                token = self._peek()
                if token == "{":
                    block.statements.append(self._block())
                elif token in _SPACES or token == ".extern":
                    block.statements += self._variables(self._accept(".extern"))
                elif self._peek(1) == ":":
                    block.statements.append(self._labelled())
                elif not (token.startswith(".") and self._note()) and not self._accept(";"):
                    block.statements.append(self._instruction())
        return block

    def _labelled(self) -> syntax.Label | syntax.Targets:
        label = syntax.Label(self._name(), self._line)
        self._next()
        if self._accept(".branchtargets"):
            return syntax.Targets(label.name, tuple(self._list(self._name, ";")))
        if self._accept(".callprototype") or self._accept(".calltargets"):
            self._skip_past(";")
        return label

    def _instruction(self) -> syntax.Instruction:
        line, guard = self._line, None
        if self._accept("@"):
            negated = self._accept("!")
            guard = Name(self._name(), negated=negated)
        opcode = self._name()
        while self._peek().startswith("."):  # White space may separate the modifiers.
            opcode += self._next()
        return syntax.Instruction(opcode, tuple(self._list(self._operand, ";")), guard, line, self._location)

    def _operand(self) -> Operand:
        token = self._peek()
        if token == "WARP_SZ" or not (_is_name(token) or token in ("[", "{", "(", "!")):
            return self._literal()
        if _is_name(token):
            name = Name(self._next(), self._offset())
            return Group("|", (name, Name(self._name()))) if self._accept("|") else name
        if token == "(" and not (_is_name(self._peek(1)) or self._peek(1) == ")"):
            return self._expression()
        self._next()
        if token == "!":
            return Name(self._name(), negated=True)
        with self._nested():
            if token != "[":
                return Group(token, tuple(self._list(self._operand, "}" if token == "{" else ")")))
            base = self._next() if _is_name(self._peek()) else None
            address = Address(base, self._offset() if base else self._expression())
            while self._accept(","):
                last = self._operand()
                address = address._replace(coordinates=last.items if isinstance(last, Group) else (last,))
            self._expect("]")
            return address

    # Numbers.

    def _offset(self) -> int:
        return self._expression() if self._peek() in ("+", "-") else 0

    def _literal(self) -> int | Float:
        negative = self._peek() == "-"
        token = self._peek(negative)
        if _FLOAT_BITS.fullmatch(token):
            value = np.frombuffer(bytes.fromhex(token[2:]), f">f{len(token) // 2 - 1}")[0]
        elif token.isascii() and not token.isdigit() and re.fullmatch(r"\d+(\.\d*)?([eE].*)?", token):
            try:
                value = np.float64(token)
            except ValueError:
                self._fail("a number")
        else:
            return self._expression()
        self._at += 1 + negative
        return Float(-value if negative else value)

    def _integer(self) -> int:
        if not (match := _INTEGER.fullmatch(self._peek())):
            self._fail("an integer")
        self._next()
        return int(match[1], 8 if match[1].isdigit() and match[1][0] == "0" else 0)

    def _expression(self, tightest_before: int = 0) -> int:
        """Evaluates a constant expression in signed 64-bit arithmetic."""
        if self._peek() in ("(", "-", "+", "~"):
            with self._nested():
                if (token := self._next()) == "(":
                    value = self._expression()
                    self._expect(")")
                else:
                    value = self._expression(7)
                    value = -value if token == "-" else ~value if token == "~" else value
        else:
            value = 32 if self._accept("WARP_SZ") else self._integer()
        while self._peek() in _BINARY and _BINARY[self._peek()][0] > tightest_before:
            precedence, apply = _BINARY[token := self._next()]
            if (right := self._expression(precedence)) == 0 and token == "/":
                raise NotUnderstood(self._line, "a constant is divided by zero.")
            value = syntax.as_signed(apply(value, right))
        return syntax.as_signed(value)
