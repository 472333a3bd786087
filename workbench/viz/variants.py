"""A user's kernel under other compile-time choices: template arguments, macros, constexprs and constants."""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

from workbench.compilers.cuda import CudaSource
from workbench.compilers.names import stem
from workbench.core.tracebacks import hiding_frames
from workbench.runtime.kernel import CudaKernel, Kernel, SpecKernel, TritonKernel, cuda_kernels


class TemplateKernel(Kernel):
    """A template of a `%%cuda` cell that has no instance yet."""

    def __init__(self, source: CudaSource) -> None:
        self.source, self.name = source, stem(source.name)

    @hiding_frames
    def instance(self, **values: Any) -> CudaKernel:
        """Compiles it with these template arguments and macros, by name."""
        return cuda_kernels([self.source.varied(values)])[0]

    def launch(self, *_: Any, **__: Any) -> NoReturn:
        arguments = ", ".join(f"{name}=..." for name in self.source.template_parameters)
        raise TypeError(f"{self.name} is a template. Launch {self.name}.instance({arguments}).")


def is_compiled_in(kernel: Kernel, name: str) -> bool:
    return isinstance(kernel, CudaKernel | TemplateKernel) and kernel.source.takes(name)


def is_keyword(kernel: Kernel, name: str) -> bool:
    """Whether the kernel's launch takes this name: as a constant, one of Triton's options, or a keyword of ours."""
    names = [x.name for x in inspect.signature(Kernel.launch).parameters.values() if x.kind == x.KEYWORD_ONLY]
    if isinstance(kernel, TritonKernel):
        from workbench.compilers.triton import OPTIONS

        names += [*kernel.function.arg_names, *OPTIONS]
    if isinstance(kernel, SpecKernel):
        names += list(inspect.signature(kernel.function).parameters)[1:]
    return name in names


def variant(kernel: Kernel, setting: Mapping[str, Any]) -> tuple[Kernel, dict[str, Any]]:
    """The kernel to launch under a setting, and the keywords to launch it with."""
    compiled = {name: value for name, value in setting.items() if is_compiled_in(kernel, name)}
    keywords = {name: value for name, value in setting.items() if name not in compiled and is_keyword(kernel, name)}
    if isinstance(kernel, TemplateKernel) or (compiled and isinstance(kernel, CudaKernel)):
        kernel = TemplateKernel(kernel.source).instance(**compiled)
    return kernel, keywords
