"""Estimates one launch of a compiled kernel: records some of its blocks, and puts the time model's answer in words."""

from collections.abc import Iterator, Mapping, Sequence

from workbench.core.cxx import source_name
from workbench.core.launch import Geometry
from workbench.core.signature import Bytes
from workbench.core.targets import Target
from workbench.emulator.machine.faults import SourceLine
from workbench.emulator.ptx.source import SourceMap
from workbench.emulator.ptx.syntax import Instruction
from workbench.emulator.timing.card import Card
from workbench.emulator.timing.events import Record
from workbench.emulator.timing.machine_code import MachineBlock
from workbench.emulator.timing.model import Occupancy, Prediction, predict
from workbench.emulator.timing.roofline import roofline_of
from workbench.runtime.code import Code
from workbench.runtime.estimates import FOR_THESE_VALUES, Estimate
from workbench.runtime.recording import prepared, record_launch

_NEARBY = 50  # lines of PTX
_UNEVEN = 2  # the ratio of the longest block's events to the mean, from which a sample may mislead


def observe(
    code: Code, geometry: Geometry, arguments: Sequence[Bytes], target: Target
) -> tuple[Record, Sequence[MachineBlock], Geometry, Occupancy]:
    """What the time model needs to know of a launch. It is the same for all cards of one target."""
    (recorder, machine_code), binary = prepared(code, target), code.module.assembled(target.arch)
    static_shared = recorder.program.shared.static_bytes
    resident = geometry.blocks_per_multiprocessor(target, static_shared, binary.registers(code.symbol))
    occupancy = Occupancy(resident, static_shared + geometry.shared_bytes, binary.stack_bytes(code.symbol))
    return record_launch(code, geometry, arguments, target), machine_code, geometry, occupancy


def estimate_launch(code: Code, geometry: Geometry, arguments: Sequence[Bytes], card: Card, *, warm: bool) -> Estimate:
    observed = observe(code, geometry, arguments, card.target)
    record, prediction = observed[0], predict(*observed, card, warm=warm)
    shares = _by_source(prediction.by_line, prepared(code, card.target).recorder.instructions, code.source)
    total = sum(shares.values())
    return Estimate(
        source_name(code.symbol),
        card.name,
        prediction.microseconds,
        prediction.bound,
        prediction.utilisation,
        roofline_of(record, geometry.grid.size, card),
        prediction.dram_bytes,
        warm,
        tuple(_caveats(record, prediction, geometry, card)),
        code.source.own_file,
        {line: share / total * (prediction.microseconds - card.launch) for line, share in shares.items()},
        prediction.spans,
    )


def _by_source(
    shares: Mapping[int, float], instructions: Mapping[int, Instruction], source: SourceMap
) -> dict[SourceLine, float]:
    """Turns PTX lines into source lines. An instruction to which the compiler has given none takes the one before."""
    lines = dict[SourceLine, float]()
    for number in shares.keys() & instructions.keys():
        earlier = (instructions[at] for at in range(number, max(number - _NEARBY, 0), -1) if at in instructions)
        located = (line for line in (source.lines(x)[0] for x in earlier) if line.file != "PTX")
        line = next(located, source.lines(instructions[number])[0])._replace(has_library=False)
        lines[line] = lines.get(line, 0) + shares[number]
    return lines


def _caveats(record: Record, prediction: Prediction, geometry: Geometry, card: Card) -> Iterator[str]:
    lengths = [len(block.events) for block in record.blocks]
    if record.is_data_dependent:
        yield FOR_THESE_VALUES
    is_uneven = record.outlier or max(lengths) * len(lengths) > _UNEVEN * sum(lengths)
    if is_uneven and len(lengths) < geometry.clusters.size:
        yield f"Blocks differ widely in their work, and {len(lengths)} of them stand for all."
    if prediction.bound == "contended atomics":
        yield "The time of contended atomics depends on where their addresses fall in L2, and may be off by half."
    if geometry.dependent:
        yield "The overlap with the previous kernel, which a dependent launch allows, is not counted."
    if card.capability != 90:
        yield "The model has been compared with measurements on Hopper cards alone."
