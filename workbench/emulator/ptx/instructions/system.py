"""The functions that the driver provides to a kernel, such as printf and assert, and the trap instruction."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from workbench.core.dtypes import I32, U32, U64, DType
from workbench.emulator.ptx.stop import StoppedWarp
from workbench.emulator.ptx.vm import state as s

_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d{0,4})(?:\.(\*|\d{0,4}))?(hh|h|ll|l|z|j|t)?([diuoxXcspfFeEgGaA%])")
_LONGEST_STRING = 2**16
_WIDEST = 9_999


def stop_with_trap(stop: StoppedWarp) -> None:
    raise stop.fault("trap", "the kernel ran a trap instruction.", stop.lanes[0])


def _string(stop: StoppedWarp, lane: int, address: int, most: int = _LONGEST_STRING) -> str:
    text = bytearray()
    while len(text) < most and (byte := stop.memory(lane, address + len(text), 1, 1, s.GENERIC)[0]):
        text.append(byte)
    return text.decode(errors="replace")


def _assert_fail(
    _: int, message: int, file: int, line: int, function: int, character_size: int
) -> Callable[[StoppedWarp], None]:
    def fail(stop: StoppedWarp) -> None:
        lane = stop.lanes[0]
        raise stop.fault("trap", f"the assertion `{_string(stop, lane, stop.read(message, U64, lane))}` failed.", lane)

    return fail


def _free(_: int, address: int) -> Callable[[StoppedWarp], None]:
    """It is refused only when it runs, since every virtual destructor has a form that calls it."""

    def free(stop: StoppedWarp) -> None:
        if any(stop.read(address, U64, lane) for lane in stop.lanes):
            raise stop.unmodelled("free")

    return free


def _vprintf(result: int, pattern: int, values: int) -> Callable[[StoppedWarp], None]:
    def print_lanes(stop: StoppedWarp) -> None:
        for lane in stop.lanes:
            printer = _Printer(stop, lane, stop.read(values, U64, lane))
            stop.print(_CONVERSION.sub(printer.convert, _string(stop, lane, stop.read(pattern, U64, lane))))
            stop.register(result, I32)[lane] = printer.count

    return print_lanes


class _Printer:
    """Formats one lane's printf. It takes values from the buffer of arguments, where each is aligned to its size."""

    def __init__(self, stop: StoppedWarp, lane: int, address: int) -> None:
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
        parts = width, "-1" if precision is None else precision
        width, precision = (self._take("i", 4) if part == "*" else int(part or 0) for part in parts)
        flags += "-" * (width < 0)
        width, precision = min(abs(width), _WIDEST), min(precision, _WIDEST)  # A negative precision counts as none.
        if letter in "fFeEgGaA":
            value = self._take("f", 8)
            prefix, text = _float(value, flags, precision, letter.lower())
            zeros = math.isfinite(value)
        elif letter in "diuoxX":
            size = {None: 4, "h": 2, "hh": 1}.get(length, 8)
            bits = self._take("u", max(size, 4)).to_bytes(8, "little")[:size]
            value = int.from_bytes(bits, "little", signed=letter in "di")
            (prefix, text), zeros = _integer(value, flags, precision, letter.lower()), precision < 0
        else:
            prefix, text, zeros = "", self._text(precision, letter), False
        if "-" in flags:
            text = (prefix + text).ljust(width)
        else:
            text = (prefix + text.rjust((width - len(prefix)) * (zeros and "0" in flags), "0")).rjust(width)
        return text.upper() if letter.isupper() else text

    def _text(self, precision: int, letter: str) -> str:
        value = self._take("u", 4 if letter == "c" else 8)
        if letter == "s":
            most = _LONGEST_STRING if precision < 0 else precision
            return _string(self._stop, self._lane, value, most) if value else "(null)"
        return chr(value % 256) if letter == "c" else hex(value) if value else "(nil)"


def _sign(negative: bool, flags: str) -> str:
    return "-" if negative else "+" if "+" in flags else " " * (" " in flags)


def _integer(value: int, flags: str, precision: int, letter: str) -> tuple[str, str]:
    """Formats an integer. Returns the part before any padding with zeros, and the part after it."""
    digits = format(abs(value), letter if letter in "ox" else "d").lstrip("0").zfill(1 if precision < 0 else precision)
    if letter in "di":
        return _sign(value < 0, flags), digits
    if "#" in flags and letter == "o" and not digits.startswith("0"):
        return "", "0" + digits
    return "0x" * ("#" in flags and letter == "x" and value != 0), digits


def _float(value: float, flags: str, precision: int, letter: str) -> tuple[str, str]:
    sign, value = _sign(math.copysign(1, value) < 0, flags), abs(value)
    if letter != "a" or not math.isfinite(value):
        form = f"{'#' * ('#' in flags)}.{6 if precision < 0 else precision}{letter.replace('a', 'f')}"
        return sign, format(value, form)
    whole, fraction, exponent = re.split("[.p]", value.hex()[2:])
    places = len(fraction.rstrip("0")) if precision < 0 else precision
    digits = f"{round(Fraction(int(whole + fraction, 16) * 16**places, 16 ** len(fraction))):0{places + 1}x}"
    return sign + "0x", f"{digits[0]}{'.' * (places > 0 or '#' in flags)}{digits[1:]}p{exponent}"


# For each function: its arguments' types, and a factory that takes the registers of its result and its arguments and
# returns the Python function to run.
SYSTEM_CALLS: dict[str, tuple[tuple[DType, ...], Callable[..., Callable[[StoppedWarp], None]]]] = {
    "free": ((U64,), _free),
    "vprintf": ((U64, U64), _vprintf),
    "__assertfail": ((U64, U64, U32, U64, U64), _assert_fail),
}
