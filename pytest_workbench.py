"""The pytest plugin of warp-workbench: backend fixtures, the `gpu` marker and `--require-gpu`.

pytest loads it into every suite in the environment. It lies outside the package, so that those do not import it.
"""

import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from workbench.runtime.backends import Backend

_MARKER_IS_THE_SUITES = pytest.StashKey[bool]()
_LOST_IN = pytest.StashKey[str]()
_COMPILED = ["ptx", pytest.param("gpu", marks=pytest.mark.gpu)]


def require(backend: "Backend") -> None:
    """Skips the test, with the reason, unless this machine has that backend."""
    __tracebackhide__ = True
    from workbench.runtime.backends import why_unavailable

    if reason := why_unavailable(backend):
        pytest.skip(f"backend {backend!r} is unavailable: {reason}")


def _required(request: pytest.FixtureRequest) -> Any:
    require(request.param)
    return request.param


# These have session scope because hypothesis refuses function-scoped fixtures.
@pytest.fixture(scope="session", params=["spec", *_COMPILED])
def backend(request: pytest.FixtureRequest) -> Any:
    """Each backend in turn: "spec", "ptx" and "gpu"."""
    return _required(request)


@pytest.fixture(scope="session", params=_COMPILED)
def compiled_backend(request: pytest.FixtureRequest) -> Any:
    """Each backend that runs a CUDA, PTX or Triton kernel: "ptx" and "gpu"."""
    return _required(request)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("workbench").addoption(
        "--require-gpu", action="store_true", help="fail the tests that need a GPU, where they would be skipped"
    )


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    config.stash[_MARKER_IS_THE_SUITES] = any(line.partition(":")[0] == "gpu" for line in config.getini("markers"))
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU; skipped without one, unless --require-gpu is given")


def _needs_gpu(item: pytest.Item) -> bool:
    """Whether a test needs our GPU backend. In a suite that declares its own `gpu` marker, that may mean any GPU."""
    foreign = item.config.stash[_MARKER_IS_THE_SUITES] and "workbench" not in sys.modules
    return item.get_closest_marker("gpu") is not None and (item.config.getoption("require_gpu") or not foreign)


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Skips or fails a GPU test if there is no GPU. This runs after skip marks and before fixtures."""
    if not _needs_gpu(item):
        return
    from workbench.runtime.backends import why_unavailable

    lost = item.config.stash.get(_LOST_IN, None)
    if reason := f"its context was lost to a fault in {lost}" if lost else why_unavailable("gpu"):
        if item.config.getoption("require_gpu"):
            pytest.fail(f"--require-gpu is given, but backend 'gpu' is unavailable: {reason}", pytrace=False)
        pytest.skip(f"backend 'gpu' is unavailable: {reason}")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    if "workbench" in sys.modules:
        _lift_deadline(item)
    try:
        return (yield)
    finally:
        if _needs_gpu(item):
            _wait_for_gpu(item)


def _lift_deadline(item: Any) -> None:
    """Removes a hypothesis test's deadline, since any example may spend seconds compiling a kernel or an instruction.

    A test that takes no backend and sets a deadline of its own keeps it. Hypothesis has no public way to read or change
    a test's settings, so this function is where we use its private name.
    """
    if settings := getattr(getattr(item, "function", None), "_hypothesis_internal_use_settings", None):
        takes_backend = {"backend", "compiled_backend"} & {*item.fixturenames}
        if takes_backend or settings.deadline == type(settings).default.deadline:
            item.function._hypothesis_internal_use_settings = type(settings)(settings, deadline=None)


def _wait_for_gpu(item: pytest.Item) -> None:
    """Waits for the GPU to finish, so that a fault fails the test that caused it, and not a later one."""
    __tracebackhide__ = True
    from workbench.gpu.device import current_gpu
    from workbench.gpu.driver import DEFAULT_STREAM, ContextLost

    try:
        current_gpu().wait_for(DEFAULT_STREAM)
    except ContextLost:
        item.config.stash[_LOST_IN] = item.nodeid
        raise
