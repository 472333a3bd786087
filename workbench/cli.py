"""The `workbench` command."""

import argparse
import datetime
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rich.console import Console

from workbench.bench.calibration import calibrate
from workbench.bench.run import SUITES, bench
from workbench.core.errors import Unavailable
from workbench.dropin.programs.command import SOURCE_SUFFIXES
from workbench.dropin.programs.program import run_program
from workbench.dropin.script import run_script
from workbench.dropin.settings import settings_for
from workbench.lab import copy_notebooks, lab_command


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description="Explore, test and time GPU kernels.")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="run a Python script, or build and run a CUDA program, on an emulated GPU")
    run.add_argument("--target", help="the GPU to emulate (default: H100)")
    run.add_argument("--survey", action="store_true", default=None, help="go on after faults, and list each at the end")
    run.add_argument("--all-configs", action="store_true", default=None, help="check every autotuned configuration")
    run.add_argument("words", nargs=argparse.REMAINDER, help="script.py [ARGS], or a.cu [b.cu ... OPTIONS] [-- ARGS]")

    verify = commands.add_parser("verify", help="property-test every kernel on every backend that this machine has")
    verify.add_argument("--examples", type=_positive, default=200, help="distinct cases per operation (default: 200)")
    verify.add_argument("--seed", type=int, default=0, help="draws other cases (default: 0)")
    jobs = min(os.cpu_count() or 1, 8)
    verify.add_argument("--jobs", type=_positive, default=jobs, help=f"processes (default: {jobs})")

    timed = commands.add_parser("bench", help="time the kernels beside their peers and the hardware's floor")
    timed.add_argument("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)} (default: all that can run)")
    timed.add_argument("--output", type=Path, help="where to save the results (default: bench-<time>.json)")
    timed.add_argument("--seed", type=int, default=0, help="draws other shapes (default: 0)")
    timed.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")

    card = commands.add_parser("calibrate", help="measure this machine's GPU, for estimates of kernels' times on it")
    card.add_argument("--output", type=Path, default=Path("card.json"), help="where to save it (default: card.json)")

    lab = commands.add_parser("lab", help="open JupyterLab on a copy of the notebooks; other options go to JupyterLab")
    folder = Path("workbench-notebooks")
    lab.add_argument("--folder", type=Path, default=folder, help=f"where your copies are kept (default: {folder})")
    return parser


def _lab(parser: argparse.ArgumentParser, folder: Path, options: Sequence[str]) -> NoReturn:
    try:
        command, copied = lab_command(folder, options), copy_notebooks(folder)
    except Unavailable as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"cannot copy the notebooks to {folder} ({error}); name another with --folder")
    print(f"Your notebooks are in {folder}; {len(copied)} are new. Delete one to get a fresh copy.", flush=True)
    os.execv(command[0], command)  # so that Ctrl-C reaches JupyterLab alone


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if not args.words:
        parser.error("name a Python script or a CUDA file to run")
    if not (file := Path(args.words[0])).is_file():
        parser.error(f"there is no file {file}")
    try:
        settings = settings_for(
            file.resolve().parent, target=args.target, survey=args.survey, all_configs=args.all_configs
        )
    except ValueError as error:
        parser.error(str(error))
    if file.suffix in SOURCE_SUFFIXES:
        return run_program(args.words, settings)
    return run_script(file, args.words[1:], settings)


def _writable(parser: argparse.ArgumentParser, output: Path) -> Path:
    if output.is_dir() or not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        parser.error(f"cannot write the results to {output}; name a file in a writable folder with --output")
    return output


def _calibrate(parser: argparse.ArgumentParser, output: Path) -> int:
    try:
        calibrate().save(output)
    except Unavailable as error:
        parser.error(str(error))
    print(f"{output.read_text('utf-8')}To estimate for this card, pass target=wb.Card.load({str(output)!r}).")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, options = parser.parse_known_args(argv)
    if args.command == "lab":
        _lab(parser, args.folder, options)
    if options:
        parser.error(f"unrecognized arguments: {' '.join(options)}")
    if args.command == "run":
        return _run(parser, args)
    if args.command == "calibrate":
        return _calibrate(parser, _writable(parser, args.output))
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 140  # a log file has no width of its own
    if args.command == "verify":
        from workbench.testing.verify import verify

        return 0 if verify(args.examples, args.seed, args.jobs, console) else 1
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    output = _writable(parser, args.output or Path(f"bench-{datetime.datetime.now():%Y%m%d-%H%M%S}.json"))
    return 0 if bench(args.suites, output, console, seed=args.seed, with_compile=not args.no_compile) else 1
