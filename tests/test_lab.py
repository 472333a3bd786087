import importlib.util
import os

import pytest

from workbench import lab
from workbench.cli import main


class Started(Exception):
    pass


@pytest.fixture
def start(monkeypatch, tmp_path):
    def execv(_, command):
        raise Started(command)

    def start(*options):
        with pytest.raises(Started) as started:
            main(["lab", *options])
        return started.value.args[0]

    monkeypatch.setattr(os, "execv", execv)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    monkeypatch.chdir(tmp_path)
    return start


def test_lab_works_on_copies_and_keeps_edits(start, tmp_path):
    command = start("--port=9000")
    folder = tmp_path / "workbench-notebooks"
    assert {f"--ServerApp.root_dir={folder}", "--port=9000"} < set(command)
    assert {path.name for path in folder.iterdir()} == {path.name for path in lab.NOTEBOOKS.glob("[!.]*.*")}

    (folder / "tour.ipynb").write_text("mine")
    (folder / "powi.ipynb").unlink()
    start()
    assert (folder / "tour.ipynb").read_text() == "mine"
    assert (folder / "powi.ipynb").read_bytes() == (lab.NOTEBOOKS / "powi.ipynb").read_bytes()


@pytest.mark.parametrize("folder", ["a file", lab.NOTEBOOKS])
def test_lab_refuses_a_folder_that_cannot_hold_copies(start, tmp_path, capsys, folder):
    (tmp_path / "a file").touch()
    with pytest.raises(SystemExit):
        start("--folder", str(folder))
    assert "name another with --folder" in capsys.readouterr().err


def test_lab_says_what_to_install(start, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SystemExit):
        start()
    assert "pip install jupyterlab" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_other_commands_refuse_unknown_options(capsys):
    with pytest.raises(SystemExit):
        main(["verify", "--port=9000"])
    assert "unrecognized arguments: --port=9000" in capsys.readouterr().err
