"""Runs the notebooks, each against a time limit. With --refresh, it saves their outputs."""

import argparse
import base64
import io
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"
COMPILING = "workbench: compiling"
SECONDS = 60


def run(path):
    """The notebook with new outputs, the time that it took, and whether the emulator's caches were warm."""
    notebook, start = nbformat.read(path, 4), time.monotonic()
    client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    with tempfile.TemporaryDirectory() as sockets:  # in place of ports
        client.km = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        client.execute(cleanup_kc=True, cwd=path.parent, env=os.environ | {"PYTHONPATH": str(ROOT)})
    warm = not any(COMPILING in output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    return notebook, time.monotonic() - start, warm


def compact(png):
    """With a palette, a figure takes a third of the bytes."""
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.quantize(256, dither=Image.Dither.NONE).save(out := io.BytesIO(), "png", optimize=True)
    return out.getvalue()


def save(notebook, path):
    """Widgets need a live kernel, so their still pictures stay in their place."""

    def compacted(text):
        return base64.b64encode(compact(base64.b64decode(text))).decode()

    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for data in (output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])):
        data.pop(WIDGET, None)
        if "image/png" in data:
            data["image/png"] = compacted(data["image/png"])
        if "text/html" in data:
            data["text/html"] = re.sub(r'(?<=base64,)[^"]+', lambda found: compacted(found[0]), data["text/html"])
    nbformat.write(notebook, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=NOTEBOOKS)
    parser.add_argument("--refresh", action="store_true")
    args, slow = parser.parse_args(), []
    for path in args.paths:
        notebook, seconds, warm = run(path)
        if not warm and (args.refresh or seconds > SECONDS):
            notebook, seconds, _ = run(path)
        print(f"{path.name}: {seconds:.1f} s", flush=True)
        slow += [path.name] * (seconds > SECONDS)
        if args.refresh:
            save(notebook, path)
    if slow:
        sys.exit(f"Over {SECONDS} s with a warm cache: {', '.join(slow)}")


if __name__ == "__main__":
    main()
