"""Cluster launch control, by which a running cluster takes over the work of one that has not started."""

from workbench.core.dtypes import I32, U32, U64
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.floats import comparison
from workbench.emulator.ptx.emitter import Emitter
from workbench.emulator.ptx.instructions.registry import instruction
from workbench.emulator.ptx.instructions.synchronisation import emit_arrival
from workbench.emulator.ptx.syntax import Name
from workbench.emulator.ptx.vm import control, memory
from workbench.emulator.ptx.vm import state as s


@instruction("clusterlaunchcontrol.try_cancel")
def try_cancel(op: Emitter) -> None:
    """The response is sent as by `st.async`."""
    op.ignore("async", "shared::cta", "mbarrier::complete_tx::bytes", "b128")
    to_all, places = op.flag("multicast::cluster::all"), [*map(op.wide_address, op.operands(2))]
    op.builder.features.add("peers")
    response = [op.temporary(U32) for _ in range(4)]
    op.emit(control.cancel_cluster(), response=response)
    for rank in range(op.builder.architecture.largest_cluster) if to_all else [Name("%cluster_ctarank")]:
        with op.only_if(comparison("lt", U32), rank, Name("%cluster_nctarank")):
            wide_rank = op.value(integers.resize(U64, U32), rank)
            (to, offset), (mbarrier, mbarrier_offset) = (
                (op.value(integers.bit_field("bfi", U64), wide_rank, base, s.RANK_SHIFT, 8), displacement)
                for base, displacement in places
            )
            facts = op.locate_at(to, U64, offset, s.IN_CLUSTER, 16, write=True) | {"completion": "mbarrier"}
            op.emit(memory.store(U32, U32, 4), facts, values=response)
            facts = op.locate_at(mbarrier, U64, mbarrier_offset, s.IN_CLUSTER, 8, write=True)
            emit_arrival(op, facts | {"order": "release", "scope": "cluster"}, size=16, sign=-1)


@instruction("clusterlaunchcontrol.query_cancel")
def query_cancel(op: Emitter) -> None:
    question = op.choice(("is_canceled", "get_first_ctaid", *(f"get_first_ctaid::{axis}" for axis in "xyz")))
    op.ignore("pred", "v4", "b32", "b128")
    d, response = op.operands(2)
    words = [op.value(integers.extraction(U32, U64, part), half) for half in op.halves(response) for part in range(2)]
    if question == "is_canceled":
        return op.apply(comparison("ne", I32), d, words[3], 0)
    answers = [words["xyz".index(question[-1])]] if "::" in question else words
    for item, word in zip(op.items(d, len(answers)), answers, strict=True):
        op.apply(integers.arithmetic("mov", I32), item, word)
    return None
