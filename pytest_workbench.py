"""The pytest plugin of warp-workbench: `--emulate`, backend fixtures, the `gpu` marker and `--require-gpu`.

pytest loads it into every suite in the environment. It lies outside the package, so that those do not import it.
"""

import copy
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


def _count(text: str) -> int:
    return int(float(text))


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("workbench").addoption
    option("--require-gpu", action="store_true", help="fail the tests that need a GPU, where they would be skipped")
    option(
        "--emulate",
        nargs="?",
        const="",
        metavar="=TARGET",
        help="let the suite's own code see a GPU, whose kernels run on the CPU under the sanitizer (default: H100)",
    )
    option("--emulate-survey", action="store_true", default=None, help="go on after faults, and list each at the end")
    option("--emulate-all-configs", action="store_true", default=None, help="check every autotuned configuration")
    option("--emulate-max-steps", type=_count, metavar="N", help="skip tests that need more work; 0 for no limit")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Installs the emulated GPU before any conftest.py can look for one."""
    if "--emulate" in args:  # It would take a path that follows it for its target.
        args[:] = ["--emulate=" if arg == "--emulate" else arg for arg in args]
        early_config.known_args_namespace = parser.parse_known_args(args, copy.copy(early_config.option))
    options = early_config.known_args_namespace
    if options.emulate is None:
        return
    from workbench.dropin.install import install
    from workbench.dropin.settings import settings_for
    from workbench.dropin.suite import EmulatedSuite

    try:
        settings = settings_for(
            early_config.rootpath,
            target=options.emulate or None,
            survey=options.emulate_survey,
            all_configs=options.emulate_all_configs,
            max_steps=options.emulate_max_steps,
        )
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    early_config.pluginmanager.register(EmulatedSuite(install(settings)))


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    config.stash[_MARKER_IS_THE_SUITES] = any(line.partition(":")[0] == "gpu" for line in config.getini("markers"))
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU; skipped without one, unless --require-gpu is given")
    config.addinivalue_line(
        "markers", "allow_fault(kind, kernel, file, line): under --emulate, go on from these faults"
    )


def _needs_gpu(item: pytest.Item) -> bool:
    """Whether a test needs our GPU backend. In a suite that declares its own `gpu` marker, that may mean any GPU."""
    if item.config.getoption("emulate") is not None and not {"backend", "compiled_backend"} & {*item.fixturenames}:  # type: ignore[attr-defined]
        return False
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
