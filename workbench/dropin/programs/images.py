"""A user's library in memory, and the lines of source that the return addresses on its stack stand for."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from workbench.dropin.programs.build import binutil
from workbench.emulator.machine.faults import SourceLine

Stack = Sequence[int]  # return addresses, the innermost first
_SYSTEM = re.compile(r"^/usr/(include|lib|local/cuda)|-packages/(nvidia|torch|cutlass)|tmpxft_|programs/cuda12/")


def is_users(file: str) -> bool:
    """Whether a source file is the user's own, and not a header of the system or a file that nvcc generated."""
    return not _SYSTEM.search(file) and Path(file).is_file()


class Image(NamedTuple):
    path: Path
    code: range  # its addresses

    def lines(self, stack: Stack) -> list[SourceLine]:
        # A return address lies after its call, and may belong to the next line.
        offsets = [hex(address - 1 - self.code.start) for address in stack if address in self.code]
        output = binutil("addr2line", "-Cfi", "-e", self.path, *offsets).splitlines() if offsets else []
        lines, callee = [], ""
        for function, place in zip(output[::2], output[1::2], strict=True):
            found = re.fullmatch(r"(.*):(\d+)( \(discriminator \d+\))?", place)
            # nvcc gives each kernel a host function of the same name, which only calls a stub.
            if found and is_users(found[1]) and "__device_stub_" not in callee:
                lines.append(SourceLine(found[1], int(found[2]), re.split(r"(?<=\w)[(<]", function)[0].split()[-1]))
            callee = function
        return list(dict.fromkeys(lines))

    def quoted(self, heading: str, stack: Stack) -> str:
        """A heading with the user's lines under it, to add to a report. It is empty if there are no such lines."""
        lines = self.lines(stack)
        return "".join(f"\n{part}" for part in [*[heading] * bool(heading and lines), *lines])
