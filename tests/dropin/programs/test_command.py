import pytest

from tests.dropin.programs.support import SOURCES
from workbench.core.targets import as_target
from workbench.dropin.programs.command import Command


@pytest.mark.parametrize(
    ("options", "target", "arch"),
    [
        ("", "H100", "compute_90a"),
        ("-arch=native", "A100", "compute_80"),
        ("-arch sm_80", "H100", "compute_80"),
        ("-gencode arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a", "H100", "compute_90a"),
        ("-gencode arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a", "L40S", "compute_80"),
    ],
)
def test_the_code_is_that_which_the_target_would_run(options, target, arch):
    assert Command.of(options, as_target(target), SOURCES / "faulty.cu").arch == arch


def test_only_nvidias_libraries_are_left_out():
    command = Command.of("-lcuda -l cublas,m -lcurl -lineinfo -L /opt/lib", as_target("H100"), SOURCES / "faulty.cu")
    assert (command.libraries, command.flags.others) == (("-lm", "-lcurl"), ("-lineinfo",))
    assert [*map(str, command.library_folders)] == ["/opt/lib"]


def test_words_for_another_tool_may_have_spaces_between_them():
    options = "-Xcompiler '-O3 -Wall' --ptxas-options='-v -O2' -Xlinker -lm -dlto"
    others = Command.of(options, as_target("H100"), SOURCES / "faulty.cu").flags.others
    assert others == ("-Xcompiler=-O3,-Wall", "--ptxas-options=-v,-O2", "-Xlinker=-lm")
