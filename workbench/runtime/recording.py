"""Records a sample of a launch's blocks for the time model, and changes no array or variable."""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.compilers.assembler import assemble
from workbench.compilers.disassembler import disassemble
from workbench.core.dtypes import NDArray
from workbench.core.errors import KernelFault, Unavailable
from workbench.core.launch import Geometry
from workbench.core.signature import Buffer, Bytes
from workbench.core.targets import Target
from workbench.emulator.emulation import Emulation
from workbench.emulator.machine.faults import SourceLine
from workbench.emulator.machine.memory import AddressRange
from workbench.emulator.ptx.executor import Execution
from workbench.emulator.sanitizer.watch import Watch
from workbench.emulator.timing import events as e
from workbench.emulator.timing.events import BlockRecord, Record
from workbench.emulator.timing.machine_code import MachineBlock, machine_blocks
from workbench.emulator.timing.recorder import NeedsValues, Recorder, too_long
from workbench.emulator.timing.sampling import sample
from workbench.runtime.backends import emulator
from workbench.runtime.code import Code
from workbench.runtime.roles import roles_of
from workbench.runtime.stand_ins import StandIn
from workbench.runtime.transfers import overlapping_groups

_BUDGET = 2**28  # steps of the executor for one block, which take a few seconds


class Prepared(NamedTuple):
    """What is worked out once for a kernel."""

    recorder: Recorder
    machine_code: list[MachineBlock]


_prepared = weakref.WeakKeyDictionary[Code, Prepared]()


def prepared(code: Code, target: Target) -> Prepared:
    if code not in _prepared:
        module = code.module
        listing = disassemble(module.assembled(target.arch).cubin)
        if "//## File" not in listing:  # PTX that has no source lines is assembled without its own lines too.
            listing = disassemble(assemble(module.ptx, target.arch, "-lineinfo").cubin)
        machine_code = machine_blocks(listing)
        with module.judged():
            recorder = Recorder(module.on(emulator()), code.symbol, target.architecture, machine_code)
        if "tensor memory" in recorder.program.features:
            raise Unavailable("the time model has no tensor memory or tcgen05 instructions. Time this kernel on a GPU.")
        _prepared[code] = Prepared(recorder, machine_code)
    return _prepared[code]


def record_launch(code: Code, geometry: Geometry, arguments: Sequence[Bytes], target: Target) -> Record:
    """Starts again, in fresh memory, whenever it finds that it needs the values of another array."""
    needed: set[int] = set()
    while True:
        try:
            return _Attempt(code, geometry, arguments, target, needed).record()
        except NeedsValues as missing:
            needed.add(missing.args[0])


class _Attempt:
    """A launch on stand-ins for its arrays. Those whose numbers are `needed` have the caller's values."""

    def __init__(
        self, code: Code, geometry: Geometry, arguments: Sequence[Bytes], target: Target, needed: Collection[int]
    ) -> None:
        self._code, self._geometry, self._target = code, geometry, target
        self._recorder, self._is_steered, device = prepared(code, target).recorder, False, emulator()
        buffers = list(dict.fromkeys(buffer for argument in arguments for buffer in argument.buffers()))
        roles, addresses = roles_of(code.pointer_uses, arguments), dict[Buffer, int]()
        written = buffers if roles.follows_pointers else roles.may_be_written
        self._stand_ins, self._tables = list[StandIn](), list[AddressRange]()
        for number, (positions, span) in enumerate(overlapping_groups([buffer.array for buffer in buffers])):
            members = [buffers[position] for position in positions]
            self._stand_ins.append(stand_in := StandIn(members, span))
            addresses |= {buffer: stand_in.address_of(buffer) for buffer in members}
            if number in needed:
                stand_in.fetch_values(is_written=any(buffer in written for buffer in members))

        def upload(name: str, data: bytes) -> int:
            self._tables.append(device.upload(data, 0, name))
            return self._tables[-1].address

        self._values = [argument.filled(addresses.__getitem__, device.tensor_map, upload) for argument in arguments]
        self._memory = [pair for stand_in in self._stand_ins for pair in stand_in.mapped()]
        self._memory += [(at, replace(x, host=x.host.copy())) for at, x in self._recorder.program.module.regions()]
        self._memory += [(table.address, table.region) for table in self._tables if table.region]
        blanks = [(number, *pair) for number, x in enumerate(self._stand_ins) if x.lacks_values for pair in x.mapped()]
        self._blanks = np.array([(at, at + region.stop - 1, number) for number, at, region in blanks], np.int64)

    def record(self) -> Record:
        blocks, doublings, outlier = sample(self._geometry.clusters, self._record_block)
        first, *others = blocks.values()
        claims = self._accesses(first, self._recorder.claims)
        later = [*others, *(doubling.partner for doubling in doublings if doubling.partner)]
        # The block that runs first empties a queue of work, and leaves nothing for those that run later.
        if len(claims) > 4 * max((len(self._accesses(x, self._recorder.claims)) for x in later), default=0) > 0:
            raise _refusal("share out their work as they run", f"This line takes from a queue:\n{self._line(claims)}")
        bounds = np.array(sorted((at, at + region.stop - 1) for at, region in self._memory), np.int64).reshape(-1, 2)
        return Record(
            self._recorder.runs,
            [first, *others],
            [*blocks],
            doublings,
            outlier,
            bounds >> e.LINE_SHIFT,
            self._is_steered,
        )

    def _record_block(self, cluster: int) -> BlockRecord:
        code, recorder, is_alone = self._code, self._recorder, self._geometry.clusters.size == 1
        how = Emulation(self._target, Watch(), [cluster], 0, _BUDGET)
        execution = Execution(
            recorder.program,
            self._geometry,
            self._values,
            self._memory,
            how,
            code.source,
            lambda: code.registers(how.target),
        )
        try:
            block, is_steered = recorder.record(execution.run, self._blanks)
        except KernelFault as fault:
            if fault.kind == "deadlock" and not is_alone:
                raise _refusal("wait for each other", f"Alone, one ends in a {fault}") from None
            if fault.kind == "budget":
                raise too_long() from None
            raise
        if len(polls := self._accesses(block, recorder.polls)) and not is_alone:
            raise _refusal("wait for each other", f"This loop polls a flag or a lock:\n{self._line(polls)}")
        self._is_steered |= is_steered
        return block

    @staticmethod
    def _accesses(block: BlockRecord, lines: Collection[int]) -> NDArray:
        """The PTX line of each access to global memory that the block makes at any of these lines."""
        events = block.events[np.isin(block.events["site"], list(lines))] if lines else block.events[:0]
        return np.asarray(events["site"][np.isin(events["kind"], (e.LOAD_PAST_L1, e.ATOMIC))])

    def _line(self, accesses: NDArray) -> SourceLine:
        return self._code.source.lines(self._recorder.instructions[int(accesses[0])])[0]


def _refusal(what: str, evidence: str) -> Unavailable:
    return Unavailable(
        f"the time of blocks that {what} cannot be estimated, since each block is recorded alone. "
        f"Time this kernel on a GPU. {evidence}"
    )
