"""Seeded mutations of valid PTX. For a longer run: python -m tests.emulator.ptx.test_fuzz FIRST STOP [CASE...]"""

import collections
import faulthandler
import json
import random
import re
import subprocess
import sys
from types import SimpleNamespace

import workbench as wb
from tests.corpus import FOLDER, NAMES, Case
from tests.helpers import ROOT
from workbench.core.errors import CompileError
from workbench.core.targets import H100
from workbench.emulator.emulation import Emulation
from workbench.emulator.ptx.vm import handlers
from workbench.emulator.sanitizer.watch import Watch
from workbench.runtime.code import Code

TOKEN = re.compile(r"[%.]?[\w$]+(?:::\w+)*|\S")
OPERAND = re.compile(r"(?<=[ \t,])(?:\[[^]\n]*\]|\{[^}\n]*\}|[%\w$.-]+)(?=[,;])")
NUMBERS = [
    str(sign * (2**power - less))
    for power in (0, 1, 4, 10, 16, 24, 31, 32, 40, 63, 64)
    for less in (0, 1)
    for sign in (1, -1)
]
ODDITIES = re.findall(
    r"\S+",
    """_ {} () [] [0] {_,_} {{1}} (_) %r1|%p1 !%r1 !%p1 %r1+4 [%p1] [%rd1,{}] [%rd1,%r1] 1.5 1e999 0f7FC00000 1/0
    0d0000000000000001 %clock64 %tid.w %ctaid.z WARP_SZ é ² " /* \0 .v4 .v8 .pred .b8 .b128 .f64 .bf16x2 .reg""",
)


def mutate(text, other, rng):
    """One small change, which may borrow from the `other` text. Most keep the syntax, so as to reach the lowering."""

    def replace(pattern, choices):
        found = rng.choice(list(re.finditer(pattern, text)))
        return text[: found.start()] + rng.choice(choices) + text[found.end() :]

    line, modifier, opcode = r".+\n", r"\.[a-zA-Z][\w:]*", r"(?<=\t)[a-z][\w.:]+"
    pattern, choices = rng.choice(
        [
            (TOKEN, ["", *ODDITIES]),
            (TOKEN, TOKEN.findall(other)),
            (r"\b\d+\b", NUMBERS),
            (OPERAND, NUMBERS + ODDITIES),
            (OPERAND, OPERAND.findall(text)),
            (OPERAND, [*OPERAND.findall(text)[:9], "0, 0"]),
            (r",[^,;\n]*", [""]),
            (modifier, re.findall(modifier, other)),
            (modifier, [""]),
            (opcode, re.findall(opcode, other)),
            (r"(?<=%r)\d+", list("123456789")),
            (line, [""]),
            (line, re.findall(line, text)),
            (r"(?m)^", re.findall(line, other)),
        ]
    )
    return replace(pattern, choices) if re.search(pattern, text) else text


def try_mutant(case, text, launches):
    """How far it gets. Any error but those that a user should see is left to end the process."""
    try:
        kernel = wb.Kernel.from_ptx(text)
        ops = kernel._launcher.build("").code.program(Emulation(H100, Watch(check=launches))).micro_ops.values()
    except (CompileError, wb.Unavailable, wb.InvalidConfig):
        return "refused"
    except ValueError as error:
        if not re.search("The PTX has the entries|has NUL characters", str(error)):
            raise
        return "refused"
    if not launches or not all(op.handler.code.address for op in ops if op.handler.code):
        return "lowered"
    try:
        case.launch(kernel, budget=50_000)
    except wb.KernelFault:
        return "faulted"
    except (wb.Unavailable, wb.InvalidConfig):
        return "refused"
    except TypeError as error:
        if not re.match("parameter .* is |.* arguments, but", str(error)):
            raise
        return "refused"
    return "ran"


def fuzz(seeds, launched):
    """With no cases to launch, mutants of all of them are only lowered."""
    cases = {name: Case(name) for name in launched or NAMES}
    texts = {name: re.sub(r"//.*|\t\.loc\b.*\n", "", (FOLDER / name / "kernel.ptx").read_text()) for name in cases}
    for name in launched:
        assert try_mutant(cases[name], texts[name], True) in ("ran", "faulted")
    # Compiling would take all the time, so from here on new handlers are hollow, and their kernels are not launched.
    handlers.Callback = lambda *_: SimpleNamespace(address=0)
    Code.registers = lambda *_: 0  # As on a machine with no assembler, which would refuse many mutants before they run.
    for seed in seeds:
        print("seed", seed, file=sys.stderr)
        faulthandler.dump_traceback_later(120, exit=True)
        rng = random.Random(seed)
        name, other = rng.choices(list(cases), k=2)
        text = texts[name]
        for _ in range(rng.choice((1, 1, 2, 3))):
            text = mutate(text, texts[other], rng)
        yield try_mutant(cases[name], text, bool(launched))


def outcomes_in_a_process(count, *launched):
    command = [sys.executable, "-X", "faulthandler", "-m", __name__, "0", str(count), *launched]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[done.stderr.rfind("seed ") :]
    return json.loads(done.stdout.splitlines()[-1])


def test_mutants_are_lowered_or_refused_clearly():
    outcomes = outcomes_in_a_process(300)
    assert min(outcomes["lowered"], outcomes["refused"]) > 30


def test_mutants_that_run_cannot_hurt_the_host():
    outcomes = outcomes_in_a_process(300, "bulk_copy_reverse", "bug_cp_async_short_wait", "bug_no_syncwarp")
    assert min(outcomes["ran"], outcomes["faulted"]) > 5


if __name__ == "__main__":
    first, stop, *names = sys.argv[1:]
    print("\n" + json.dumps(collections.Counter(fuzz(range(int(first), int(stop)), names))))
