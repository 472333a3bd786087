import functools
import re
import signal
from pathlib import Path

import pytest

from tests.dropin.programs.support import SOURCES, line_of
from tests.helpers import ROOT
from tests.runtime.kernels.support import needs_nvcc
from workbench.compilers.headers import in_package
from workbench.dropin.programs.calls.registry import CALLS
from workbench.dropin.programs.program import run_program
from workbench.dropin.settings import Settings

pytestmark = needs_nvcc
line = functools.partial(line_of, "faulty.cu")


@pytest.fixture
def run(capfd):
    """Gives the exit status, the lines of output, and our messages."""

    def run(*arguments, **settings):
        status = run_program([*map(str, arguments)], Settings(**settings))
        out, err = capfd.readouterr()
        messages = re.split(r"(?m)^workbench: ", err)[1:]
        return status, out.splitlines(), [x for x in messages if not x.startswith("compiling")]  # on a busy machine

    return run


@pytest.fixture
def run_faulty(run):
    return functools.partial(run, SOURCES / "faulty.cu", "--")


def assert_report(report, kind, *parts):
    assert report.startswith(kind)
    assert [part for part in parts if part not in report] == []


def test_a_correct_program_of_two_files_gives_its_output_and_status(run):
    options = ["-O2", "-arch", "sm_90", "-lcublas", "-o", "unused", "-Xcompiler", "-fPIE -fvisibility=hidden"]
    status, out, messages = run(SOURCES / "correct.cu", SOURCES / "blas.cpp", *options, "--", "a b", "--")
    assert out == ["host", *["device"] * 4, "a b", "--", "freed: 0"]
    assert status == 3
    assert all(" fails" in message for message in messages)
    assert_report(messages[0], "the launch of fill fails", "1,025", "fill<<<1, 1025>>>")


def test_thrust_and_cub_run(run):
    assert run(SOURCES / "algorithms.cu") == (0, ["4950"], [])


def test_graphs_run_and_a_missing_edge_is_a_race(run):
    status, out, messages = run(SOURCES / "graphs.cu")
    assert (status, out) == (0, [])
    assert_report(messages[-2], "the capture of a stream fails", "uses the default stream")
    status, _, [report] = run(SOURCES / "graphs.cu", "--", "unordered")
    assert status == 1
    assert_report(report, "race", *(line_of("graphs.cu", x) for x in ("adds", "captures", "launches")))


def test_a_default_stream_for_each_thread_can_be_captured(run, tmp_path):
    (tmp_path / "a.cu").write_text("int main() { return cudaStreamBeginCapture(0, cudaStreamCaptureModeGlobal) != 0; }")
    assert [run(tmp_path / "a.cu", "--default-stream", x)[0] for x in ("legacy", "per-thread")] == [1, 0]


def test_device_code_is_linked_across_files(run):
    sources = SOURCES / "linked_first.cu", SOURCES / "linked_second.cu"
    assert run(*sources, "-rdc=true") == (0, ["first", "second", "425"], [])
    status, _, [report] = run(*sources, "-rdc=true", "--", "overrun")
    assert status == 1
    assert_report(report, "out_of_bounds", line_of("linked_second.cu", "looks up"))


def test_what_cuda_13_removed_is_there_for_code_that_needs_it(run, tmp_path):
    assert run(SOURCES / "older.cu", "-arch=sm_60", "-std=c++14", "-lnvToolsExt") == (7, [], [])
    (tmp_path / "a.cu").write_text(
        "int cudaThreadSynchronize() { return 5; }\nint main() { return cudaThreadSynchronize(); }"
    )
    assert run(tmp_path / "a.cu") == (5, [], [])


@pytest.mark.skipif(not in_package("nvidia", "cu13/include/curand.h"), reason="cuRAND is not installed")
def test_curand_generates_into_checked_memory(run):
    assert run(SOURCES / "random.cu", "-lcurand") == (0, [], [])
    status, _, [report] = run(SOURCES / "random.cu", "-lcurand", "--", "overrun")
    assert status == 1
    assert_report(report, "out_of_bounds", "writes 4,008 bytes", line_of("random.cu", "generates too much"))


def test_a_virtual_destructor_is_refused_only_if_it_frees(run, tmp_path):
    (tmp_path / "a.cu").write_text(
        "struct Base { __device__ virtual int value() = 0; __device__ virtual ~Base() {} };\n"
        "struct Seven : Base { __device__ int value() { return 7; } };\n"
        "__global__ void use(bool frees) {\n"
        '  Seven seven; Base* volatile base = &seven; printf("%d\\n", base->value()); if (frees) delete base;\n'
        "}\n"
        "int main(int count, char**) { use<<<1, 1>>>(count > 1); }"
    )
    assert run(tmp_path / "a.cu", "-include", "cstdio") == (0, ["7"], [])
    status, _, [message] = run(tmp_path / "a.cu", "-include", "cstdio", "--", "frees")
    assert (status, "does not model free" in message, "backend" in message) == (2, True, False)


def test_misused_memory_is_reported_at_the_users_line_and_the_program_goes_on(run_faulty):
    status, out, reports = run_faulty("memory")
    assert (status, out) == (1, ["began", "ended"])
    expected = [
        ("out_of_bounds: cudaMemcpy writes 32 bytes at byte 4", line("copies too much"), line("allocates")),
        ("out_of_bounds: cudaMemset writes 4 bytes at byte -4", line("fills too early")),
        ("out_of_bounds: cudaMemcpy writes 4 bytes at 0x1000", line("copies to nowhere")),
        ("invalid_free", line("frees the middle")),
        ("invalid_free", line("frees pinned"), "Use cudaFreeHost"),
        ("use_after_free", line("copies freed"), line("allocates"), line("frees first")),
        ("double_free", line("frees again"), line("frees first")),
    ]
    for report, parts in zip(reports, expected, strict=True):
        assert_report(report, *parts)


def test_a_kernels_fault_is_reported_and_fails_later_calls(run_faulty):
    status, out, (overrun, freed, assertion) = run_faulty("kernels")
    assert (status, out) == (1, ["began", "ended"])
    assert_report(overrun, "out_of_bounds", line("stores"), line("launches too many"), line("allocates"))
    assert overrun.count(line("stores")) == 1
    assert_report(freed, "out_of_bounds", "use_after_free", line("launches on freed"), line("resets"))
    assert_report(assertion, "trap", line("asserts"))


@pytest.mark.parametrize(
    ("how", "name", "expected"), [("handled", "cudaErrorAssert", 0), ("ignored", "cudaSuccess", 1)]
)
def test_a_failed_assertion_decides_the_status_unless_the_program_handles_it(run_faulty, how, name, expected):
    status, out, [report] = run_faulty(how)
    assert (status, out) == (expected, ["began", name, "ended"])
    assert_report(report, "trap", line("asserts"))


def test_memory_is_undefined_until_written_and_stays_so_through_a_copy(run_faulty):
    status, out, [report] = run_faulty("undefined")
    assert (status, out) == (1, ["began"])
    assert_report(report, "uninitialized", line("doubles"), line("launches on undefined"), line("allocates the copy"))
    assert "wb.Out" not in report


def test_cublas_may_not_read_undefined_memory(run_faulty):
    status, _, [report] = run_faulty("blas")
    assert status == 1
    assert_report(report, "uninitialized: cublasSgemm", line("multiplies"), line("allocates"))


def test_the_target_decides_the_code_and_the_properties(run, tmp_path):
    (tmp_path / "a.cpp").write_text(
        "#include <cstdio>\n"
        '__global__ void show() {\n#ifdef __CUDA_ARCH__\nprintf("%d\\n", __CUDA_ARCH__);\n#endif\n}\n'
        "int main() { cudaDeviceProp card; cudaGetDeviceProperties(&card, 0); show<<<1, 1>>>(); return card.minor; }"
    )
    assert run(tmp_path / "a.cpp", "-x", "cu", target="L40S") == (9, ["890"], [])


def test_a_race_ends_the_program(run_faulty):
    status, out, [report] = run_faulty("race")
    assert (status, out) == (1, ["began"])
    assert_report(report, "race", line("collides"))


def test_a_crash_is_the_programs_own(run_faulty):
    status, _, [report] = run_faulty("crash")
    assert status == 128 + signal.SIGSEGV
    assert_report(report, "crash: the host code died of SIGSEGV", line("crashes"))


def test_a_crash_in_plain_cpp_has_its_line_too(run, tmp_path):
    (tmp_path / "a.cpp").write_text("#include <cassert>\nint main() {\n  assert(false);\n}\n")
    status, _, [report] = run(tmp_path / "a.cpp")
    assert status == 128 + signal.SIGABRT
    assert_report(report, "crash: the host code died of SIGABRT", 'a.cpp", line 3, in main')


def test_exit_gives_the_status(run_faulty):
    assert run_faulty("exit") == (42, ["began"], [])


def test_another_call_is_refused_by_name(run_faulty):
    status, out, [message] = run_faulty("texture")
    assert (status, out) == (2, ["began"])
    assert_report(message, "the emulator does not model cudaDestroyTextureObject", line("uses a texture"))


def test_paths_and_macros_stay_text_and_an_edited_header_is_noticed(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := Path('it\'s $(touch made) "here"')).mkdir()
    source = folder / "a b.cpp"
    source.write_text('#include <cstdio>\n#include "value.h"\nint main() { puts(TEXT); return VALUE; }\n')
    for value in (4, 5):
        (folder / "value.h").write_text(f"#define VALUE {value}\n")
        assert run(source, '-DTEXT="`id` $HOME"') == (value, ["`id` $HOME"], [])
    monkeypatch.setattr("workbench.dropin.programs.build.run_nvcc", None)
    assert run(source, '-DTEXT="`id` $HOME"')[0] == 5


def test_an_edit_behind_a_header_from_the_command_line_is_noticed(run, tmp_path):
    (tmp_path / "a.cu").write_text("int main() { return value(); }")
    (tmp_path / "outer.h").write_text('#include "inner.h"\nint value() { return VALUE; }\n')
    for value in (4, 5):
        (tmp_path / "inner.h").write_text(f"#define VALUE {value}\n")
        assert run(tmp_path / "a.cu", "-include", tmp_path / "outer.h")[0] == value


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("#include <cstdio>\nint main() { return oops; }", [], "a.cpp:2"),
        ("int helper() { return 0; }", [], "has no main"),
        ("int absent(); int main() { return absent(); }", [], "undefined reference to `absent()'"),
        ("", ["b.cu"], "there is no file b.cu"),
        ("", ["-c"], "leave -c out"),
        ("", ["-arch=sm_100a"], "H100 cannot run code for sm_100a"),
        ("", ["-arch"], "needs a value"),
        ("", ["-O2;id"], "would hand the option"),
    ],
)
def test_what_cannot_be_built_is_refused(run, tmp_path, text, options, message):
    (tmp_path / "a.cpp").write_text(text)
    status, _, [said] = run(tmp_path / "a.cpp", *options)
    assert status == 2
    assert message in said
    assert "stdio.h" not in said


def test_the_docs_list_the_calls_that_are_served():
    section = (ROOT / "docs" / "cuda-programs.md").read_text("utf-8").partition("## The calls")[2].partition("\n## ")[0]
    rows = "".join(row for row in section.splitlines() if row.startswith("|"))
    assert set(re.findall(r"`(cu\w+)`", rows)) == {name for name in CALLS if not name.startswith("__")}


def test_a_program_takes_the_projects_settings(run_faulty):
    assert run_faulty("race", allow=[{"kind": "race", "kernel": "collide"}]) == (0, ["began", "ended"], [])
    assert run_faulty("race", check=False) == (0, ["began", "ended"], [])
    status, out, [report] = run_faulty("race", survey=True)
    assert (status, out) == (1, ["began", "ended"])
    assert_report(report, "race", line("collides"))


BETWEEN_STREAMS = {
    "kernels": ("races with the kernel fill, which writes it", "cudaStreamWaitEvent", line_of("streams.cu", "adds")),
    "copy": ("cudaMemcpyAsync at byte 0", "the kernel fill, which writes it", line_of("streams.cu", "copies")),
    "blas": ("cublasScopy at byte 0", "the kernel fill, which writes it", line_of("streams.cu", "calls cuBLAS")),
    "non-blocking": ("races with the kernel fill", line_of("streams.cu", "adds")),
    "columns": ("at byte 12 of", "a copy or a memset, which writes it", line_of("streams.cu", "clears")),
    "dependent": ("put cudaGridDependencySynchronize()", line_of("streams.cu", "adds")),
    "download": ("the host uses pinned or managed memory", line_of("streams.cu", "reads pinned memory")),
    "upload": ("the host uses pinned or managed memory", line_of("streams.cu", "refills")),
    "managed": ("the host uses pinned or managed memory", line_of("streams.cu", "reads managed memory")),
}


@pytest.mark.parametrize("name", BETWEEN_STREAMS)
def test_streams_and_the_host_race_unless_they_wait(run, name):
    status, _, reports = run(SOURCES / "streams.cu", "--", name, "waits")
    assert (status, reports) == (0, [])
    status, _, (report,) = run(SOURCES / "streams.cu", "--", name)
    assert status == 1
    assert_report(report, "race", *BETWEEN_STREAMS[name])


def test_a_kernel_calls_the_methods_of_an_object_that_another_has_made(run, tmp_path):
    (tmp_path / "a.cu").write_text(
        "#include <cstdio>\n#include <new>\n"
        "struct Base { __device__ virtual int value(int) = 0; __device__ virtual ~Base() {} };\n"
        "struct Next : Base { __device__ int value(int x) { return x + 1; } };\n"
        "__global__ void make(Base* room) { new (room) Next; }\n"
        '__global__ void use(Base* made) { printf("%d\\n", made->value(6)); made->~Base(); }\n'
        "int main() { Base* room; cudaMalloc(&room, 8); make<<<1, 1>>>(room); use<<<1, 1>>>(room); }"
    )
    assert run(tmp_path / "a.cu") == (0, ["7"], [])
