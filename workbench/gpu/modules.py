"""Modules on a GPU, and the launch of one of their kernels."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from workbench.core.errors import InvalidConfig
from workbench.core.launch import Geometry
from workbench.core.targets import MAX_CLUSTER, Target
from workbench.gpu.driver import Context, checked

_REFUSALS = {
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "a block needs too many registers. Use fewer threads, or __launch_bounds__",
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "the grid cannot be resident at once. Use fewer blocks",
    "CUDA_ERROR_INVALID_CLUSTER_SIZE": "it has no room for a cluster of these blocks. Use a smaller one",
}


class GpuModule:
    """A cubin with its variables. Collecting it unloads it, unless a graph has captured a kernel of it."""

    def __init__(self, context: Context, target: Target, cubin: bytes) -> None:
        self._context, self._target, self._is_captured = context, target, False
        self._functions: dict[str, Any] = {}
        with context.entered() as cu:
            self._handle = checked(cu.cuModuleLoadData(cubin))
        context.release_with(self, cu.cuModuleUnload, self._handle)

    def function(self, entry: str) -> Any:
        """Its handle. It may take all of a block's shared memory, and run in the largest clusters."""
        if entry not in self._functions:
            with self._context.entered() as cu:
                handle, names = checked(cu.cuModuleGetFunction(self._handle, entry.encode())), cu.CUfunction_attribute
                dynamic = self._target.shared_bytes - self._attribute(handle, "SHARED_SIZE_BYTES")
                checked(cu.cuFuncSetAttribute(handle, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
                if self._target.architecture.largest_cluster > MAX_CLUSTER:
                    checked(cu.cuFuncSetAttribute(handle, names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
            self._functions[entry] = handle
        return self._functions[entry]

    def static_shared(self, entry: str) -> int:
        return self._attribute(self.function(entry), "SHARED_SIZE_BYTES")

    def _attribute(self, handle: Any, name: str) -> int:
        with self._context.entered() as cu:
            return int(
                checked(cu.cuFuncGetAttribute(getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), handle))
            )

    def variable(self, symbol: str) -> int:
        """Its address, once the launches that may use it have ended."""
        with self._context.entered() as cu:
            checked(cu.cuCtxSynchronize())
            return int(checked(cu.cuModuleGetGlobal(self._handle, symbol.encode())))

    def launch(self, entry: str, geometry: Geometry, arguments: Sequence[bytes], stream: int) -> None:
        buffers = [*map(ctypes.create_string_buffer, arguments)]
        with self._context.entered():
            self.launcher(entry, geometry, [*map(ctypes.addressof, buffers)], buffers)(stream)

    def launcher(
        self, entry: str, geometry: Geometry, addresses: Sequence[int], owner: object
    ) -> Callable[[int], None]:
        """A function that launches on a stream, with the arguments that then lie at these addresses in `owner`."""
        cu, function = self._context.cu, self.function(entry)
        table, config = (ctypes.c_void_p * max(len(addresses), 1))(*addresses), configuration(cu, geometry)
        launch, table_at, latest = cu.cuLaunchKernelEx, ctypes.addressof(table), 0

        def issue(stream: int, _: object = (table, owner)) -> None:
            nonlocal latest
            if stream != latest:
                config.hStream = latest = stream
            # The null stream cannot be captured. Asking without a context fails, and then counts as a maybe.
            if stream and not self._is_captured and any(cu.cuStreamIsCapturing(stream)):
                self._keep_if_captured(stream)
            if launch(config, function, table_at, 0)[0]:
                with self._context.entered():  # Another context, or none, may be current.
                    self._raise_refusal(launch(config, function, table_at, 0))

        return issue

    def _keep_if_captured(self, stream: int) -> None:
        if self._context.is_capturing(stream):
            self._context.captured.append(self)
            self._is_captured = True

    def _raise_refusal(self, returned: Any) -> None:
        if returned[0].name in _REFUSALS:
            raise InvalidConfig(f"{self._target.name} refuses this launch: {_REFUSALS[returned[0].name]}.")
        checked(returned)


def configuration(cu: Any, geometry: Geometry) -> Any:
    config, attributes = cu.CUlaunchConfig(), []
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes = geometry.shared_bytes
    if geometry.cluster:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id, extents = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, attribute.value.clusterDim
        extents.x, extents.y, extents.z = geometry.cluster
    if geometry.cooperative:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id, attribute.value.cooperative = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    if geometry.dependent:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config
