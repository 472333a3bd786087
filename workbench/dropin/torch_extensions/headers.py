"""The headers through which an extension sees the emulated GPU. They come ahead of torch's on the include path."""

import shutil
import tempfile
from pathlib import Path

import torch

from workbench.core.cache import cache_folder, digest
from workbench.core.errors import Unavailable

TORCH = Path(torch.__file__).parent
# These need libraries that only a CUDA build of torch has, and that talk to the real runtime.
_STAND_INS = {
    "workbench_torch.h": (
        *(f"ATen/cuda/{name}.h" for name in ("CUDAContext", "CUDAContextLight", "CUDAEvent", "Exceptions")),
        *(f"c10/cuda/CUDA{x}.h" for x in ("CachingAllocator", "Event", "Exception", "Functions", "Guard", "Stream")),
    ),
    "workbench_generator.h": ("ATen/cuda/CUDAGeneratorImpl.h", "ATen/cuda/CUDAGraphsUtils.cuh"),
}
_ASK = 'extern "C" int __cudaIsOnDevice(const void* storage);\n'
# A tensor answers these questions inline, so an edited copy of a header changes the answers for the extension alone.
_EDITS = {
    "ATen/core/TensorBase.h": {
        "#pragma once\n": f"#pragma once\n{_ASK}",
        "return impl_->is_cuda();": "return has_storage() && __cudaIsOnDevice(storage().unsafeGetStorageImpl());",
        "return impl_->is_cpu();": "return impl_->is_cpu() && !is_cuda();",
        "return impl_->device();": "return is_cuda() ? Device(kCUDA, 0) : impl_->device();",
        "return impl_->get_device();": "return device().index();",
    },
    "ATen/core/TensorBody.h": {
        "dispatchKeyToBackend(legacy": "is_cuda() ? Backend::CUDA : dispatchKeyToBackend(legacy"
    },
    "c10/core/impl/VirtualGuardImpl.h": {
        "getDeviceGuardImpl(device_type)": "getDeviceGuardImpl(device_type == kCUDA ? kCPU : device_type)"
    },
}


def include_folder() -> Path:
    texts = {name: _edited(name, edits) for name, edits in _EDITS.items()}
    for ours, replaced in _STAND_INS.items():
        texts |= dict.fromkeys(replaced, f"#include <{ours}>\n")
        texts[ours] = Path(__file__).with_name(ours).read_text("utf-8")
    folder = cache_folder() / f"torch-{digest(texts)}"
    if not all((folder / name).is_file() for name in texts):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder, delete=False) as file:
                file.write(text)
            shutil.move(file.name, folder / name)  # Another process may be compiling with it.
    return folder


def _edited(name: str, edits: dict[str, str]) -> str:
    text = (TORCH / "include" / name).read_text("utf-8")
    for old, new in edits.items():
        if old not in text:
            raise Unavailable(f"extensions cannot be emulated with torch {torch.__version__}, whose {name} is unknown.")
        text = text.replace(old, new, 1)
    return text
