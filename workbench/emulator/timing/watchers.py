"""The handlers that write a warp's events to a log. Their operand `log` is the address of its `LOG` record."""

from typing import Any

from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.core.targets import BANK_BYTES, SECTOR_BYTES
from workbench.emulator.intrinsics import at, count_ones, count_trailing_zeros, hidden, record, scratch
from workbench.emulator.machine.addresses import LOCAL, NUMBER_SHIFT, PARAMETERS, SHARED
from workbench.emulator.machine.boxes import list_pieces, piece_width
from workbench.emulator.machine.mbarriers import phase_of
from workbench.emulator.native import fields, i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.bulk import box_of, numbered
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.ptx.vm.handlers import handler
from workbench.emulator.ptx.vm.state import has_lane
from workbench.emulator.sanitizer.events.counting import sectors_of, wavefronts_of
from workbench.emulator.timing import events as e

LOG = fields(
    *("events", "event_count", "lines", "line_count"),
    "patterns",  # a table of hashes of access patterns, each followed by its wavefronts
    *(
        "blanks",
        "blank_count",
    ),  # the first address, the last address and the number of each array whose values are absent
    "stored_bytes",
    "missed",  # the number of such an array that has steered the kernel, or -1
    *("steered", "bulk_seen"),  # whether global memory has steered it, and the serial number of the next bulk copy
)
# The log counts as full when it has this many. Each buffer has room for what one more instruction can add.
MOST_EVENTS, MOST_LINES, SPARE = 2**23, 2**23, 2**24
PATTERNS = 2**12
# Until the gates are numbered, a signal's or a wait's `value` names a barrier and its `count` is the phase's parity.
CLUSTER_BARRIER, FIRST_MBARRIER, INITIALISED = s.BARRIERS, 32, 2

_EVENT_BYTES, _NO_EFFECTS = e.EVENT.itemsize, Effects("other", "none")


@inline
def _add(log: Any, warp: Any, site: int, kind: int, amount: int, count: int, value: int) -> int:
    """Appends an event. Returns the handler's status, which is a trap if the recording cannot go on."""
    event = record(log.events + log.event_count * _EVENT_BYTES, e.EVENT)
    event.site, event.warp, event.kind = site, -1 if warp.rank else warp.index, kind
    event.amount, event.count, event.value = amount, count, value
    log.event_count += i64(warp.rank == 0 or kind == e.SIGNAL)  # Other blocks matter only for the phases.
    return s.TRAP if log.event_count >= MOST_EVENTS or log.line_count >= MOST_LINES or log.missed >= 0 else s.OK


@inline
def _touch(log: Any, first: int, address: int) -> None:
    """Adds an address to the lines of the access that starts at the index `first`."""
    lines, line, sector = at(log.lines, i64), address >> e.LINE_SHIFT, 1 << (address >> 5 & 3)
    for index in range(log.line_count - 1, max(first, log.line_count - 32) - 1, -1):
        if lines[index] >> e.SECTORS_PER_LINE == line:
            lines[index] |= sector
            return
    lines[log.line_count] = line << e.SECTORS_PER_LINE | sector
    log.line_count += 1


@inline
def _note_steering(log: Any, address: int) -> None:
    log.steered = 1
    for row in range(log.blank_count):
        blank = at(log.blanks + 24 * row, i64)
        if blank[0] <= address <= blank[1]:
            log.missed = blank[2]


@outlined
def _wavefronts(log: Any, places: Any, lanes: int, width: int, how: int) -> int:
    """Counting is slow, and a loop repeats a few patterns at shifted addresses, so the counts are remembered."""
    origin, key = places[count_trailing_zeros(lanes)] & ~3, (lanes << 24 | width << 16) * e.MIXER + how
    for lane in range(hidden(32)):
        mixed = ((places[lane] - origin if has_lane(lanes, lane) else 0) * 32 + lane) * e.MIXER
        key += (mixed ^ mixed >> 29) * e.MIXER
    known = at(log.patterns + 16 * (key >> 40 & PATTERNS - 1), i64)
    if known[0] != key:
        known[0], known[1] = key, wavefronts_of(places, lanes, width, how)[0]
    return int(known[1])


@outlined
def _add_access(log: Any, warp: Any, op: Any, places: Any, lanes: int, width: int) -> int:
    """Logs an access at the kernel's own addresses. One that turns out to be local is priced from the machine code."""
    first = places[count_trailing_zeros(lanes)]
    number = first >> NUMBER_SHIFT if op.space == s.GENERIC or op.space == s.IN_GLOBAL else SHARED
    if number in (LOCAL, PARAMETERS):
        return s.OK
    if number != SHARED and op.steers:
        _note_steering(log, first)
    amount = _wavefronts(log, places, lanes, width, i64(op.how))
    if number == SHARED:
        return _add(log, warp, op.site, e.SHARED, amount, 0, 0)
    start = log.line_count
    for lane in range(0 if warp.rank else 32):
        if has_lane(lanes, lane):
            _touch(log, start, places[lane])
    log.stored_bytes += count_ones(lanes) * width * (op.event in (e.STORE, e.ATOMIC) and not warp.rank)
    amount = sectors_of(places, lanes, width > 0) if op.event == e.ATOMIC else amount
    return _add(log, warp, op.site, op.event, amount, log.line_count - start, start)


_ACCESS = "site", "event", "how", "steers", "space", "size", "base", "displacement"


@handler(_NO_EFFECTS, *_ACCESS, "wide", "lanes", "present", "aggregated", "each", log="callback")
def log_access(warp: Any, op: Any, registers: int, mask: int) -> int:
    """`wide` says whether the register `base` has 64 bits. `present` is 0, or the register with a copy's size.

    aggregated: one lane acts for all.
    each: for local and constant memory, the wavefronts of each distinct address. It is 0 for other memory.
    """
    places, lanes = scratch(32, i64), (1 << op.lanes) - 1 if op.lanes else mask
    if op.wide:
        for lane in range(hidden(32)):
            places[lane] = at(registers + op.base, i64)[lane] + op.displacement
    else:
        for lane in range(hidden(32)):
            places[lane] = i64(at(registers + op.base, u32)[lane]) + op.displacement
    for lane in range(32 if op.present else 0):
        lanes &= ~(i64(at(registers + op.present, u32)[lane] == 0) << lane)
    if op.each:
        for lane in range(hidden(32)):
            places[lane] *= SECTOR_BYTES // BANK_BYTES  # Each word then counts as a sector.
        return _add(record(op.log, LOG), warp, op.site, e.SHARED, op.each * sectors_of(places, lanes, lanes < 0), 0, 0)
    lanes &= -lanes if op.aggregated else lanes
    return int(_add_access(record(op.log, LOG), warp, op, places, lanes, i64(op.size))) if lanes else s.OK


@handler(_NO_EFFECTS, *_ACCESS, "stride", "rows", "pieces", log="callback")
def log_fragment(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Logs wmma's load or store as an `ldmatrix` of the same rows, each of which has `pieces` of 16 bytes."""
    places, count = scratch(32, i64), min(op.rows * op.pieces, 32)
    start = at(registers + op.base, i64)[0] + op.displacement
    pitch = i64(at(registers + op.stride, u32)[0]) * op.size
    for lane in range(32):
        places[lane] = start + lane % op.rows * pitch + lane // op.rows * 16
    return int(_add_access(record(op.log, LOG), warp, op, places, (1 << count) - 1, i64(16)))


@handler(_NO_EFFECTS, "site", "event", "amount", "count", log="callback")
def log_event(warp: Any, op: Any, registers: int, mask: int) -> int:
    return _add(record(op.log, LOG), warp, op.site, op.event, op.amount, op.count, 0)


@handler(_NO_EFFECTS, "site", "number", "waits", log="callback")
def log_barrier(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Runs before a barrier. A warp that arrives in parts counts once, with its last lanes."""
    log, number = record(op.log, LOG), i64(at(registers + op.number, u32)[count_trailing_zeros(mask)])
    if warp.rank or number >= s.BARRIERS or (op.waits and warp.blocked | mask != warp.live):
        return s.OK
    parity = record(record(warp.block, s.BLOCK).barriers + number * s.BARRIER_BYTES, s.BARRIER).phase & 1
    status = _add(log, warp, op.site, e.SIGNAL, e.NO_QUEUE, parity, number)
    return _add(log, warp, op.site, e.AWAIT, 0, parity, number) if op.waits else status


@handler(_NO_EFFECTS, "site", "waits", log="callback")
def log_cluster_barrier(warp: Any, op: Any, registers: int, mask: int) -> int:
    parity, kind = record(warp.cluster, s.CLUSTER).phase + op.waits & 1, e.AWAIT if op.waits else e.SIGNAL
    return _add(record(op.log, LOG), warp, op.site, kind, e.NO_QUEUE, parity, CLUSTER_BARRIER)


@inline
def _name_of(warp: Any, mbarrier: int) -> Any:
    return FIRST_MBARRIER + mbarrier - record(warp.cluster, s.CLUSTER).shared


@handler(_NO_EFFECTS, "site", "queue", "initialises", log="callback")
def log_arrival(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Runs before an instruction changes mbarriers, and logs a signal for each different one."""
    located, status, last = at(registers + s.LOCATED, i64), s.OK, 0
    for lane in range(32):
        if has_lane(mask, lane) and located[lane] != last:
            last = located[lane]
            parity = INITIALISED if op.initialises else phase_of(at(last, i64)[0])
            status = _add(record(op.log, LOG), warp, op.site, e.SIGNAL, op.queue, parity, _name_of(warp, last))
    return status


@handler(_NO_EFFECTS, "site", "over", "run", log="callback")
def log_test(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Runs after a test of an mbarrier. One that fails is polling, so its straight run is taken out of the log."""
    log, lane = record(op.log, LOG), count_trailing_zeros(mask)
    if at(registers + op.over, u8)[lane]:
        mbarrier = at(registers + s.LOCATED, i64)[lane]
        return _add(log, warp, op.site, e.AWAIT, 0, 1 - phase_of(at(mbarrier, i64)[0]), _name_of(warp, mbarrier))
    last = record(log.events + max(log.event_count - 1, 0) * _EVENT_BYTES, e.EVENT)
    if log.event_count and not warp.rank and last.kind == e.RUN and last.site == op.run and last.warp == warp.index:
        log.event_count -= 1
    return s.OK


@inline
def _to_device(warp: Any, host: int) -> Any:
    """What to add to a host address in global memory to get its device address. It is 0 for any other address."""
    for number in range(warp.region_count - 1, 0, -1):
        region = record(warp.regions + number * s.REGION_BYTES, s.REGION)
        if region.start <= host - region.to_host < region.stop:
            return -region.to_host
    return 0


@outlined
def _touch_box(log: Any, box: Any, to_device: int) -> None:
    targets, sources, start, pieces = scratch(32, i64), scratch(32, i64), log.line_count, box.size // piece_width(box)
    in_tensor = sources if box.loads else targets
    for first in range(0, pieces, 32):
        count = min(pieces - first, 32)
        list_pieces(box, first, count, targets, sources)
        for piece in range(count):
            if in_tensor[piece]:
                _touch(log, max(start, log.line_count - 1), in_tensor[piece] + to_device)


@handler(_NO_EFFECTS, "site", "steers", "moves", log="callback")
def log_bulk(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Runs after bulk copies are issued. A multicast queues a copy for each block, but reads its source once.

    Unless a copy `moves` data that matters, it is marked as stored, so that it only signals its end.
    """
    log, cluster, status, last = record(op.log, LOG), record(warp.cluster, s.CLUSTER), s.OK, 0
    for serial in range(log.bulk_seen, cluster.bulk_next):
        copy = numbered(cluster, serial)
        box, start, copy.stage = box_of(copy), log.line_count, copy.stage if op.moves else max(copy.stage, s.STORED)
        to_device = _to_device(warp, box.tensor) if box.size and box.reach else 0
        if to_device and op.steers and box.loads:
            _note_steering(log, box.tensor + to_device)
        if to_device and box.tensor != last and not warp.rank:
            _touch_box(log, box, to_device)
        kind, size, last = e.BULK_LOAD if box.loads else e.BULK_STORE, box.size * (box.tensor != last), box.tensor
        log.stored_bytes += size * (to_device != 0 and not box.loads and not warp.rank)
        status = _add(log, warp, op.site, kind, size >> e.LINE_SHIFT, log.line_count - start, start)
        if copy.mbarrier:
            parity = phase_of(at(copy.mbarrier, i64)[0])
            status = _add(log, warp, op.site, e.SIGNAL, e.BULK_LOADS, parity, _name_of(warp, copy.mbarrier))
    log.bulk_seen = cluster.bulk_next
    return status
