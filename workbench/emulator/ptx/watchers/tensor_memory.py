"""Watchers for tensor memory, which the monitor treats as one more shared array of its block.

Products and copies are the work of the issuing warp's warpgroup, as wgmmas are, and a commit is an arrival that follows
them. A load or a store is its warp's, and stays in flight until its wait. Watchers edit the cells' marks in place, and
then tell the monitor. A watcher that meets a fault stops, and leaves that to the instruction.
"""

from typing import Any

from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.core.tensor_memory import COLUMN_BYTES, QUARTER
from workbench.core.tensor_memory import ROWS as ALL_ROWS
from workbench.emulator.arithmetic.tensor import ROWS
from workbench.emulator.intrinsics import address_of, at, count_trailing_zeros, record, scratch, table
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm import tensor_products as products
from workbench.emulator.ptx.vm.descriptors import DESCRIBED
from workbench.emulator.ptx.vm.handlers import DECLARED
from workbench.emulator.ptx.vm.state import OK
from workbench.emulator.ptx.vm.tensor_memory import accessed_cells, cells, copied_cells, member, move_words
from workbench.emulator.ptx.watchers.support import next_op, status, sync_warp, watcher
from workbench.emulator.ptx.watchers.tensor_cores import watch_shared_operand
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.clocks import known
from workbench.emulator.sanitizer.events.counting import count_product
from workbench.emulator.sanitizer.events.dispatch import access, event, monitor_of
from workbench.emulator.sanitizer.events.undefined import highest

_MOVE, _COPY, _MULTIPLY = (DECLARED[name].record for name in ("move_cells", "copy_to_cells", "multiply_into_cells"))
_BY_CORES = m.BY_GROUP | m.ASYNCHRONOUS
_MOST_UNFINISHED = 32  # They are listed in one 64-bit register. When it is full, they end early.


@inline
def _to_marks(warp: Any) -> Any:
    """The distance from a cell to its marks, or 0 if the launch is not checked."""
    return record(warp.cluster, s.CLUSTER).to_tensor_marks


@outlined
def _tell(warp: Any, first: int, rows: int, columns: int, how: int, site: int) -> None:
    """Reports an access to a rectangle of cells, in pieces of four rows.

    A write keeps the marks that the cells have. A read leaves the marks that the monitor has given to its values.
    """
    hosts, staged, to_marks = scratch(32, i64), at(monitor_of(warp.watched).marks, i64), _to_marks(warp)
    shift = count_trailing_zeros(rows // 4)
    how |= m.TENSOR_MEMORY | m.BYTES_ONLY | m.ONE_LANE | m.PROXIED
    for start in range(0, columns << shift, 32):
        count, any_marks = min((columns << shift) - start, 32), 0
        for lane in range(count):
            piece = start + lane
            hosts[lane] = first + (piece >> shift) * COLUMN_BYTES + 16 * (piece & (1 << shift) - 1)
            for word in range(2 if to_marks and how & m.WRITE else 0):
                staged[2 * lane + word] = at(hosts[lane] + to_marks, i64)[word]
                any_marks |= staged[2 * lane + word]
        marked = access(
            warp.watched, address_of(hosts), (1 << count) - 1, 16, how | (m.MARKED if any_marks else 0), site
        )
        warp.tainted |= marked
        for word in range(2 * count if marked else 0):
            at(hosts[word >> 1] + to_marks, i64)[word & 1] = staged[word]


@outlined
def _fill_marks(warp: Any, first: int, columns: int, mark: int) -> None:
    for byte in range(columns * COLUMN_BYTES if _to_marks(warp) else 0):
        at(first + _to_marks(warp), u8)[byte] = mark


@watcher("site", "address", "count", "frees", "needs_peer")
def watch_allocation(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Runs after an allocation, whose cells are undefined. Or before a `dealloc`, which counts as a write to them."""
    columns, monitor = i64(at(registers + op.count, u32)[0]), monitor_of(warp.watched)
    first = cells(warp, i64(0), warp.rank, i64(at(registers + op.address, u32)[0]), i64(ALL_ROWS), max(columns, 1))
    monitor.lane = 0
    if first and op.frees:
        sync_warp(warp)
        _tell(warp, first, i64(ALL_ROWS), columns, i64(m.WRITE | m.UNSEEN), i64(op.site))
    elif first:
        _fill_marks(warp, first, columns, i64(m.NEVER_WRITTEN))
    if op.needs_peer and warp.rank ^ 1 < record(warp.cluster, s.CLUSTER).block_count:
        event(warp.watched, m.NEEDS_BLOCK, warp.rank ^ 1, op.site, 0, 0)
    return status(warp)


@outlined
def _finish(warp: Any, unfinished: Any, stores: int) -> None:
    """Ends the warp's stores if `stores` is 1, and its loads if that is 0."""
    kept, start, monitor_of(warp.watched).lane = 0, record(warp.cluster, s.CLUSTER).tensor_memory, 0
    for index in range(warp.unfinished):
        entry = unfinished[index]
        if entry & 1 == stores:
            how = m.UNSEEN | (m.WRITE | m.SETTLES if stores else m.COMPLETES)
            _tell(warp, start + (entry >> 33), entry >> 1 & 63, entry >> 7 & 1023, how, entry >> 17 & 0xFFFF)
        else:
            unfinished[kept], kept = entry, kept + 1
    warp.unfinished = kept


@watcher("site", "stores", "unfinished")
def watch_cells(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports the start of the load or store that comes next, and adds it to the list in the register `unfinished`."""
    main, unfinished = record(next_op(address_of(op)), _MOVE), at(registers + op.unfinished, i64)
    first, to_marks, site, stores = (
        accessed_cells(warp, main, registers, mask),
        _to_marks(warp),
        i64(op.site),
        i64(op.stores),
    )
    if not first:
        return OK
    sync_warp(warp)
    for kind in range(2 if warp.unfinished + 2 > _MOST_UNFINISHED else 0):
        _finish(warp, unfinished, kind)
    if to_marks and stores:
        move_words(main, registers + warp.shadow, first + to_marks, True)
    monitor_of(warp.watched).lane = 0
    for part in range(2 if main.second else 1):
        start, rows, columns = first + part * main.second * COLUMN_BYTES, i64(main.rows), i64(main.columns)
        _tell(warp, start, rows, columns, i64(m.WRITE | m.LINGERS if stores else m.PENDING), site)
        offset = start - record(warp.cluster, s.CLUSTER).tensor_memory
        unfinished[warp.unfinished] = offset << 33 | site << 17 | columns << 7 | rows << 1 | stores
        warp.unfinished += to_marks != 0
    if to_marks and warp.tainted and not stores:
        move_words(main, registers + warp.shadow, first + to_marks, False)
    return status(warp)


@watcher("stores", "unfinished", "is_wait")
def finish_cells(warp: Any, op: Any, registers: int, mask: int) -> int:
    """For a wait; or for the use of a loaded register, which is as good as a wait for the loads."""
    if warp.unfinished:
        _finish(warp, at(registers + op.unfinished, i64), i64(op.stores))
    if op.is_wait:
        sync_warp(warp)
    return status(warp)


@watcher("begins", "commits")
def act_as_cores(warp: Any, op: Any, registers: int, mask: int) -> int:
    """From when this `begins` to when it ends, the warp follows its own products and copies, which run in order."""
    watched = record(warp.watched, m.WATCHED_WARP)
    times = known(watched.clock)
    if op.begins:
        watched.own_view, times[watched.group] = times[watched.group], max(times[watched.group], watched.committed + 1)
    else:
        times[watched.group] = watched.own_view
    if op.commits and not op.begins:
        event(warp.watched, m.COMMIT_GROUP, 0, 0, 0, 0)
    return status(warp)


@watcher("site")
def watch_copy_to_cells(warp: Any, op: Any, registers: int, mask: int) -> int:
    main, line_marks, site = record(next_op(address_of(op)), _COPY), scratch(QUARTER, u8), i64(op.site)
    matrix, to_marks = record(address_of(scratch(8, i64)), DESCRIBED), _to_marks(warp)
    lane = monitor_of(warp.watched).lane = count_trailing_zeros(mask)
    for index in range(main.blocks):
        target = copied_cells(warp, main, registers, lane, index, matrix)
        if not target:
            return OK
        for quarter in range(4):
            first, how = i64(table(main, main.first_lines)[quarter]), m.ONE_LANE | (0 if main.pieces == 2 else m.RAGGED)
            how |= m.UNSEEN if first < QUARTER * quarter else 0
            watch_shared_operand(warp, line_marks, matrix, first, i64(QUARTER), how, site)
            for i in range(4 * main.pieces * QUARTER if to_marks else 0):
                column = at(target + to_marks + i // QUARTER * COLUMN_BYTES, u32)
                column[QUARTER * quarter + i % QUARTER] = line_marks[i % QUARTER] * 0x01010101
        _tell(warp, target, i64(ALL_ROWS), 4 * i64(main.pieces), i64(m.WRITE | _BY_CORES), site)
    return status(warp)


@outlined
def _mark_scaled(warp: Any, line_marks: Any, start: int, first: int, lines: int, count: int) -> None:
    """Gives each line the marks of its `count` scales."""
    for line in range(lines if count and _to_marks(warp) else 0):
        marks = at(products.scale_of(start, first + line) + _to_marks(warp), u8)
        line_marks[line] = max(line_marks[line], highest(marks, count))


@outlined
def _watch_strip(warp: Any, d: int, a: Any, b: Any, columns: int, accumulates: bool, site: int) -> None:
    """Marks a strip of D from its old sums and from the marks of A's rows and B's columns, and reports its write."""
    marks, old = d + _to_marks(warp), 0
    for n in range(columns if accumulates and marks != d else 0):
        for word in range(ROWS // 2):
            old |= at(marks + n * COLUMN_BYTES, i64)[word]
    if old:  # This read gives an origin to cells that nothing has written.
        _tell(warp, d, i64(ROWS), columns, i64(m.PEEK | m.UNSEEN | _BY_CORES), site)
    for n in range(columns if marks != d and (warp.tainted or not accumulates) else 0):
        column = at(marks + n * COLUMN_BYTES, u32)
        for row in range(ROWS):
            column[row] = max(a[row], b[n], column[row] & 255 if accumulates else 0) * 0x01010101
    _tell(warp, d, i64(ROWS), columns, i64(m.WRITE | _BY_CORES), site)


@outlined
def _watch_part(warp: Any, op: Any, registers: int, lane: int, part: int, size: int, site: int) -> None:
    product, a, b = record(registers + op.decoded, products.PRODUCT), scratch(ROWS, u8), scratch(256, u8)
    left, right = record(address_of(scratch(8, i64)), DESCRIBED), record(address_of(scratch(8, i64)), DESCRIBED)
    columns, scales, again = product.columns, product.scales, m.UNSEEN if part >> 1 else 0
    a_scales = products.scale_cells(warp, op, registers, lane, part, False) if scales else 0
    b_scales = products.scale_cells(warp, op, registers, lane, part, True) if a_scales else 0
    if (scales and not b_scales) or not products.describe_operands(warp, op, registers, lane, part, left, right, size):
        return
    watch_shared_operand(warp, b, right, i64(0), columns, m.ONE_LANE | (m.UNSEEN if part & 1 else 0), site)
    for of_b in range(2 if scales else 0):
        count = products.scale_columns(op, product, of_b != 0)
        _tell(warp, b_scales if of_b else a_scales, i64(ALL_ROWS), count, _BY_CORES | again, site)
    _mark_scaled(warp, b, b_scales + product.b_scale_byte, (part >> 1) * columns, columns, scales)
    for first in range(0, product.rows, ROWS):
        d = products.d_cells(warp, op, registers, lane, part, first)
        held = products.a_cells(warp, op, registers, lane, part, first) if d and not op.a_descriptor else 0
        if not d or not (held or op.a_descriptor):
            return
        if held:
            _tell(warp, held, i64(ROWS), i64(8), _BY_CORES | again, site)
            for row in range(ROWS):
                a[row] = 0
                for column in range(8 if _to_marks(warp) else 0):
                    a[row] = max(a[row], highest(at(held + _to_marks(warp) + column * COLUMN_BYTES + 4 * row, u8), 4))
        else:
            watch_shared_operand(warp, a, left, first, i64(ROWS), m.ONE_LANE | again, site)
        _mark_scaled(warp, a, a_scales + product.a_scale_byte, first, i64(ROWS), scales)
        _watch_strip(warp, d, a, b, columns, at(registers + op.accumulates, u8)[lane] != 0, site)


@watcher("site", "size")
def watch_product(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports the `tcgen05.mma` that comes next, whose elements have `size` bytes."""
    main, monitor = record(next_op(address_of(op)), _MULTIPLY), monitor_of(warp.watched)
    if member(warp, main.blocks, 1) >= record(warp.cluster, s.CLUSTER).block_count:
        return OK
    while mask:
        lane = monitor.lane = count_trailing_zeros(mask)
        mask &= mask - 1
        if monitor.counters:
            count_product(monitor, op.site, record(registers + main.decoded, products.PRODUCT).multiply_adds)
        for part in range(main.blocks * main.blocks):
            _watch_part(warp, main, registers, lane, part, i64(op.size), i64(op.site))
    return status(warp)
