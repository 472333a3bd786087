"""Generates small programs that hand a cell from thread to thread, rightly or with a step missing or weakened.

A program is a list of steps, which `programs.cu` interprets. Each wait comes after its signal in the list, so no
program hangs, and its order of events does not depend on the schedule.
"""

import enum
import functools
import random
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

import workbench as wb

_TEXT = Path(__file__).with_suffix(".cu").read_text("utf-8")
Op = enum.IntEnum("Op", re.findall(r"\w+", re.search(r"enum Op \{(.*?)\}", _TEXT, re.DOTALL)[1]), start=0)
FENCES = (Op.FENCE_BLOCK, Op.FENCE_CLUSTER, Op.FENCE_GPU)
# Actors are numbered so that each of these groups is an aligned range.
THREAD, WARP, BLOCK, CLUSTER, GPU = 1, 2, 4, 8, 16
BARRIERS = {Op.SYNC_WARP: WARP, Op.SYNC_BLOCK: BLOCK, Op.SYNC_CLUSTER: CLUSTER, Op.SYNC_RELAXED: CLUSTER}
_MOST_STEPS = 32


class Step(NamedTuple):
    op: Op
    actors: range
    block: int = -1  # that owns the cell or the mbarrier; -1 for global memory
    number: int = 0  # of the cell, the flag or the mbarrier


def group_of(actor, size):
    return range(actor // size * size, (actor // size + 1) * size)


class _Writer:
    def __init__(self, seed):
        self.random, self.steps = random.Random(seed), []

    def add(self, op, actor, block=-1, number=0):
        self.steps.append(Step(op, group_of(actor, BARRIERS.get(op, THREAD)), block, number))

    def neighbour(self, actor, sizes):
        return self.random.choice(group_of(actor, self.random.choice(sizes)))

    def perhaps(self, ops, actor):
        """Adds one of these steps or none, now and then for the wrong thread."""
        if self.random.random() < 0.85:
            self.add(self.random.choice(ops), self.neighbour(actor, [THREAD] * 8 + [WARP, BLOCK]))

    def hand_over(self, giver, taker):
        choose, kind = self.random.choice, self.random.choice(["barrier", "mbarrier", "flag", "flag"])
        if kind == "flag" or giver // CLUSTER != taker // CLUSTER:
            flag, fences = len(self.steps), (*FENCES, Op.FENCE_GPU, Op.FENCE_GPU)
            if (store := choose([Op.SET, Op.SET_RELEASE])) == Op.SET:
                self.perhaps(fences, giver)
                flag = len(self.steps)
            self.add(store, self.neighbour(giver, [THREAD] * 6 + [WARP]), number=flag)
            self.add(
                load := choose([Op.POLL, Op.POLL_ACQUIRE]), self.neighbour(taker, [THREAD] * 6 + [WARP]), number=flag
            )
            if load == Op.POLL:
                self.perhaps(fences, taker)
        elif kind == "mbarrier":
            gate = {"block": taker // BLOCK, "number": len(self.steps)}
            self.add(
                choose([Op.ARRIVE, Op.ARRIVE_AT_BLOCK_SCOPE]), self.neighbour(giver, [THREAD] * 3 + [WARP]), **gate
            )
            self.add(Op.AWAIT, self.neighbour(taker, [THREAD] * 3 + [WARP]), **gate)
        else:
            self.perhaps([op for op, size in BARRIERS.items() if taker in group_of(giver, 2 * size)], giver)

    def access(self, actor, block, *, may_read):
        may_copy = block in (-1, actor // BLOCK)
        ops = (
            [Op.STORE] * 2 + [Op.LOAD, *[Op.COPY_OUT] * may_copy] * may_read + [Op.COPY_IN] * (block == actor // BLOCK)
        )
        if (op := self.random.choice(ops)) in (Op.COPY_IN, Op.COPY_OUT) and self.random.random() < 0.4:
            self.perhaps([Op.FENCE_PROXY], actor)
        self.add(op, actor, block)
        if self.random.random() < 0.3:
            self.add(Op.FENCE_PROXY, actor)
        return op


def generate(seed):
    writer = _Writer(seed)
    actor = writer.random.randrange(GPU)
    block, reads = writer.random.choice([-1, actor // BLOCK]), 0
    for turn in range(writer.random.choice([2, 2, 3])):
        for _ in range(writer.random.choice([1, 1, 2]) if turn else 0):
            taker = writer.neighbour(actor, [WARP, BLOCK, CLUSTER, CLUSTER if block >= 0 else GPU])
            writer.hand_over(actor, taker)
            actor = taker
        # The sanitizer remembers two reads of a cell.
        reads += writer.access(actor, block, may_read=reads < 2) in (Op.LOAD, Op.COPY_OUT)
    assert len(writer.steps) <= _MOST_STEPS
    return writer.steps


@functools.cache
def _interpreter():
    return wb.Kernel.from_cuda(_TEXT)


def has_reported_race(steps, check, seed):
    words = np.array([(op, sum(1 << x for x in actors), *rest) for op, actors, *rest in steps], "i4")
    cells, outbox, flags = (
        np.zeros(8, "i4"),
        -np.arange(1, 1 + 8 * _MOST_STEPS, dtype="i4"),
        np.zeros(_MOST_STEPS, "i4"),
    )
    try:
        _interpreter().launch(4, 64, words, len(steps), cells, outbox, flags, cluster=2, check=check, seed=seed)
    except wb.KernelFault as fault:
        if fault.kind != "race":
            raise
        return True
    return False
