import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest
from IPython.core.interactiveshell import InteractiveShell

mpl.use("agg")


@pytest.fixture(autouse=True)
def every_figure_renders():
    yield
    try:
        for number in plt.get_fignums():
            plt.figure(number).canvas.draw()
    finally:
        plt.close("all")


@pytest.fixture
def shell(tmp_path):
    shell = InteractiveShell.instance(ipython_dir=str(tmp_path))
    shell.run_cell("%load_ext workbench").raise_error()
    yield shell
    InteractiveShell.clear_instance()


@pytest.fixture
def published(shell, monkeypatch):
    """What a notebook would hold: the data of each output, after any updates."""
    outputs = {}

    def publish(data, transient=None, **_):
        outputs[(transient or {}).get("display_id", len(outputs))] = data

    monkeypatch.setattr(shell.display_pub, "publish", publish)
    return outputs.values()
