import pytest

from tests.mutants import Mutant

DROPPED = Mutant("kernel.cu", "no barrier", "wait(); sync();", "wait();")


def test_a_mutant_is_planted_however_its_lines_are_broken():
    assert DROPPED.planted("load();\n  wait();\n  sync();\n") == "load();\n  wait();\n"


@pytest.mark.parametrize("count", [0, 2])
def test_a_mutant_that_no_longer_has_one_place_stops_the_command(count):
    with pytest.raises(SystemExit, match=f"kernel.cu: no barrier: the file has .* {count} times"):
        DROPPED.planted("wait(); sync();" * count)
