"""Runs the notebooks against a time limit, and then each change that they suggest. --refresh saves their outputs."""

import argparse
import base64
import importlib.util
import io
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
LIVE = {"application/vnd.jupyter.widget-view+json", "application/javascript"}
SUGGESTION = re.compile(
    r"Under \*(?P<heading>[^*]+)\*, change `(?P<old>[^`]+)` to `(?P<new>[^`]+)`"
    r"(, and run (that section|(?P<onwards>from there on))(, to see `(?P<expected>[^`]+)`)?)?\."
)
SECONDS = 60


class Suggestion(NamedTuple):
    words: str
    cells: list  # to run, with the change made
    expected: str  # in their outputs


def suggestions(notebook):
    """Each "Try", and each answer to an exercise. It must name a section in which one place has the old text."""
    cells = notebook.cells
    starts = [at for at, cell in enumerate(cells) if cell.cell_type == "markdown" and "## " in cell.source]
    for found in SUGGESTION.finditer(" ".join(x.source for x in cells if x.cell_type == "markdown").replace("\n", " ")):
        (start,) = (at for at in starts if f"## {found['heading']}\n" in cells[at].source + "\n")
        stop = min([at for at in starts if at > start], default=None)
        section, below = (
            [x.source for x in part if x.cell_type == "code"] for part in (cells[start:stop], cells[start:])
        )
        assert "".join(section).count(found["old"]) == 1, f"the old text is not in one place: {found[0]}"
        sources = [x.replace(found["old"], found["new"]) for x in section] + below[len(section) :] * bool(
            found["onwards"]
        )
        expected = found["expected"] or "Passed" * ("viz.judge(" in section[-1])
        yield Suggestion(found[0], [nbformat.v4.new_code_cell(source) for source in sources], expected)


def run(path):
    """The notebook with new outputs, and the time that it took."""
    notebook = nbformat.read(path, 4)
    count, suggested = len(notebook.cells), list(suggestions(notebook))
    start, ends = time.monotonic(), []
    for each in suggested:
        for cell in each.cells:
            cell.metadata.tags = ["raises-exception"] * each.expected.endswith("Fault")
        notebook.cells += each.cells
    client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    client.on_cell_executed = lambda cell_index, **_: ends.extend([time.monotonic()] * (cell_index < count))
    with tempfile.TemporaryDirectory() as sockets:  # in place of ports
        client.km = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        client.execute(cleanup_kc=True, cwd=path.parent, env=os.environ | {"PYTHONPATH": str(ROOT)})
    for each in suggested:
        assert each.expected in json.dumps([cell.outputs for cell in each.cells]), f"no {each.expected}: {each.words}"
    del notebook.cells[count:]
    return notebook, ends[-1] - start


def compact(png):
    """With a palette, a figure takes a third of the bytes."""
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.quantize(256, dither=Image.Dither.NONE).save(out := io.BytesIO(), "png", optimize=True)
    return out.getvalue()


def save(notebook, path):
    """Controls need a live kernel and hovering a trusted notebook, so both are left out. So is the folder's path."""
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [output for output in cell.outputs if not LIVE & output.get("data", {}).keys()]
        cell.outputs = [output for output in cell.outputs if output.get("data") != {"text/plain": ""}]  # progress
        for data in (output.data for output in cell.outputs if "image/png" in output.get("data", {})):
            data["image/png"] = base64.b64encode(compact(base64.b64decode(data["image/png"]))).decode()
    path.write_text(nbformat.writes(notebook).replace(f"{path.resolve().parent}/", "") + "\n", "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=NOTEBOOKS)
    parser.add_argument("--refresh", action="store_true")
    args, slow = parser.parse_args(), []
    for path in args.paths:
        needed = re.findall(r'"import (torch|triton)\\n"', path.read_text("utf-8"))
        if missing := [name for name in needed if not importlib.util.find_spec(name)]:
            print(f"{path.name}: skipped, since it needs {' and '.join(missing)}", flush=True)
            continue
        notebook, seconds = run(path)
        if args.refresh or seconds > SECONDS:  # The first run may have had to compile.
            notebook, seconds = run(path)
        print(f"{path.name}: {seconds:.1f} s", flush=True)
        slow += [path.name] * (seconds > SECONDS)
        if args.refresh:
            save(notebook, path)
    if slow:
        sys.exit(f"Over {SECONDS} s with a warm cache: {', '.join(slow)}")


if __name__ == "__main__":
    main()
