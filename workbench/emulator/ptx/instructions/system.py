"""What the driver provides to a kernel: printf, assert and trap."""

import re
import sys
from collections.abc import Callable
from typing import Any

from workbench.emulator.ptx.stop import Stop
from workbench.emulator.ptx.vm import state as s
from workbench.plan.dtypes import I32, U32, U64, DType

_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d{0,4})(?:\.(\*|\d{0,4}))?(hh|h|ll|l|z|j|t)?([diuoxXcspfFeEgGaA%])")
_LONGEST_STRING = 2**16


def stop_with_trap(stop: Stop) -> None:
    raise stop.fault("trap", "the kernel ran a trap instruction.", stop.lanes[0])


def _string(stop: Stop, lane: int, address: int) -> str:
    text = bytearray()
    while len(text) < _LONGEST_STRING and (byte := stop.memory(lane, address + len(text), 1, 1, s.GENERIC)[0]):
        text.append(byte)
    return text.decode(errors="replace")


def _assert_fail(
    _: int, message: int, file: int, line: int, function: int, character_size: int
) -> Callable[[Stop], None]:
    def fail(stop: Stop) -> None:
        lane = stop.lanes[0]
        raise stop.fault("trap", f"the assertion `{_string(stop, lane, stop.read(message, U64, lane))}` failed.", lane)

    return fail


def _vprintf(result: int, pattern: int, values: int) -> Callable[[Stop], None]:
    def print_lanes(stop: Stop) -> None:
        for lane in stop.lanes:
            printer = _Printer(stop, lane, stop.read(values, U64, lane))
            sys.stdout.write(_CONVERSION.sub(printer.convert, _string(stop, lane, stop.read(pattern, U64, lane))))
            stop.register(result, I32)[lane] = printer.count

    return print_lanes


class _Printer:
    """Takes values from printf's buffer, in which each is aligned to its size."""

    def __init__(self, stop: Stop, lane: int, address: int) -> None:
        self._stop, self._lane, self._address = stop, lane, address
        self.count = 0

    def _take(self, kind: str, size: int) -> Any:
        self._address += -self._address % size + size
        self.count += 1
        return self._stop.memory(self._lane, self._address - size, size, size, s.GENERIC).view(f"{kind}{size}").item()

    def convert(self, match: re.Match[str]) -> str:
        flags, width, precision, length, letter = match.groups()
        if letter == "%":
            return "%"
        width, precision = (str(self._take("i", 4) % 10_000) if part == "*" else part for part in (width, precision))
        form = f"%{flags}{width}" + ("" if precision is None else f".{precision}")
        if letter in "fFeEgG":
            return str((form + letter) % self._take("f", 8))
        if letter in "diuoxX":
            value = self._take("i" if letter in "di" else "u", 8 if length and length[0] != "h" else 4)
            bits = {"h": 16, "hh": 8}.get(length, 0)
            half = 1 << bits - 1 if bits and letter in "di" else 0
            return str((form + letter) % ((value + half) % 2**bits - half if bits else value))
        if letter in "aA":
            text = re.sub(r"\.?0*p", "p", self._take("f", 8).hex())
            return f"%{flags}{width}s" % (text.upper() if letter == "A" else text)
        value = self._take("u", 4 if letter == "c" else 8)
        if letter == "s":
            return (form + "s") % (_string(self._stop, self._lane, value) if value else "(null)")
        return (form + "s") % (chr(value % 256) if letter == "c" else hex(value) if value else "(nil)")


# The types of a call's arguments, and what makes its action from the registers of the result and the arguments.
SYSTEM_CALLS: dict[str, tuple[tuple[DType, ...], Callable[..., Callable[[Stop], None]]]] = {
    "vprintf": ((U64, U64), _vprintf),
    "__assertfail": ((U64, U64, U32, U64, U64), _assert_fail),
}
