"""`torch.utils.cpp_extension`'s `load`, `load_inline` and `BuildExtension`, for extensions that have CUDA sources.

`build` compiles one as `programs` does any host code. `calls` lends it the tensors of each call.
"""

from workbench.dropin.torch_extensions.load import install

__all__ = ["install"]
