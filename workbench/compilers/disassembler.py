"""A cubin's machine code as text, through nvdisasm. Each instruction has its encoding and its line in the PTX."""

import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from workbench.compilers.headers import in_package
from workbench.core.cache import entry_for, read_entry, write_entry
from workbench.core.errors import Unavailable

_OPTIONS = ("--print-code", "--print-line-info-ptx", "--print-instruction-encoding")


@functools.cache
def _nvdisasm() -> str:
    wheels = map(str, in_package("nvidia", "cu13/bin"))
    if not (path := shutil.which("nvdisasm", path=os.pathsep.join([*wheels, *os.get_exec_path()]))):
        raise Unavailable("nvdisasm is missing. On Linux or Windows: pip install nvidia-cuda-nvdisasm")
    return path


def disassemble(cubin: bytes) -> str:
    entry = entry_for((hashlib.sha256(cubin).hexdigest(), _OPTIONS))
    if members := read_entry(entry, "listing"):
        return members[0].decode()
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
        done = subprocess.run([_nvdisasm(), *_OPTIONS, file], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Unavailable(f"nvdisasm cannot read this kernel's cubin: {done.stderr.strip()}")
    write_entry(entry, {"listing": done.stdout})
    return done.stdout
