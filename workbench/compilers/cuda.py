"""Users' CUDA C++: the compiler that takes it, the kernel that is meant, and the types of its parameters."""

import codecs
import contextlib
import copy
import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from workbench.compilers import headers
from workbench.compilers.binary import Binary, Source
from workbench.compilers.flags import Flags
from workbench.compilers.names import (
    Declaration,
    address_of,
    answers_to,
    completed,
    declarations_in,
    listing,
    stem,
    template_arguments,
    template_parameters,
)
from workbench.compilers.nvcc import compile_with_nvcc
from workbench.compilers.nvrtc import compile_kernel
from workbench.core.cache import digest
from workbench.core.cxx import code_of, full_name
from workbench.core.dtypes import BF16, BOOL, F16, F32, F64, FP8, INTEGERS, DType
from workbench.core.errors import CompileError, CompileWarning, Unavailable, warn
from workbench.core.layouts import Shape
from workbench.core.signature import Nesting, Parameter, Type, number_type, pointer_to
from workbench.core.targets import H100, as_target

_COMPILERS = {"auto": ("nvrtc", "nvcc"), "nvrtc": ("nvrtc",), "nvcc": ("nvcc",)}
_NUMBERED: tuple[DType | None, ...] = (None, F16, BF16, F32, F64, BOOL, *INTEGERS, *FP8)  # as in describe_types.h
# Under nvcc every file has INFINITY and M_PI, and on Linux __int128, so NVRTC gets them too. Our own header goes
# before the macros that the user's text defines.
_IMPLICIT = ("--pre-include=math.h", "--pre-include=describe_types.h", *["--device-int128"] * (sys.platform == "linux"))
_NEEDS_BLACKWELL = re.compile(r"\.target|sm_?1\d\d|blackwell|__CUDA_ARCH", re.IGNORECASE)
_Built = TypeVar("_Built")


def for_some_card(build: Callable[[str], _Built]) -> _Built:
    """Builds for Hopper, before any target is known; or for Blackwell, if the compiler's error asks for that."""
    try:
        return build(H100.arch)
    except CompileError as error:
        for name in ("B200", "RTX5090") if _NEEDS_BLACKWELL.search(str(error)) else ():
            with contextlib.suppress(CompileError):
                return build(as_target(name).arch)
        raise


class CudaSource:
    """One kernel of a CUDA source. Headers are looked for in `folder`, or without one in the working directory."""

    def __init__(
        self,
        text: str,
        file: str,
        name: str | None,
        options: str | Sequence[str],
        folder: Path | None,
        compiler: str = "auto",
    ) -> None:
        if compiler not in _COMPILERS:
            raise ValueError(f"unknown compiler {compiler!r}. Use one of {', '.join(map(repr, _COMPILERS))}.")
        self.arguments = text, file, name, options, folder, compiler
        self.text, self.file, self._name, self._flags = text, file, name, Flags.of(options)
        self._path = str(folder / file) if folder else file  # NVRTC looks for headers beside this first.
        self._folder, self._compilers = folder or Path.cwd(), _COMPILERS[compiler]
        self.texts = {**headers.own_texts(text, self._folder, self._included().files), file: text}
        self._warned: set[str] = set()
        self._declared = [declared for text in self.texts.values() for declared in declarations_in(text)]

    @property
    def compiler(self) -> str:
        """The compiler to try first. After one has accepted the text, no other is tried."""
        return self._compilers[0]

    @property
    def name(self) -> str:
        self._name = self._name or self._only_kernel()
        return self._name

    @property
    def template_parameters(self) -> dict[str, str | None]:
        declared = (x for x in self._declared if x.template and answers_to(self.name, x.name))
        return next((template_parameters(x, self.name) for x in declared), {})

    def takes(self, name: str) -> bool:
        """Whether `varied` can set this name: a template parameter, or an upper-case word of the text."""
        is_macro = name.isupper() and any(re.search(rf"\b{re.escape(name)}\b", code_of(x)) for x in self.texts.values())
        return name in self.template_parameters or is_macro or any(_macro(x) == name for x in self._flags.macros)

    def varied(self, values: Mapping[str, object]) -> "CudaSource":
        """The same kernel with other template arguments and macros."""
        given = {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in values.items()}
        arguments = {name: given.pop(name, old) for name, old in self.template_parameters.items()}
        if missing := [name for name, value in arguments.items() if value is None]:
            raise TypeError(f"{stem(self.name)} needs a value for its template parameter {missing[0]}.")
        for name in given:
            if not self.takes(name):
                raise TypeError(f"{stem(self.name)} has no template parameter or macro {name}.")
            if re.search(rf"#\s*define\s+{name}\b", self.text) and not re.search(
                rf"(ifndef|defined)\W+{name}\b", self.text
            ):
                raise ValueError(f"the source defines {name} itself. Put that line inside #ifndef {name}.")
        kept = (macro for macro in self._flags.macros if _macro(macro) not in given)
        source = copy.copy(self)
        source._flags = self._flags._replace(macros=(*kept, *(f"-D{name}={value}" for name, value in given.items())))
        if arguments:
            source._name = f"{stem(self.name)}<{', '.join(str(value).strip() for value in arguments.values())}>"
        return source

    def _included(self) -> headers.Included:
        before = "".join(f'#include "{name}"\n' for name in self._flags.included)
        return headers.included_by(before + self.text, self._folder, self._flags.folders)

    def _compile(self, arch: str, *expressions: str, more: str = "") -> Binary:
        included, errors = self._included(), {}  # Read again, since a header may have changed.
        if any('"' in str(path) for path in (self._path, self._folder, *included.files)):
            # The assembler cannot read the escape that the compilers write for a quote, so `assemble` mends it first.
            arch = arch.replace("sm_", "compute_")
        key = digest(included.files) if included.complete else None
        source = Source(self._path, f"{self.text}\n{more}\n", expressions, (), (), key)
        for compiler in self._compilers:
            try:
                if compiler == "nvrtc":
                    binary = self._with_nvrtc(source, included.files, arch)
                else:
                    binary = compile_with_nvcc(source, self._flags, self._folder, included.names, arch)
            except (CompileError, Unavailable) as error:
                errors[compiler] = error
            else:
                self._compilers = (compiler,)
                return binary
        raise _refusal(errors)

    def _with_nvrtc(self, source: Source, files: dict[Path, bytes], arch: str) -> Binary:
        flags, own = self._flags, {"": source.text}
        if any(data.startswith(codecs.BOM_UTF8) for data in files.values()):  # NVRTC cannot read a byte order mark.
            own = headers.in_memory(source.text, self._folder, flags.folders, files)
        options = (
            *_IMPLICIT,
            *(f"--pre-include={name}" for name in flags.included),
            *flags.macros,
            *flags.others,
            *(f"-I{path}" for path in (*flags.folders, *headers.toolkit_folders(), *[self._folder] * bool(files))),
        )
        source = source._replace(text=own.pop(""), headers=(*headers.stand_ins(), *own.items()), options=options)
        return compile_kernel(source, arch)

    def kernels(self) -> list[str]:
        """The names of the kernels that the text defines or instantiates, and of its templates without an instance."""
        return listing(re.findall(r"\.entry\s+([\w$]+)", for_some_card(self._compile).ptx), self._declared)

    def _only_kernel(self) -> str:
        plain = len(self._declared) == 1 and not re.search(r"\b(template|define)\b|#\s*include\s*\"", self.text)
        found = [self._declared[0].name] if plain and len(self.texts) == 1 else self.kernels()
        if len(found) != 1 or found[0].endswith("<...>"):
            raise ValueError("say which kernel is meant with name=. " * bool(found) + self._listing(found))
        return found[0]

    def _listing(self, kernels: Sequence[str]) -> str:
        return f"{self.file} has {', '.join(kernels) or 'no __global__ function'}."

    def compile(self, arch: str) -> tuple[Binary, list[Parameter] | None]:
        """The kernel's module and its parameters. A mangled name gives None for those, since C++ cannot name it."""
        if self.name.startswith("_Z"):
            self._warn(binary := self._compile(arch))
            return binary._replace(names=(self.name,)), None
        address = address_of(self.name)
        try:
            binary = self._compile(arch, address, _shown(f"decltype(workbench_types::parameters({address}))"))
        except CompileError as error:
            self._name = self._in_full(error)
            return self.compile(arch)
        self._warn(binary)
        types = [*map(_type, _numbers_in(binary.names[1]))]
        return binary, [
            Parameter(name, declared, functools.cache(functools.partial(self._fields, arch, position)))
            for position, (name, declared) in enumerate(
                zip(self._declaration(binary, len(types)).parameters, types, strict=True)
            )
        ]

    def _in_full(self, error: CompileError) -> str:
        """Completes a kernel's name that the compiler has refused, or raises an error that lists the kernels."""
        kernels = self.kernels()  # If the error is in the user's text, this raises it without our additions.
        if (name := completed(self.name, kernels)) != self.name and not name.endswith("<...>"):
            return name
        if not (fitting := [kernel for kernel in kernels if answers_to(kernel, self.name)]):
            raise CompileError(f"no kernel is named {self.name}. {self._listing(kernels)}") from None
        if self.name == stem(self.name) and self.name not in fitting:
            raise CompileError(f"say which {self.name} is meant. {self._listing(kernels)}") from None
        raise error

    def _warn(self, binary: Binary) -> None:
        for text in binary.warnings:
            if text not in self._warned:
                self._warned.add(text)
                warn(CompileWarning(text))

    def _declaration(self, binary: Binary, count: int) -> Declaration:
        """Of overloads with `count` parameters, the entry is the first whose parameters end at its line or later."""
        start = re.search(rf"\.entry {re.escape(binary.entry)}\(.*?\.loc\s+\d+ (\d+)", binary.ptx, re.DOTALL)
        name, line = full_name(binary.entry), int(start[1]) if start else 0
        fitting = [x for x in self._declared if answers_to(name, x.name) and len(x.parameters) == count]
        numbered = Declaration(name, "", [str(position + 1) for position in range(count)], [], line)
        found = min(fitting, key=lambda x: (x.line < line, x.line), default=numbered)
        # Default arguments may stand in a prototype instead.
        return found._replace(defaults=found.defaults or next((x.defaults for x in fitting if x.is_prototype), []))

    def defaults(self, binary: Binary, count: int) -> list[Callable[[], Binary]]:
        """For each default argument, a function that compiles a small kernel which stores that argument's bytes."""
        declared = self._declaration(binary, count)
        first = count - len(declared.defaults)
        return [
            functools.partial(self._storing, binary, declared, position, expression)
            for position, expression in enumerate(declared.defaults, first)
        ]

    def _storing(self, binary: Binary, declared: Declaration, position: int, expression: str) -> Binary:
        """Compiles that kernel. The expression goes in the real kernel's namespace, under its template parameters."""
        scope = declared.name.rpartition("::")[0]
        holder = (
            f"{declared.template} struct workbench_default {{ template <class Declared> "
            f"static __device__ Declared like(Declared&) {{ return {expression}\n; }} }};"
        )
        like = f"{scope}::workbench_default{template_arguments(full_name(binary.entry))}::like"
        kernel = (
            f"__global__ void workbench_store(void* to) {{ using Declared = decltype({like}(workbench_types::parameter"
            f"<{position}>({address_of(self.name)}))); Declared value = {like}(*(Declared*)to); "
            "memcpy(to, &value, sizeof value); }"
        )
        return self._compile(
            H100.arch, "&workbench_store", more=f"{f'namespace {scope} {{ {holder} }}' if scope else holder}\n{kernel}"
        )

    def together(self, names: Sequence[str], arch: str) -> Binary:
        """Compiles these kernels into one module. Their names must be complete."""
        return self._compile(arch, *map(address_of, names))

    def variable(self, name: str) -> tuple[Type, Shape, bool]:
        """A variable's element type and shape, and whether it is const."""
        shown = _shown(f"workbench_types::Shaped<decltype(::{name})>::Described")
        description, is_const, *shape = _numbers_in(for_some_card(lambda arch: self._compile(arch, shown)).names[0])
        return _type(description), tuple(shape), bool(is_const)

    def _fields(self, arch: str, position: int, nesting: Nesting) -> list[Type]:
        """The types of a struct parameter's fields. Structured bindings take it apart, so a wrong `nesting` fails."""
        bindings, names = [], []

        def bind(whole: str, shape: Nesting) -> None:
            parts = [f"{whole}_{index}" for index in range(len(shape))]
            bindings.append(f"auto& [{', '.join(parts)}] = {whole};")
            for part, inner in zip(parts, shape, strict=True):
                names.append(f"decltype({part})")
                if inner is not None:
                    bind(part, inner)

        bind("workbench_part", nesting)
        function = (
            f"template <class Subject> auto workbench_fields(Subject& workbench_part) {{ {' '.join(bindings)} "
            f"return workbench_types::Described<{', '.join(names)}>(); }}"
        )
        shown = _shown(f"decltype(workbench_fields(workbench_types::parameter<{position}>({address_of(self.name)})))")
        try:
            return [*map(_type, _numbers_in(self._compile(arch, shown, more=function).names[0]))]
        except CompileError:
            raise TypeError(
                f"a tuple of {len(nesting)} does not match its public fields. Give each field an item, and each "
                "array or inner struct a tuple; or pass a NumPy structured scalar"
            ) from None


def _macro(option: str) -> str:
    return option[2:].partition("=")[0]


def _shown(numbers: str) -> str:
    return f"&workbench_types::show<{numbers}>"


def _numbers_in(mangled: str) -> list[int]:
    return [*map(int, re.findall(r"Lx(\d+)E", mangled))]


def _type(description: int) -> Type:
    """Unpacks a `Description` of describe_types.h."""
    if description >> 5 & 7:
        return pointer_to(_type(pointee) if (pointee := description - (1 << 5)) else None)
    dtype = _NUMBERED[description & 15]
    if description & 16 or dtype is None:
        return Type("struct", description >> 24, description >> 8 & 0xFFFF, element=dtype)
    return number_type(dtype)


def _refusal(errors: dict[str, CompileError | Unavailable]) -> Exception:
    """One error for all the compilers tried. It has the last one's log, and names anything that is not installed."""
    logs = [str(error).rstrip() for error in errors.values() if isinstance(error, CompileError)]
    absent = [str(error) for error in errors.values() if isinstance(error, Unavailable)]
    if not logs:
        return Unavailable("\n".join(absent))
    if isinstance(errors.get("nvcc"), CompileError):
        absent = []
        if len(logs) > 1 and "nvcc fatal" in logs[1]:  # An option may be valid for NVRTC alone.
            logs[1] += f"\nNVRTC, which was tried first: {logs[0]}"
    else:
        absent = ["NVRTC compiles device code alone; host code and the host's headers need nvcc.", *absent]
    if cure := headers.where_to_get(logs[-1]):
        return Unavailable("\n".join([cure, logs[-1], *absent]))
    return CompileError("\n".join([logs[-1], *absent]))
