"""Builds and loads an extension, and sends its functions and operators through the server."""

import atexit
import functools
import importlib.util
import inspect
import shlex
import shutil
import tempfile
import types
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from workbench.core.cxx import full_name
from workbench.core.errors import CompileError, Unavailable
from workbench.dropin.ledger import Ledger
from workbench.dropin.torch_extensions import setup_scripts
from workbench.dropin.torch_extensions.headers import TORCH, include_folder

_servers: list[Any] = []
_libraries: list[Any] = []  # A library's operators last as long as it does.


def install(ledger: Ledger) -> None:
    compile_for_host = cpp_extension._jit_compile
    loaded: dict[object, Any] = {}

    def compile_for_either(*args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        request = inspect.signature(compile_for_host).bind(*args, **keywords).arguments
        if not (request["with_cuda"] or any(str(x).endswith((".cu", ".cuh")) for x in request["sources"])):
            return compile_for_host(*args, **keywords)
        if request["is_standalone"]:
            raise Unavailable("a standalone program is not emulated here. Run its sources with `workbench run`.")
        key = repr(request), *(Path(source).read_bytes() for source in request["sources"])
        if key not in loaded:
            loaded[key] = _load(request, ledger)
        return loaded[key]

    def run_backward(*args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        try:
            return run(*args, **keywords)
        except Exception:
            for server in _servers:
                server.end_backward()
            raise

    cpp_extension._jit_compile = compile_for_either
    run, torch.autograd._engine_run_backward = torch.autograd._engine_run_backward, run_backward
    setup_scripts.install()


def _options(request: Mapping[str, Any]) -> list[str]:
    """nvcc's, for all the sources. torch gives its options to a shell, which splits them."""

    def words(keyword: str) -> list[str]:
        return shlex.split(" ".join(request[keyword] or ()))

    host, device = words("extra_cflags"), [*cpp_extension.COMMON_NVCC_FLAGS, *words("extra_cuda_cflags")]
    host = [x if x.startswith(("-D", "-U", "-I")) else f"-Xcompiler={x}" for x in host if not x.startswith("-std")]
    return [
        *(f"-I{folder}" for folder in (include_folder(), *(request["extra_include_paths"] or ()))),
        f"-DTORCH_EXTENSION_NAME={request['name']}",
        *("-DTORCH_API_INCLUDE_EXTENSION_H", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"),
        *["-std=c++20"] * (not any(word.startswith(("-std", "--std")) for word in device)),
        *(*host, *device, *(word for word in words("extra_ldflags") if word.startswith(("-l", "-L")))),
        *(f"-L{TORCH / 'lib'}", "-lc10,torch,torch_cpu,torch_python"),
        *(str(source) for source in request["sources"] if not str(source).endswith((".h", ".cuh"))),
    ]


def _load(request: Mapping[str, Any], ledger: Ledger) -> Any:
    from workbench.dropin.programs import bridge, build, command
    from workbench.dropin.torch_extensions.calls import ExtensionServer

    __tracebackhide__ = True
    folder, name = Path(tempfile.mkdtemp()), request["name"]
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    try:
        build.build(command.Command.of(_options(request), ledger.settings.target)._replace(is_extension=True), folder)
    except CompileError as error:
        raise RuntimeError(f"Error building extension '{name}': {error}") from None
    server, known = ExtensionServer(ledger), _operators()
    try:
        bridge.load(folder, server)
    except OSError as error:
        if not (symbol := str(error).partition("undefined symbol: ")[2]):
            raise
        raise Unavailable(
            f"the extension {name} needs {full_name(symbol)}, which none of its sources defines. "
            "If that is a part of torch's CUDA build, the emulator has no stand-in for it."
        ) from None
    server.raise_first_error()
    _servers.append(server)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operator, key in _operators() - known:
            _serve_operator(operator, key, server.call)
    if not request["is_python_module"]:
        return str(folder / build.PROGRAM)
    specification = importlib.util.spec_from_file_location(name, folder / build.PROGRAM)
    assert specification
    assert specification.loader
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    _serve_functions(module, server.call)
    return module


def _serve_functions(owner: Any, call: Callable[..., Any]) -> None:
    """Replaces the functions of a module, and those of its classes and submodules."""
    for name, member in list(vars(owner).items()):
        if isinstance(member, type | types.ModuleType) and not name.startswith("__"):
            _serve_functions(member, call)
        elif isinstance(getattr(member, "__func__", member), types.BuiltinFunctionType) and name != "__new__":
            served = _served(getattr(owner, name), call)
            setattr(owner, name, staticmethod(served) if isinstance(member, staticmethod) else served)


def _served(function: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def served(*args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        return call(function, *args, **keywords)

    return served


def _operators() -> set[tuple[str, str]]:
    keys = "CUDA", "CompositeImplicitAutograd", "CompositeExplicitAutograd"
    return {(name, key) for key in keys for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)}


def _serve_operator(qualified: str, key: str, call: Callable[..., Any]) -> None:
    """Registers a C++ kernel again from Python, where `torch_dispatcher` chooses between the CPU's and the GPU's."""
    namespace, _, name = qualified.partition("::")
    _libraries.append(library := torch.library.Library(namespace, "IMPL"))
    has_own = key != "CUDA" or torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU")
    kernels = {x: torch.library.get_kernel(qualified, x) for x in ("CUDA", *["CPU"] * has_own)}
    for backend, kernel in kernels.items():
        keys = torch.DispatchKeySet(getattr(torch.DispatchKey, backend))
        library.impl(name, _served(functools.partial(kernel.call_boxed, keys), call), backend, allow_override=True)
