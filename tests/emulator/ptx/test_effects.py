"""Every micro-op names its operands and states its effects, and lowering keeps what the instruction says."""

import ast
import itertools
from pathlib import Path
from typing import get_args

import pytest

from tests.corpus import FOLDER, NAMES
from tests.ptx_harness import HEADER
from workbench.core.targets import H100
from workbench.emulator.device import get_device
from workbench.emulator.ptx import vm, watchers
from workbench.emulator.ptx.lowering import lower
from workbench.emulator.ptx.parser import parse
from workbench.emulator.ptx.vm import effects, handlers
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.timing import watchers as timing_watchers

REGISTERS = ".reg .b32 r, t, u; .reg .b64 d; .reg .pred p; .reg .f32 f;"
TERMS = {
    "action": effects.Action,
    "pipe": effects.Pipe,
    "order": effects.Order,
    "scope": effects.Scope,
    "proxy": effects.Proxy,
    "completion": effects.Completion,
}


def lowered(text, entry):
    return lower(get_device().load(parse(text)), entry, H100.architecture)


def micro_op(instruction):
    """The instruction's last micro-op, and the slots of the registers by name."""
    written = "mov.b32 r, 0; mov.b32 t, 0; mov.b32 u, 0; mov.b64 d, 0; mov.pred p, 0;"
    program = lowered(f"{HEADER}.visible .entry k() {{ {REGISTERS} {written}\n{instruction}; }}", "k")
    last = [op for op in program.micro_ops.values() if not op.instruction.implicit][-1]
    return last, {result.name: result.slot for result in program.details().results}


def test_a_handler_cannot_be_declared_without_effects():
    with pytest.raises(TypeError, match="effects"):
        handlers.handler(d="result")


def test_every_function_with_a_handlers_signature_is_declared():
    bodies = set()
    paths = [path for package in (vm, watchers) for path in Path(package.__file__).parent.glob("*.py")]
    for path in (*paths, Path(timing_watchers.__file__)):
        for function in ast.parse(path.read_text("utf-8")).body:
            if isinstance(function, ast.FunctionDef) and not function.name.startswith(("_", "handler")):
                is_body = [argument.arg for argument in function.args.args] == ["warp", "op", "registers", "mask"]
                bodies |= {function.name} if is_body or ast.unparse(function.returns) == "Body" else set()
    assert bodies == set(handlers.DECLARED)


@pytest.mark.parametrize("name", sorted(handlers.DECLARED))
def test_operands_have_known_roles_and_lie_where_the_scheduler_reads_them(name):
    operands = handlers.DECLARED[name]
    assert set(operands.roles) <= set(get_args(effects.Role))
    assert {"members", "target"}.isdisjoint(operands.make._fields[1:])


@pytest.mark.parametrize("name", NAMES)
def test_the_micro_ops_of_real_kernels_state_their_effects(name):
    text = (FOLDER / name / "kernel.ptx").read_text("utf-8")
    program = lowered(text, parse(text).entries[0])
    ops = list(program.micro_ops.values())
    for op in ops:
        for field, terms in TERMS.items():
            assert getattr(op.effects, field) in (*get_args(terms), *[None] * (field == "scope"))
    for locate, access in itertools.pairwise(ops):
        if locate.effects.action == "locate" and access.effects.action != "wait":
            assert access.effects.reads or access.effects.writes
            assert (access.effects.space, access.effects.size) == (locate.handler.variant[0], locate.operands.size)
    for result in program.details().results:
        own = [op for op in ops if op.instruction is result.instruction]
        assert not own or any(result.slot in op.writes for op in own), result


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("ld.global.u32 r, [d]", {"action": "load", "reads": True, "writes": False, "order": "weak", "size": 4}),
        ("ld.global.nc.u32 r, [d]", {"proxy": "non-coherent", "space": s.IN_GLOBAL}),
        ("ld.acquire.sys.u32 r, [d]", {"order": "acquire", "scope": "sys", "space": s.GENERIC}),
        ("ld.const.u32 r, [d]", {"pipe": "constant"}),
        ("st.release.cluster.shared.u32 [t], r", {"order": "release", "scope": "cluster", "space": s.IN_SHARED}),
        ("atom.global.add.u32 r, [d], t", {"order": "relaxed", "scope": "gpu", "operation": "add"}),
        ("atom.acq_rel.cta.global.add.u32 r, [d], t", {"order": "acq_rel", "scope": "cta"}),
        ("membar.gl", {"action": "fence", "order": "sc", "scope": "gpu", "proxy": "generic"}),
        ("fence.proxy.async.shared::cta", {"action": "fence", "proxy": "async", "space": s.IN_SHARED}),
        ("fence.mbarrier_init.release.cluster", {"action": "mbarrier_init_fence", "scope": "cluster"}),
        ("barrier.cluster.arrive.relaxed", {"order": "relaxed", "scope": "cluster"}),
        ("mbarrier.arrive.shared.b64 d, [t]", {"order": "release", "scope": "cta"}),
        ("mbarrier.try_wait.relaxed.cluster.shared.b64 p, [t], d", {"order": "relaxed", "scope": "cluster"}),
        ("cp.async.ca.shared.global [t], [d], 4", {"completion": "cp.async group", "proxy": "generic"}),
        (
            "cp.async.bulk.global.shared::cta.bulk_group [d], [t], 16",
            {"completion": "bulk group", "proxy": "async", "space": s.IN_GLOBAL, "source_space": s.IN_SHARED},
        ),
        ("cp.async.bulk.wait_group.read 0", {"action": "wait", "completion": "bulk group read"}),
        ("wgmma.commit_group.sync.aligned", {"action": "commit", "completion": "wgmma group"}),
        ("add.u32 r, t, u", {"pipe": "integer"}),
        ("add.f32 f, r, t", {"pipe": "float"}),
        ("add.f64 d, d, d", {"pipe": "fp64"}),
        ("ex2.approx.f32 f, f", {"pipe": "special"}),
    ],
)
def test_lowering_keeps_what_an_instruction_says(instruction, expected):
    stated = micro_op(instruction)[0].effects._asdict()
    assert {field: stated[field] for field in expected} == expected


@pytest.mark.parametrize(
    ("instruction", "reads", "writes"),
    [
        ("add.u32 r, t, u", "tu", "r"),
        ("st.global.v2.u32 [d], {r, t}", "rt", ""),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {r, t}, [u]", "", "rt"),
        ("stmatrix.sync.aligned.m8n8.x2.shared.b16 [u], {r, t}", "rt", ""),
        ("cp.async.bulk.global.shared::cta.bulk_group [d], [d], u", "du", ""),
    ],
)
def test_the_roles_of_operands_give_the_registers_read_and_written(instruction, reads, writes):
    op, slots = micro_op(instruction)
    assert (set(op.reads), set(op.writes)) == ({slots[x] for x in reads}, {slots[x] for x in writes})
