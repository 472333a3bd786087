"""CUDA sources as people keep them: encodings, paths, headers, host code, and the errors for each."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.helpers import ROOT, stored_by
from tests.runtime.kernels.support import STORE, each_compiler, needs_nvcc
from workbench.compilers import nvcc

PROGRAM = """
#include <iostream>
#include <vector>
#include "scale.cuh"
int main() {
  std::vector<float> host(4);
  float* x;
  cudaMalloc(&x, 16);
  scale<2><<<1, 4>>>(x, {1, 0.5f});
  std::cout << host[0] << std::endl;
}
"""
SCALE = """#pragma once
struct Shift { int whole; float part; };
template <int BY> static __global__ void scale(float* x, Shift shift) {
  x[threadIdx.x] = BY * x[threadIdx.x] + shift.whole + shift.part;
}
"""
EXTENSION = """
#include <c10/util/Half.h>
#include <cuda_fp16.h>
__global__ void less(int* out, const %s* x) { *out = x[0] < x[1]; }
"""


def saved(folder, files):
    """The last file's path."""
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    return path


@pytest.fixture
def without_nvcc(monkeypatch):
    monkeypatch.setattr(nvcc.shutil, "which", lambda *_, **__: None)
    monkeypatch.setattr(nvcc, "require_nvcc", nvcc.require_nvcc.__wrapped__)


# Text.


@pytest.mark.parametrize("name", [None, "broken"])
def test_a_compile_error_is_at_the_users_line(name):
    with pytest.raises(wb.CompileError, match=r'kernel\.cu\(3\): error: identifier "oops" is undefined') as raised:
        wb.Kernel.from_cuda("\n__global__ void broken(int* out) {\n  *out = oops;\n}", name)
    assert "workbench" not in str(raised.value)


def test_an_open_brace_is_not_blamed_on_other_files():
    with pytest.raises(wb.CompileError, match='expected a "}"') as raised:
        wb.Kernel.from_cuda("__global__ void open(int* out) { *out = 1;")
    assert ".h" not in str(raised.value)


def test_an_error_in_a_header_names_the_header(tmp_path):
    (tmp_path / "mine.h").write_text("\nint oops = ;")
    (path := tmp_path / "main.cu").write_text('#include "mine.h"\n' + STORE)
    with pytest.raises(wb.CompileError, match=r"mine\.h\(2\): error"):
        wb.Kernel.from_cuda(path)


def test_an_error_in_a_template_is_at_its_line():
    with pytest.raises(wb.CompileError, match=r"kernel\.cu\(2\).*too wide") as raised:
        wb.Kernel.from_cuda('template <int N> __global__ void k() {\n static_assert(N < 4, "too wide"); }', "k<8>")
    assert "no kernel is named" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
@pytest.mark.parametrize("form", ["path", "bytes"])
def test_files_from_other_editors(tmp_path, encoding, form, compiled_backend):
    def saved(name, text):
        (path := tmp_path / name).write_bytes(f"// größe\n{text}".replace("\n", "\r\n").encode(encoding))
        return path if form == "path" else path.read_bytes()

    compiled = wb.Kernel.from_cuda(saved("größe 1.cu", "#define VALUE \\\n 7\n" + STORE))
    assert stored_by(compiled, compiled_backend) == 7
    assert stored_by(wb.Kernel.from_ptx(saved("größe 1.ptx", compiled.ptx)), compiled_backend) == 7


def test_utf_16_is_refused_by_name():
    with pytest.raises(ValueError, match="UTF-16"):
        wb.Kernel.from_cuda(STORE.encode("utf-16"))


def test_text_may_have_a_mark_and_end_in_a_comment_and_a_nul(compiled_backend):
    compiled = wb.Kernel.from_cuda(f"\ufeff// 数\r\n{STORE} // end\0", options=["-DVALUE=3"])
    assert stored_by(compiled, compiled_backend) == 3


@pytest.mark.parametrize("make", [wb.Kernel.from_cuda, wb.Kernel.from_ptx])
def test_what_is_not_a_source(make, tmp_path):
    for name in ("kernel.cu", "dir/kernel.cuh", "kernel.ptx"):
        with pytest.raises(TypeError, match=r"pathlib\.Path"):
            make(name)
    with pytest.raises(TypeError, match="text or a Path, not NoneType"):
        make(None)
    with pytest.raises(FileNotFoundError):
        make(tmp_path / "absent")


# Headers.


@each_compiler
def test_an_edit_to_any_header_is_noticed(tmp_path, compiler):
    files = {"lib/first.h": "", "outer.h": '\ufeff#include "lib/named.h"', "lib/named.h": "#include INNER"}
    path = saved(tmp_path, files | {"main.cu": '#include "outer.h"\n' + STORE})
    options = ["-I", tmp_path / "lib", '-DINNER="inner.h"', "-include", "first.h"]
    for value in (1, 2):
        saved(tmp_path, {"lib/inner.h": f"#define VALUE {value}"})
        assert stored_by(wb.Kernel.from_cuda(path, options=options, compiler=compiler)) == value


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ('\ufeff#include "value.h"', []),
        ('/* first */ # include"value.h"', []),
        ('#if __has_include("value.h")\n#define VALUE 2\n#else\n#define VALUE 1\n#endif', []),
        ("", ["--pre-include=value.h"]),
    ],
    ids=["mark", "comment", "has_include", "option"],
)
def test_the_cache_follows_each_way_to_include(tmp_path, monkeypatch, line, options):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, {"outer.h": line} | ({} if "__has" in line else {"value.h": "#define VALUE 1"}))
    for value in (1, 2):
        assert stored_by(wb.Kernel.from_cuda('#include "outer.h"\n' + STORE, options=options)) == value
        saved(tmp_path, {"value.h": "#define VALUE 2"})


def test_a_late_compile_does_not_file_a_new_header_as_the_old(tmp_path):
    path = saved(tmp_path, {"value.h": "#define VALUE 1", "main.cu": '#include "value.h"\n' + STORE})
    kernel = wb.Kernel.from_cuda(path)
    saved(tmp_path, {"value.h": "#define VALUE 2"})
    kernel.launch(1, 1, out := np.zeros(1, "i4"), target="A100")
    saved(tmp_path, {"value.h": "#define VALUE 1"})
    wb.Kernel.from_cuda(path).launch(1, 1, out, target="A100")
    assert out[0] == 1


@each_compiler
def test_the_header_beside_a_file_goes_first(tmp_path, monkeypatch, compiler):
    monkeypatch.chdir(tmp_path)
    files = {f"{folder}/value.h": f"#define VALUE {value}" for value, folder in enumerate([".", "other", "own"])}
    path = saved(tmp_path, files | {"own/main.cu": '#include "value.h"\n' + STORE})
    assert stored_by(wb.Kernel.from_cuda(path, options=["-Iother"], compiler=compiler)) == 2


def test_the_wheels_headers_go_before_those_of_cuda_home(tmp_path):
    saved(tmp_path, {f"include/{name}": "#error another toolkit" for name in ("cuda_fp16.h", "cuda_runtime.h")})
    source = "#include <cuda_fp16.h>\n__global__ void convert(__half* out) { *out = __float2half(1.5f); }"
    script = f"""
import numpy as np, workbench as wb
(kernel := wb.Kernel.from_cuda({source!r})).launch(1, 1, out := np.zeros(1, "f2"))
print(kernel.compiler, hex(out.view("u2")[0]))"""
    environment = os.environ | dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "WORKBENCH_CACHE_DIR"), str(tmp_path))
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment) == b"nvrtc 0x3e00\n"


@each_compiler
@pytest.mark.parametrize(
    ("header", "wheel"),
    [
        ("cublas_absent.h", r"'cuda-toolkit\[cublas\]"),
        ("cute/absent.hpp", "nvidia-cutlass"),
        ("ATen/absent.h", "torch"),
    ],
)
def test_a_missing_header_names_its_wheel(compiler, header, wheel):
    with pytest.raises(wb.Unavailable, match=f"{header} is not installed: pip install {wheel}"):
        wb.Kernel.from_cuda(f"#include <{header}>\n{STORE}", compiler=compiler)


# Host code.


@needs_nvcc
def test_a_whole_program_goes_to_nvcc(tmp_path, compiled_backend):
    kernel = wb.Kernel.from_cuda(saved(tmp_path, {"scale.cuh": SCALE, "main.cu": PROGRAM}))
    assert (kernel.compiler, kernel.name) == ("nvcc", "scale<2>")
    kernel.launch(1, 4, x := np.arange(4, dtype="f4"), (10, 0.5), backend=compiled_backend)
    assert x.tolist() == [10.5, 12.5, 14.5, 16.5]
    with pytest.raises(TypeError, match="parameter x of scale<2> is a pointer to f32"):
        kernel.launch(1, 4, np.zeros(4), (0, 0))
    with pytest.raises(wb.KernelFault, match=r'"scale.cuh", line 4, in scale\s+x\[threadIdx.x\] = BY'):
        kernel.launch(1, 5, x, (0, 0))


@needs_nvcc
def test_nvccs_entries_are_used_again_until_a_system_header_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CPATH", str(tmp_path))
    for value in (1, 1, 2):
        saved(tmp_path, {"value.h": f"#define VALUE {value}"})
        assert stored_by(wb.Kernel.from_cuda("#include <value.h>\n" + STORE, compiler="nvcc")) == value
        assert len(list((tmp_path / "cache").glob("*.zip"))) == value


@needs_nvcc
@pytest.mark.parametrize("element", ["__half", "c10::Half"])
def test_torchs_headers_are_found_and_either_half_has_its_operators(element):
    pytest.importorskip("torch")
    wb.Kernel.from_cuda(EXTENSION % element).launch(1, 1, out := np.zeros(1, "i4"), np.array([1, 2], "f2"))
    assert out[0] == 1


@each_compiler
def test_paths_and_macros_stay_text(tmp_path, compiler, compiled_backend):
    folder, witness = tmp_path / "größe, $(exit 1) `x` 'y' \\z", tmp_path / "ran"
    text = "\ufeff// 数\r\n#include <inner.h>\r\n__global__ void store(int* out) { *out = SUM(INNER, sizeof TEXT); }"
    path = saved(folder, {"a b/inner.h": "\ufeff// ü\r\n#define INNER \\\r\n 1000\r\n", "my $(file).cu": text})
    quoted = f"$(touch {witness}), `touch {witness}`; '"
    options = [f"-I{folder / 'a b'}", f'-DTEXT="{quoted}"', "-D", "SUM(a,b)=(a + b)"]
    kernel = wb.Kernel.from_cuda(path, options=options, compiler=compiler)
    assert stored_by(kernel, compiled_backend) == 1000 + len(quoted) + 1
    assert not witness.exists()


@needs_nvcc
def test_nvccs_own_options_go_to_nvcc_if_they_are_plain():
    kernel = wb.Kernel.from_cuda(STORE, options="-O3 -gencode arch=compute_80,code=sm_80 -DVALUE=3")
    assert (kernel.compiler, stored_by(kernel), ".target sm_80" in kernel.ptx) == ("nvcc", 3, True)
    with pytest.raises(ValueError, match="to a shell"):
        wb.Kernel.from_cuda(STORE, options=["-Xcompiler=-O2;true"])
    with pytest.raises(wb.CompileError, match=r"(?s)Unknown option.*NVRTC.*VALUE"):
        wb.Kernel.from_cuda(STORE, options=["--device-int128"])


@needs_nvcc
def test_nvcc_says_that_it_needs_a_host_compiler():
    with pytest.raises(wb.Unavailable, match=r"such as g\+\+"):
        wb.Kernel.from_cuda(STORE, options=["-ccbin=absent-compiler"], compiler="nvcc")


def test_without_nvcc_host_code_says_what_to_install(without_nvcc):
    assert wb.Kernel.from_cuda(STORE, options=["-DVALUE=1"]).compiler == "nvrtc"
    with pytest.raises(wb.CompileError, match=r"(?s)iostream.*`nvcc` extra"):
        wb.Kernel.from_cuda(PROGRAM)
    with pytest.raises(wb.Unavailable, match="`nvcc` extra"):
        wb.Kernel.from_cuda(STORE, compiler="nvcc")


def test_bad_compilers_and_options_are_named():
    with pytest.raises(ValueError, match="unknown compiler 'clang'"):
        wb.Kernel.from_cuda(STORE, compiler="clang")
    with pytest.raises(ValueError, match="-I needs a value"):
        wb.Kernel.from_cuda(STORE, options=["-I"])


@each_compiler
def test_a_report_goes_into_ones_own_header_and_no_librarys(compiler, tmp_path):
    library = tmp_path / "library"
    library.mkdir()
    (library / "inner.h").write_text("\n\n\n\n__device__ inline void put(int* to, int x) { *to = x; }\n")
    (tmp_path / "swap.cuh").write_text(
        '#include "library/inner.h"\n__device__ inline int swap(int x) {\n  __shared__ int tile[64];\n'
        "  put(tile + threadIdx.x, x);\n  return tile[63 - threadIdx.x];\n}\n"
    )
    (tmp_path / "k.cu").write_text(
        '#include "swap.cuh"\n__global__ void k(int* x) { x[threadIdx.x] = swap(x[threadIdx.x]); }'
    )
    kernel, x = wb.Kernel.from_cuda(tmp_path / "k.cu", compiler=compiler), np.zeros(64, "i4")
    with pytest.raises(wb.KernelFault, match=r"race .* tile\[\d+\]") as caught:
        kernel.launch(1, 64, x, allow={"race": [4, 5]})
    assert caught.value.lines == (2,)
    assert set(re.findall(r'File "(.*)", line (\d)', str(caught.value))) >= {("swap.cuh", "4"), ("swap.cuh", "5")}
    assert "inner.h" not in str(caught.value)
    assert kernel.launch(1, 64, x, check=False, count=True).by_line["swap.cuh", 4]["shared_store_requests"] == 2
