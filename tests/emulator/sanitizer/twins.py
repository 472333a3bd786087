"""Loads a file of CUDA kernels, each of which is correct unless its template argument BUG is set."""

import functools
import re
from pathlib import Path

import workbench as wb


class Twins:
    def __init__(self, file, parameters):
        self._text, self._parameters = Path(__file__).with_name(file).read_text("utf-8"), parameters
        self.names = re.findall(r"^KERNEL\((\w+)\)", self._text, re.MULTILINE)
        self.kernel = functools.cache(self._kernel)

    @functools.cached_property
    def _ptx(self):
        """Every instance, from one compilation."""
        instances = (f"template __global__ void {x}<{bug}>({self._parameters});" for x in self.names for bug in "01")
        return wb.Kernel.from_cuda(self._text + "".join(instances), f"{self.names[0]}<0>").ptx

    def _kernel(self, name, bug):
        return wb.Kernel.from_ptx(self._ptx, re.search(rf"_Z{len(name)}{name}ILb{int(bug)}\w+", self._ptx)[0])

    def marked_lines(self, name, mark="// !"):
        """The numbers of a kernel's lines that end in the mark."""
        start = self._text.index(f"KERNEL({name})")
        body = self._text[start : self._text.index("\n}\n", start)].split("\n")
        return {n for n, line in enumerate(body, self._text.count("\n", 0, start) + 1) if line.endswith(mark)}
