"""Installs the project into new environments, and uses each from outside the checkout.

It needs python3.11 and python3.13 on the PATH, and 10 GB of disk. Under root, the read-only install is used as
`nobody`, who must be able to run that Python. An install from git has what is committed.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from tests.helpers import DATA, ROOT
from tests.test_docs import python_of

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
UV = [sys.executable, "-m", "uv", "--no-config"]  # our own pins are not for users
COPY_NOTEBOOKS = "import pathlib, workbench.lab; workbench.lab.copy_notebooks(pathlib.Path())"
BESIDE_TORCH = """
import torch, cuda.core, workbench as wb
ones = torch.ones(8, 8, dtype=torch.bfloat16)
assert wb.matmul(ones, ones, backend="ptx").tolist() == [[8] * 8] * 8
headers = "torch/extension.h ATen/cuda/CUDAContext.h cublas_v2.h cudnn.h cufft.h curand.h nccl.h nvtx3/nvToolsExt.h"
source = "".join(f"#include <{header}>\\n" for header in headers.split())
wb.Kernel.from_cuda(source + "__global__ void twice(at::BFloat16* x) { *x *= 2; }").launch(1, 1, ones)
assert ones[0, 0] == 2
"""
WITHOUT_CUDA = """
import pathlib, numpy as np, pytest, workbench as wb
x, out = np.ones(16, "f4"), np.zeros(16, "f4")
wb.Kernel.from_ptx(pathlib.Path("kernel.ptx")).launch(1, 128, x, x, out, 16, None, None, count=True)
assert (out == 2).all()
for missing, call in {
    "NVRTC is missing": lambda: wb.powi(x, 2, backend="ptx"),
    "(?s)NVRTC is missing.*nvcc is not installed": lambda: wb.Kernel.from_cuda("__global__ void k() {}"),
    "cuda-bindings is not installed": lambda: wb.powi(x, 2, backend="gpu"),
    "`triton` extra": lambda: wb.Kernel.from_triton(None),
    "`numba-cuda` extra": lambda: wb.Kernel.from_numba(None),
}.items():
    pytest.raises(wb.Unavailable, call).match(missing)
"""


class Install(NamedTuple):
    python: str
    from_git: bool
    oldest: bool = False
    read_only: bool = False
    torch: bool = False
    cuda: bool = True
    numba_cuda: bool = True  # it holds NumPy back


INSTALLS = {
    "oldest": Install("3.11", from_git=False, oldest=True),
    "newest": Install("3.13", from_git=True, read_only=True, numba_cuda=False),
    "torch": Install("3.11", from_git=True, torch=True),
    "no-cuda": Install("3.13", from_git=False, oldest=True, cuda=False),
}


def run(*command, **options):
    return subprocess.run(command, check=True, **options)


def requirements(install):
    """What the project declares for this machine, or for macOS."""
    declared = map(Requirement, [*PROJECT["dependencies"], *(line for lines in EXTRAS.values() for line in lines)])
    machine = {} if install.cuda else {"sys_platform": "darwin"}
    return [each for each in declared if not each.marker or each.marker.evaluate(machine)]


def versions(python):
    listed = run(*UV, "pip", "list", "--format=json", "--python", python, stdout=subprocess.PIPE).stdout
    return {package["name"]: Version(package["version"]) for package in json.loads(listed)}


def set_up(install, folder):
    python = folder / "venv/bin/python"
    run(f"python{install.python}", "-m", "venv", folder / "venv")
    if install.from_git:
        commit = run("git", "rev-parse", "HEAD", cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout.strip()
        source = f"git+{ROOT.as_uri().replace('//', '//localhost', 1)}@{commit}"  # an older pip wants a host
    else:
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT, capture_output=True)
        source = next(folder.glob("*.whl")).as_uri()
    pip = [python, "-m", "pip", "install", "--quiet"]
    if install.oldest:
        lowest = ["--resolution=lowest-direct", "--only-binary=:all:", *map(str, requirements(install))]
        run(*UV, "pip", "install", "--quiet", "--python", python, *lowest)
        run(*pip, "--no-deps", source)
        run(*pip, "pytest")
    else:
        if install.torch:
            run(*pip, "torch")
        extras = [extra for extra in EXTRAS if install.numba_cuda or extra != "numba-cuda"]
        run(*pip, f"{PROJECT['name']}[{','.join(extras)}] @ {source}", "pytest")
    if install.cuda:
        run(python, "-m", "pip", "check")
    found = versions(python)
    print(
        *(f"{name} {found[name]}," for name in sorted({*(x.name for x in requirements(install)), "torch"} & {*found}))
    )
    if install.oldest and install.python == PROJECT["requires-python"].removeprefix(">="):
        for each in requirements(install):
            floor = Version(re.search(r">=([\d.]+)", str(each.specifier))[1])
            assert found[each.name] == floor, f"{each} is declared, but the oldest that installs is {found[each.name]}"


def use(install, folder):
    venv, home, user = folder / "venv", folder / "home", {}
    shutil.copytree(ROOT / "docs/example", home / "example", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    manual = (ROOT / "docs/cuda-kernels.md").read_text("utf-8")
    manual = manual if install.numba_cuda else manual.partition("## numba-cuda")[0]
    (home / "manual.py").write_text(python_of(manual), "utf-8")
    shutil.copy(DATA / "conformance/triton_add/kernel.ptx", home)
    if install.read_only:
        run("chmod", "-R", "a+rX,a-w", venv)
        if os.geteuid() == 0:  # whom no mode stops
            run("chown", "-R", "nobody", home)
            folder.chmod(0o755)
            user = {"user": "nobody", "group": 65534, "extra_groups": []}
    environment = {"HOME": str(home), "PATH": f"{venv}/bin{f':{os.defpath}' * install.cuda}"}

    def as_user(program, *args, cwd=home):
        run(venv / "bin" / program, *args, cwd=cwd, env=environment, **user)

    as_user("workbench", "verify", "--examples=3", "--jobs=1")
    if not install.cuda:
        as_user("python", "-c", WITHOUT_CUDA)
        return
    as_user("pytest", "--quiet", cwd=home / "example")
    as_user("python", "-c", COPY_NOTEBOOKS)
    as_user("jupyter", "execute", "tour.ipynb")
    as_user("python", "manual.py")
    if install.torch:
        as_user("python", "-c", BESIDE_TORCH)
    if install.read_only:
        assert list(home.glob(".cache/warp-workbench/*.zip")), "nothing was cached in the user's home"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=INSTALLS, help=", ".join(INSTALLS))
    names = parser.parse_args().names
    if unknown := set(names) - set(INSTALLS):
        parser.error(f"no install is named {min(unknown)}")
    for name in names:
        print(f"== {name}: {INSTALLS[name]}", flush=True)
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            set_up(INSTALLS[name], Path(folder))
            use(INSTALLS[name], Path(folder))
        print(f"== {name} passed in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
