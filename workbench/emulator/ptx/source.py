"""Maps PTX back to its source: the lines of an instruction, and the types of shared arrays."""

import functools
import os
from collections.abc import Mapping
from pathlib import PurePath

from workbench.core.cxx import source_name
from workbench.core.layouts import Layout
from workbench.emulator.machine.faults import SourceLine
from workbench.emulator.ptx.declarations import Declarations
from workbench.emulator.ptx.syntax import Instruction, ParsedFunction, ParsedModule
from workbench.emulator.sanitizer.watch import Lines


class SourceMap:
    def __init__(self, module: ParsedModule, entry: ParsedFunction, texts: Mapping[str, str], *, triton: bool) -> None:
        """`texts` holds the source files, by name or by resolved path. The PTX itself is under "PTX"."""
        self._module, self._entry = module, entry
        self.triton = triton  # Triton replicates small tensors across threads, which the sanitizer must allow for.
        names = [PurePath(file).name for file in texts]
        self._shown = {
            file: name if PurePath(file).is_absolute() and names.count(name) == 1 and not triton else file
            for file, name in zip(texts, names, strict=True)
        }
        self._texts = {self._shown[file]: text for file, text in texts.items()}
        self._split = functools.cache(lambda file: self._texts[file].split("\n"))
        self._file = functools.cache(self._file_name)
        self.shared_layout = functools.cache(self._shared_layout)

    def lines(self, instruction: Instruction) -> Lines:
        """An instruction's source line, and then the calls at which it was inlined, leaving out those in libraries.

        Without line information, this is its line in the PTX.
        """
        chain, location = [], instruction.location
        while location:
            chain += [(self._file(location.file), location.line)] * (location.line > 0)
            location = location.inlined_at
        places = [place for place in chain if place[0] == chain[-1][0] or place[0] in self._texts]
        has_library = any(file not in self._texts for file, _ in chain)
        return tuple(
            SourceLine(file, number, source_name(self._entry.name), self._text(file, number), has_library)
            for file, number in places or [("PTX", instruction.line)]
        )

    @property
    def own_file(self) -> str:
        """The name of the file that holds the kernel."""
        return self._file(self._entry.location.file) if self._entry.location else "PTX"

    def _file_name(self, number: int) -> str:
        """The name to show for a `.file`. The compiler puts its working directory before the name of a source text."""
        file = self._module.files.get(number, "?")
        if (path := file if file in self._shown else os.path.realpath(file)) in self._shown:
            return self._shown[path]
        return next((name for name in self._shown if file.replace("\\", "/").endswith(f"/{name}")), file)

    def _text(self, file: str, number: int) -> str | None:
        return "".join(self._split(file)[number - 1 : number]) if file in self._texts else None

    def _shared_layout(self, name: str, size: int) -> Layout | None:
        """A shared array's layout, from the kernel's own declaration of it, or else from others that all agree."""
        line = self._entry.location.line if self._entry.location else None
        found: list[tuple[bool, Layout | None]] = []
        for file, text in self._texts.items():
            if file != "PTX" and name in text:
                declarations = Declarations(text, self._entry.name, line if file == self.own_file else None)
                found += declarations.layouts(name, size)
        layouts = [layout for own, layout in found if own][:1] or {layout for _, layout in found}
        return next(iter(layouts)) if len(layouts) == 1 else None
