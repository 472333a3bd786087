"""The `%%cuda` cell magic, which `%load_ext workbench` adds."""

import keyword
import shlex
from typing import Any

from workbench.compilers.cuda import CudaSource
from workbench.compilers.flags import Flags
from workbench.core.errors import CompileError
from workbench.runtime.kernel import Kernel, cuda_kernels


def kernels_in(line: str, cell: str, file: str) -> dict[str, Kernel]:
    """Compiles a cell, and returns its kernels by their Python names.

    `line` holds the compiler's options, and a `name=kernel<arguments>` for each instance of a template.
    """
    words, text = shlex.split(line), f"\n{cell}"  # the magic is the cell's line 1
    # Which leaves out the N=4 of -D N=4.
    instances = [word for word in Flags.of(words).others if not word.startswith("-")]
    options = [word for word in words if word not in instances]
    declared = CudaSource(text, file, None, options, None).kernels()
    names = {name.rpartition("::")[2]: name for name in declared if not name.endswith((">", ")"))}
    for word in instances:
        variable, _, name = word.partition("=")
        if not (name and variable.isidentifier()) or keyword.iskeyword(variable):
            raise CompileError(f"%%cuda takes options such as -DN=4, and names such as 'four=scale<4>'; not {word!r}.")
        names[variable] = name
    if not names:
        cure = "Name an instance, as in: %%cuda four=scale<4>" if declared else "Declare one with __global__."
        raise CompileError(f"the cell has {', '.join(declared) or 'no kernel'}, and nothing to launch. {cure}")
    kernels = cuda_kernels([CudaSource(text, file, name, options, None) for name in names.values()])
    return {name + "_" * keyword.iskeyword(name): kernel for name, kernel in zip(names, kernels, strict=True)}


def register(shell: Any) -> None:
    def cuda(line: str, cell: str) -> None:
        """Compiles the cell as CUDA C++, and makes each kernel a `wb.Kernel` of its name.

        %%cuda [-DN=4 ...] [four=scale<4> ...]
        """
        try:
            kernels = kernels_in(line, cell, "cell.cu")
        except CompileError as error:
            message = str(error)
            vars(error)["_render_traceback_"] = lambda: [f"CompileError: {message}"]  # Python's frames are noise here
            raise
        shell.push(kernels)
        print("\n".join(f"{name} = {kernel!r}" for name, kernel in kernels.items()))

    shell.register_magic_function(cuda, "cell")
