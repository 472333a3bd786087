import pytest

from tests.helpers import ROOT
from workbench.core.cache import cache_folder


@pytest.fixture
def suite(request, monkeypatch):
    """An outside suite, with our plugin and those that it names, whether or not the package is installed."""
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(cache_folder()))  # before pytester moves the home folder
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_workbench")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return request.getfixturevalue("pytester")
