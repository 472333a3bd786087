"""Reads nvdisasm's listing of a kernel into basic blocks, with the schedule that the assembler has encoded in them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_ITEM = re.compile(
    r'//## File "[^"]*", line (?P<line>\d+)'
    r"|^(?P<label>\S+):$"
    r"|/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?(?P<opcode>[^\s;]+)(?P<operands>[^;]*);.*\n\s*/\* 0x(?P<high>[0-9a-f]{16})",
    re.MULTILINE,
)
_CONTROL_SHIFT = 41  # where the scheduling fields start in an instruction's upper 64 bits
NO_SCOREBOARD = 7
_LONG_DIVISION = re.compile(r"__cuda_\w*(div|rem)_[su]64")
_LEAVING = ("BRA", "BRX", "EXIT", "RET")


class MachineInstruction(NamedTuple):
    opcode: str  # with its modifiers, as in "LDG.E.128"
    operands: str
    line: int  # in the PTX
    stall: int  # the cycles before the warp may issue its next instruction
    result_scoreboard: int  # This scoreboard is busy until its result has come.
    source_scoreboard: int  # This one is busy until it has read its registers.
    waits: int  # a mask of the scoreboards that it waits for

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def words(self) -> int:
        """For an access: how many 32-bit words each lane moves."""
        return 4 if ".128" in self.opcode else 2 if ".64" in self.opcode else 1

    @property
    def label(self) -> str:
        return self.operands.partition("`(")[2].rstrip(") ")

    @property
    def target(self) -> str:
        """The label that it branches to, if any."""
        return self.label if self.name == "BRA" else ""


class MachineBlock(NamedTuple):
    labels: list[str]
    instructions: list[MachineInstruction]


def _items(listing: str) -> Iterator[str | MachineInstruction]:
    """The labels and the instructions."""
    line = 0
    for found in _ITEM.finditer(listing):
        if found["line"]:
            line = int(found["line"])
        elif found["label"]:
            yield found["label"]
        elif found["opcode"] != "NOP":
            control = int(found["high"], 16) >> _CONTROL_SHIFT
            schedule = control & 15, control >> 5 & 7, control >> 8 & 7, control >> 11 & 63
            yield MachineInstruction(found["opcode"], found["operands"], line, *schedule)


def _without_subroutines(listing: str) -> Iterator[str | MachineInstruction]:
    """The assembler's own subroutines are for rare cases, except that those for 64-bit integers are always called."""
    own: list[str | MachineInstruction] = []
    subroutines, code = dict[str, list[str | MachineInstruction]](), own
    for item in _items(listing):
        if isinstance(item, str) and not item.startswith(".L"):
            code = subroutines.setdefault(item, []) if "__cuda_" in item else own
        code.append(item)
    for item in own:
        if isinstance(item, MachineInstruction) and _LONG_DIVISION.search(item.operands):
            body = (x for x in subroutines.get(item.label, ()) if isinstance(x, MachineInstruction))
            yield from (x._replace(line=item.line) for x in body if x.name not in _LEAVING)
        else:
            yield item


def machine_blocks(listing: str) -> list[MachineBlock]:
    """The basic blocks of all functions, in order."""
    items = list(_without_subroutines(listing))
    targets = {item.target for item in items if isinstance(item, MachineInstruction)}
    blocks = [MachineBlock([], [])]
    for item in items:
        if isinstance(item, MachineInstruction):
            blocks[-1].instructions.append(item)
            blocks += [MachineBlock([], [])] * (item.name in _LEAVING)
        elif item in targets or not item.startswith(".L"):
            blocks += [MachineBlock([], [])] * bool(blocks[-1].instructions)
            blocks[-1].labels.append(item)
    return [block for block in blocks if block.instructions]
