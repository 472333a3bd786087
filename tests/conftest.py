import hypothesis
import pytest

from workbench.backends import BACKENDS, why_unavailable

hypothesis.settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("repeatable")


def require(backend):
    if reason := why_unavailable(backend):
        pytest.skip(f"backend {backend!r} is unavailable: {reason}")


@pytest.fixture(
    scope="session", params=[pytest.param(name, marks=[pytest.mark.gpu] * (name == "gpu")) for name in BACKENDS]
)
def backend(request):
    require(request.param)
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        require("gpu")


@pytest.fixture(scope="session", params=["ptx", pytest.param("gpu", marks=pytest.mark.gpu)])
def compiled_backend(request):
    """The backends that run PTX."""
    return request.param
