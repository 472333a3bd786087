"""The time model: a pure function of a launch's record, its occupancy and a card's constants."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.launch import Geometry
from workbench.core.layouts import ceil_div
from workbench.core.targets import RESERVED_SHARED, SECTOR_BYTES, WARP_SIZE
from workbench.emulator.timing import events as e
from workbench.emulator.timing import hardware as h
from workbench.emulator.timing.card import Card
from workbench.emulator.timing.machine_code import MachineBlock
from workbench.emulator.timing.placement import busiest_sm
from workbench.emulator.timing.pricing import Prices, pipe_of, prices_of
from workbench.emulator.timing.replay import Replay, replay
from workbench.emulator.timing.streams import streams_of
from workbench.emulator.timing.traffic import Traffic, traffic_of

_BUDGET = 200_000  # steps of a replay, beyond which its pace is extrapolated
_L1_BEYOND_SHARED = 29 * 1024  # L1 and shared memory together have this much more than a block may ask for.
_SATURATED = 0.6  # A resource that is busy for this share of the time counts as the bound.
_RESOURCES = {
    h.ISSUE: "instruction issue",
    h.MULTIPLIER: "integer multiplies and f16",
    h.INTEGER: "integer and logic",
    h.FP64: "f64",
    h.SPECIAL: "special functions",
    h.TENSOR: "tensor cores",
    h.L1: "shared memory and L1",
    h.READ_PORT: "an SM's loads",
    h.WRITE_PORT: "an SM's stores",
    h.L2: "L2 bandwidth",
    h.DRAM: "DRAM bandwidth",
}


class Fitted(NamedTuple):
    """What no microbenchmark measures. `tests/timings/fit.py` fits these to the families that are not held out."""

    jitter: float = 0.15  # the part of L2's and DRAM's latency that varies between requests
    queueing: float = 0.75  # by how much DRAM's latency grows at full load
    row_opening: float = 1.65  # the sectors' worth of DRAM's time that is lost on a read of half a line
    coalescing: float = 0.26  # the part of L2's work that is saved on data which blocks share
    head_start: float = 0.3  # the part of DRAM's latency that is saved when another block has asked for the data too
    stalls: float = 0.1  # the issue slots and cycles of L1 that are lost for each one that is used
    tag: float = 0.34  # L1's cycles to look up each line of a request after the first
    fill: float = 0.4  # L1's cycles to take a line in
    l2_share: float = 0.55  # of L2's size, which holds distinct data: its two halves copy each other's lines


FITTED = Fitted()


class Occupancy(NamedTuple):
    blocks: int  # that fit on an SM
    shared_bytes: int  # of each
    local_bytes: int  # of each thread


class Prediction(NamedTuple):
    microseconds: float
    bound: str
    utilisation: dict[str, float]  # the share of the time for which each resource is busy, on the busiest SM
    by_line: dict[int, float]  # the share of the time that each line of the PTX accounts for
    spans: NDArray  # what the warps of that SM's first block do, in microseconds
    dram_bytes: float


def predict(
    record: e.Record,
    code: Sequence[MachineBlock],
    geometry: Geometry,
    occupancy: Occupancy,
    card: Card,
    *,
    warm: bool = False,
    fitted: Fitted = FITTED,
) -> Prediction:
    """Replays the SM that has the most to do. If `warm`, the launch's data starts in L2 where it fits."""
    if outlier := record.outlier:  # The launch lasts at least as long as that block does alone.
        rest = record._replace(outlier=None)
        alone = rest._replace(blocks=[outlier], indices=[0], doublings=[])
        parts = (rest, geometry), (alone, replace(geometry, grid=geometry.cluster_shape))
        return max(
            (predict(x, code, own, occupancy, card, warm=warm, fitted=fitted) for x, own in parts),
            key=lambda x: x.microseconds,
        )
    blocks, cluster = geometry.grid.size, geometry.cluster_shape.size
    multiprocessors = card.target.clusters(cluster) * cluster
    on_sm = ceil_div(blocks, multiprocessors)
    slots = max(min(occupancy.blocks, on_sm), 1)
    room = card.l2_bytes * fitted.l2_share
    traffic = traffic_of(record, blocks, slots * multiprocessors, multiprocessors, room, warm=warm)
    prices = prices_of(code, record.runs, record.executions, card)
    streams = streams_of(record.blocks, ceil_div(geometry.block.size, WARP_SIZE), prices)
    lengths = streams.starts[:, -1] - streams.starts[:, 0]
    sm = busiest_sm(geometry.clusters, record.indices, lengths, multiprocessors // cluster, slots)
    share, order_steps = sm.work / (blocks * lengths.mean()), lengths[sm.order].sum()

    def replayed(clock: float) -> Replay:
        machine = _sm(card, clock, share, traffic, fitted)
        l1_bytes = card.target.shared_bytes + _L1_BEYOND_SHARED - slots * (occupancy.shared_bytes + RESERVED_SHARED)
        local_bytes = max(slots * geometry.block.size * occupancy.local_bytes, 1)
        machine["l1_lines"], machine["local_l1_misses"] = l1_bytes >> e.LINE_SHIFT, max(1 - l1_bytes / local_bytes, 0)
        machine["local_l2_misses"] = max(1 - room / (local_bytes * min(blocks, multiprocessors)), 0)
        machine["waves"] = blocks if on_sm == slots else on_sm / slots
        return replay(machine, prices.steps, streams, traffic.arrays, sm.order, slots, _BUDGET)

    result = replayed(clock := card.clock)
    # Busy tensor cores slow the clock, which changes how many cycles the memories take.
    if (load := result.busy[:, h.TENSOR].sum() / result.cycles * min(blocks / multiprocessors, 1)) > 0.1:
        result = replayed(clock := card.clock + load * (card.tensor_clock - card.clock))
    scale = sm.work / max(result.steps, 1)
    busy = {name: scale * result.busy[:, resource].sum() for resource, name in _RESOURCES.items()}
    busy["contended atomics"] = traffic.atomic_turns * card.atomic_turn
    busy["block launches"] = (on_sm - 1) * card.block_interval
    busy["launch"] = card.launch * 1000 * clock
    running = scale * result.cycles
    if result.steps < order_steps:  # Blocks that run alone at the end are faster only as far as they were competing.
        running *= 1 + sm.idle / sm.work * max(1 - result.busy.sum(axis=0).max() / result.cycles, 0)
    cycles = busy["launch"] + max(running, busy["contended atomics"])
    utilisation = {name: float(min(own / cycles, 1)) for name, own in Counter(busy).most_common() if own}
    spans = result.spans
    for end in ("start", "stop"):
        spans[end] /= 1000 * clock
    bound, lines = _bound(utilisation, result), _by_line(result, prices, utilisation)
    moved = traffic.dram_read + traffic.dram_written
    return Prediction(float(cycles / clock / 1000), bound, utilisation, lines, spans, moved)


def _sm(card: Card, clock: float, share: float, traffic: Traffic, fitted: Fitted) -> NDArray:
    """An SM that does this `share` of the launch's work, and so gets that share of L2's and DRAM's bandwidth."""
    read, written = traffic.dram_read, traffic.dram_written
    mix = 4 * read * written / max(read + written, 1) ** 2  # 1 for a copy, where DRAM turns round most often
    bandwidths = {
        "write_port": card.sm_write_bandwidth,
        "l2_read": share * card.l2_read_bandwidth,
        "l2_write": share * card.l2_write_bandwidth,
        "l2_atomic": share * card.l2_atomic_bandwidth,
        "dram": share * (card.dram_read_bandwidth + mix * (card.dram_copy_bandwidth - card.dram_read_bandwidth)),
    }
    values = vars(card) | fitted._asdict() | {name: SECTOR_BYTES * clock / x for name, x in bandwidths.items()}
    values["l2_lifetime"] = card.l2_bytes * fitted.l2_share * share / SECTOR_BYTES * values["dram"]
    return np.array([tuple(values.get(name, 0) for name in h.SM.names or ())], h.SM)


def _bound(utilisation: dict[str, float], result: Replay) -> str:
    """The busiest resource if it is busy for much of the time, and else what the warps wait for."""
    name, share = next(iter(utilisation.items()))
    if share >= (_SATURATED * (1 - utilisation["launch"]) if name != "launch" else 0.4):
        return name
    spent = result.spent.sum(axis=0)
    on_chip = spent[h.ISSUING] + spent[h.ON_TENSOR_CORES] + spent[h.ON_SHARED]
    return "memory latency" if spent[h.ON_GLOBAL] > on_chip else "instruction latency"


def _by_line(result: Replay, prices: Prices, utilisation: dict[str, float]) -> dict[int, float]:
    """While the busiest resource works, lines are charged for their use of it, and otherwise for their warps' time."""
    resource = int(result.busy.sum(axis=0).argmax())
    share = max(utilisation.get(name, 0) for name in (_RESOURCES[resource], "contended atomics"))
    if share > utilisation.get(_RESOURCES[resource], 0):
        resource = h.L2
    used = result.busy[:, resource] * share / max(result.busy[:, resource].sum(), 1e-9)
    spent = result.spent * (1 - share) / max(result.spent.sum(), 1e-9)
    lines: dict[int, float] = Counter()  # type: ignore[assignment]
    for code, use, issuing, whole in zip(prices.instructions, used, spent[:, h.ISSUING], spent.sum(1), strict=True):
        users = code if resource == h.ISSUE else [x for x in code if pipe_of(x) == resource] or code[-1:]
        for instructions, cost in ((users, use), (code, issuing), (code[-1:], whole - issuing)):
            for instruction in instructions:
                lines[instruction.line] += cost / len(instructions)
    total = sum(lines.values())
    return {line: float(cost / total) for line, cost in lines.items() if cost > 0}
