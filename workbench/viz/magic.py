"""The `%%cuda` cell magic, which `%load_ext workbench` adds."""

import keyword
import re
import shlex
from collections import defaultdict
from typing import Any, NamedTuple

from workbench.compilers.cuda import CudaSource
from workbench.compilers.flags import Flags
from workbench.compilers.names import stem
from workbench.core.errors import CompileError, Unavailable
from workbench.runtime.kernel import Kernel, cuda_kernels
from workbench.viz.variants import TemplateKernel

_WITH_A_VALUE = re.compile(
    r"--?(arch|gpu-architecture|gencode|generate-code|code|std|maxrregcount|Xptxas|ptxas-options|fmad|ftz|prec-\w+)"
)


class Cell(NamedTuple):
    kernels: dict[str, Kernel]  # by their Python names
    remarks: list[str]  # on the kernels that have no such name


def _split(line: str) -> tuple[list[str], dict[str, str]]:
    """The compiler's options, and the C++ name for each Python name that the line gives."""
    words, joined = iter(shlex.split(line)), []
    for word in words:
        joined.append(f"{word}={next(words, '')}" if _WITH_A_VALUE.fullmatch(word) else word)
    named = [word for word in Flags.of(joined).others if not word.startswith("-")]  # not the N=4 of -D N=4
    names = {}
    for word in named:
        variable, _, names[variable] = word.partition("=")
        if not (names[variable] and variable.isidentifier()) or keyword.iskeyword(variable):
            raise CompileError(f"%%cuda takes options such as -DN=4, and names such as 'four=scale<4>'; not {word!r}.")
    return [word for word in joined if word not in named], names


def compile_cell(line: str, text: str, file: str = "cell.cu") -> Cell:
    """`line` holds the compiler's options, and a `name=kernel` for each kernel that needs a name of its own."""
    options, given = _split(line)
    namesakes, names, remarks = defaultdict[str, list[str]](list), {}, []
    for name in CudaSource(text, file, None, options, None).kernels():
        namesakes[stem(name).rpartition("::")[2]].append(name)
    for short, found in namesakes.items():
        if len(found) == 1:
            names[short + "_" * keyword.iskeyword(short)] = found[0]
        elif left := [x for x in found if x.replace(" ", "") not in {name.replace(" ", "") for name in given.values()}]:
            remarks.append(f'{short} is ambiguous. Name {" and ".join(left)}, as in: %%cuda "mine={left[0]}"')
    sources = {variable: CudaSource(text, file, name, options, None) for variable, name in (names | given).items()}
    if not sources:
        raise CompileError("\n".join(remarks) or "the cell has no kernel. Declare one with __global__.")
    templates = {variable: TemplateKernel(x) for variable, x in sources.items() if x.name.endswith("<...>")}
    whole = {variable: source for variable, source in sources.items() if variable not in templates}
    return Cell(
        {**dict(zip(whole, cuda_kernels([*whole.values()]) if whole else [], strict=True)), **templates}, remarks
    )


def _gone(names: list[str]) -> list[str]:
    return [f"No longer defined: {', '.join(names)}."] * bool(names)


class _Magic:
    def __init__(self, shell: Any) -> None:
        self._shell, self._raw, self._cell_id = shell, "", None
        self._bound: dict[str, tuple[Kernel, str | None]] = {}  # with the id of the cell that made each

    def before_cell(self, info: Any) -> None:
        self._raw, self._cell_id = info.raw_cell, getattr(info, "cell_id", None)

    def cuda(self, line: str, cell: str) -> None:
        """Compiles the cell as CUDA C++, and makes each kernel a `wb.Kernel` of its name.

        %%cuda [-DN=4 ...] [four=scale<4> ...]
        """
        dropped = self._unbind(f"{line}\n{cell}")
        above = re.match(r"\s*(?=%%cuda)|", self._raw)
        assert above
        try:
            kernels, remarks = compile_cell(
                line, "\n" * (above[0].count("\n") + 1) + cell
            )  # to keep the lines' numbers
        except (CompileError, Unavailable, ValueError) as error:
            lines = [f"{type(error).__name__}: {error}", *_gone(dropped)]
            vars(error)["_render_traceback_"] = lambda: lines  # Python's frames are noise here
            raise
        self._shell.push(kernels)
        remarks += _gone([name for name in dropped if name not in kernels])
        self._bound |= {name: (kernel, self._cell_id) for name, kernel in kernels.items()}
        print("\n".join([*(f"{name} = {kernel!r}" for name, kernel in kernels.items()), *remarks]))

    def _unbind(self, text: str) -> list[str]:
        """Deletes the kernels that this cell made last time or is about to replace, so that no stale one can run."""
        dropped = []
        for name, (kernel, cell_id) in list(self._bound.items()):
            named = re.search(rf"(\bvoid|\))\s+{name.removesuffix('_')}_?\s*\(|\A[^\n]*\b{name}=", text)
            if named or (cell_id and cell_id == self._cell_id):
                del self._bound[name]
                if self._shell.user_ns.get(name) is kernel:
                    del self._shell.user_ns[name]
                    dropped.append(name)
        return dropped


def register(shell: Any) -> None:
    magic = _Magic(shell)
    shell.events.register("pre_run_cell", magic.before_cell)
    shell.register_magic_function(magic.cuda, "cell", "cuda")
