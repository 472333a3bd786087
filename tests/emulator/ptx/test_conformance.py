import pytest

import workbench as wb
from tests.corpus import FOLDER, NAMES, Case

FROM_CUDA = [name for name in NAMES if (FOLDER / name / "kernel.cu").exists()]
FAULTY = [name for name in NAMES if Case(name).fault]


@pytest.mark.parametrize("name", NAMES)
def test_recorded_ptx_gives_the_recorded_bits(name, compiled_backend):
    case = Case(name)
    case.launch(case.kernel("ptx"), backend=compiled_backend)
    in_any_order = compiled_backend == "gpu" and case.adds_floats_atomically
    case.assert_recorded_outputs(exact=not in_any_order)


@pytest.mark.parametrize("name", FROM_CUDA)
def test_source_gives_the_recorded_bits_in_another_order(name):
    case = Case(name)
    case.launch(case.kernel("cu"), seed=1)
    case.assert_recorded_outputs(exact=not case.adds_floats_atomically)


@pytest.mark.parametrize("language", ["ptx", "cu"])
@pytest.mark.parametrize("name", FAULTY)
def test_a_planted_fault_is_reported_at_its_line(name, language):
    case = Case(name)
    with pytest.raises(wb.KernelFault) as raised:
        case.launch(case.kernel(language, "kernel"))
    assert raised.value.kind == case.fault["kind"]
    assert set(case.fault["lines"]) <= set(raised.value.lines)
