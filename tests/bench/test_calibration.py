import json

import numpy as np
import pytest

import workbench as wb
from pytest_workbench import require
from workbench.bench import calibration
from workbench.cli import main
from workbench.core.layouts import ceil_div
from workbench.emulator.timing.card import as_card


def test_calibrating_the_model_gives_back_its_card():
    """The microbenchmarks are timed by estimates here, so each must measure the constant that it is named for."""
    require("ptx")
    card = as_card("H100")

    def estimated(probe):
        if probe.name.startswith("linger"):  # The model has no clock for a kernel to read.
            (cycles,), turns = probe.numbers, ceil_div(probe.blocks, card.multiprocessors)
            busy = turns * (cycles + card.block_turnaround) - card.block_turnaround
            return calibration.Timing(1000 * card.launch + busy / card.clock, cycles)
        arrays = np.zeros(probe.words, "i4"), np.zeros(probe.blocks * probe.threads, "i4"), np.zeros(1, "i8")
        keywords = {"shared_bytes": probe.shared_bytes, "warm": not probe.cold}
        time = probe.kernel.estimate(probe.blocks, probe.threads, *arrays, *probe.numbers, **keywords).microseconds
        clock = card.tensor_clock if "mma" in probe.name else card.clock
        return calibration.Timing(1000 * time, 1000 * clock * (time - card.launch))

    measured, given = vars(calibration.measure(card.target, card.l2_bytes, estimated)), vars(card)
    assert measured | {"name": 0} == pytest.approx(given | {"name": 0}, rel=0.3)


def test_the_command_saves_a_card_or_says_why_it_cannot(tmp_path, capsys):
    command = ["calibrate", "--output", str(tmp_path / "card.json")]
    if reason := calibration.why_no_gpu_suites():
        with pytest.raises(SystemExit):
            main(command)
        assert reason in capsys.readouterr().err
    else:
        assert main(command) == 0
        assert vars(wb.Card.load(command[-1])) == json.loads((tmp_path / "card.json").read_text())
