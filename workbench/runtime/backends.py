"""The three backends, and the device that runs each launch."""

from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

from workbench.compilers.nvrtc import require_nvrtc
from workbench.core.errors import Unavailable
from workbench.emulator.emulation import Emulation
from workbench.gpu.device import Gpu, why_no_gpu

if TYPE_CHECKING:
    from workbench.emulator.device import EmulatedDevice

Backend = Literal["spec", "ptx", "gpu"]
Device: TypeAlias = "Gpu | EmulatedDevice"
BACKENDS: tuple[Backend, ...] = get_args(Backend)


def why_unavailable(backend: Backend) -> str | None:
    """Why this machine cannot run the shipped kernels on `backend`, or None if it can."""
    try:
        if backend != "spec":
            require_nvrtc()
    except Unavailable as error:
        return str(error)
    return why_no_gpu() if backend == "gpu" else None


def choose_backend(backend: Backend | None, device: int | None, on_host: Backend = "spec") -> Backend:
    if backend is None:
        return on_host if device is None else "gpu"
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}. Use one of {BACKENDS}, or None to follow the arrays.")
    if backend == "gpu" and (reason := why_no_gpu()):
        raise Unavailable(
            f"backend 'gpu' is unavailable: {reason}. Use backend={on_host!r}, which gives the same bits."
        )
    return backend


def device_for(where: Gpu | Emulation | None) -> Device:
    return where if isinstance(where, Gpu) else emulator()


def emulator() -> "EmulatedDevice":
    from workbench.emulator.device import get_device  # The emulator's native side takes a second to import.

    return get_device()
