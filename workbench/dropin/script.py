"""`workbench run script.py`."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from workbench.core.errors import KernelFault
from workbench.dropin.install import install
from workbench.dropin.settings import Settings


def run_script(script: Path, arguments: Sequence[str], settings: Settings) -> int:
    """Returns the script's exit status, or 1 if that is 0 but a kernel had a fault, even one that the script caught."""
    ledger, status = install(settings), 0
    sys.argv, sys.path[0] = [str(script), *arguments], str(script.resolve().parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except KernelFault as fault:
        if fault not in ledger.raised:
            traceback.print_exc()
        status = 1
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
        status = stop.code or 0 if isinstance(stop.code, int | None) else 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        status = 1
    findings = ledger.findings
    for report in [*findings.fault_reports(), *[findings.totals()] * bool(findings.faults or findings.untried)]:
        print(f"workbench: {report}", file=sys.stderr)
    return status or findings.has_faults
