"""These need NVRTC, but no GPU."""

import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.helpers import FOR_HOPPER, ROOT
from workbench.bench.matmul_cases import matmul_families, scaled_families
from workbench.compilers.nvrtc import compile_kernel
from workbench.compilers.shipped import shipped_source
from workbench.core.cache import cache_folder
from workbench.core.dtypes import F32

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")

PREPARE = """
import numpy as np, workbench as wb
from workbench.compilers.nvrtc import compile_kernel
from workbench.compilers.shipped import shipped_source
(launch,) = wb.plan_powi(np.ones(8, np.float32), 2).launches
source = shipped_source(launch.kernel, launch.constants)
"""
COMPILE = "print(compile_kernel(source, 'sm_80').cubin.hex())"
DIE_WHILE_WRITING = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path / "cache"))
    assert cache_folder() == tmp_path / "cache"
    return cache_folder()


def compile_small(arch="sm_80"):
    (launch,) = wb.plan_powi(np.ones(8, F32), 2).launches
    return compile_kernel(shipped_source(launch.kernel, launch.constants), arch)


def start(script):
    return subprocess.Popen([sys.executable, "-B", "-c", script], cwd=ROOT, stdout=subprocess.PIPE, text=True)


def test_an_entry_is_written_once_for_each_architecture(cache):
    binary = compile_small()
    (entry,) = cache.glob("*.zip")
    inode = entry.stat().st_ino
    assert compile_small() == binary
    assert entry.stat().st_ino == inode
    assert ".target sm_90a" in compile_small("sm_90a").ptx


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:600] + bytes(64) + data[664:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_replaced(cache, damage):
    cubin = compile_small().cubin
    (entry,) = cache.glob("*.zip")
    entry.write_bytes(damaged := damage(entry.read_bytes()))
    assert compile_small().cubin == cubin
    assert entry.read_bytes() != damaged


@pytest.mark.skipif(sys.platform == "win32", reason="the writer is killed by a POSIX file size limit")
def test_a_killed_writer_does_no_harm(cache):
    process = start(PREPARE + DIE_WHILE_WRITING + COMPILE)
    process.communicate()
    assert process.returncode == -signal.SIGXFSZ
    assert [path.stat().st_size for path in cache.iterdir()] == [500]
    assert compile_small().cubin.startswith(b"\x7fELF")


def test_a_folder_that_cannot_be_written(cache):
    cache.write_text("a file is in the way, which stops the superuser too")
    assert compile_small().cubin.startswith(b"\x7fELF")


TIMED = [case for name, cases in matmul_families(0).items() if "drawn" not in name for case in cases]
TIMED += [case for cases in scaled_families(0).values() for case in cases[: len(cases) // 2 : 3]]
# Bytes. These kernels fill every register, and the cost model still finds them the fastest. No other may spill.
KNOWN_SPILLS = {
    ("auto float32 16x1024x1024 NT", "sm_90a"): 8,
    ("auto float32 16x4096x4096 NT", "sm_80"): 20,
    ("auto bfloat16 1023x1023x1023 NN", "sm_80"): 8,
    ("auto bfloat16 4096 of 17x33x9 NN", "sm_90a"): 4,
    ("auto tf32 4095x4095x4095 NN", "sm_90a"): 48,
}


@pytest.mark.parametrize(
    ("case", "arch"),
    [(case, arch) for case in TIMED for arch in ("sm_80", "sm_90a")[case.algorithm in FOR_HOPPER :]],
    ids=str,
)
def test_every_timed_matmul_compiles_without_spills_or_warnings(case, arch):
    for launch in wb.plan_matmul(*case.blanks(), algorithm=case.algorithm, target=arch, **case.options).launches:
        binary = compile_kernel(shipped_source(launch.kernel, launch.constants), arch)
        assert f".entry {binary.entry}" in binary.ptx
        spilled = max(map(int, re.findall(r"(\d+) bytes spill", binary.log)))
        assert spilled <= KNOWN_SPILLS.get((str(case), arch), 0), launch
        assert not re.search("warning|serialized", binary.log.lower()), launch
