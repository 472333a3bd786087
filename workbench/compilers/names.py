"""Finding kernels by their C++ names, among those that a source declares and those that it compiles to."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from workbench.core.cxx import code_of, full_name, source_name

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_KERNEL = rf"\b__global__\b(?:[^(;{{]*?\b__\w+__\s*{_PARENTHESES})*[^(;{{]*?(?P<name>\w+)\s*(?P<list>{_PARENTHESES})"
_STRUCTURE = re.compile(rf"{_KERNEL}|\bnamespace\s+(?P<space>[\w:]+)\s*\{{|\btemplate\b|[{{}};]")
_PROTOTYPE_END = re.compile(r"\s*;")
_BRACKETED = re.compile(r"(?<!<)<(?![<=])[^<>=()]*>|\[[^\[\]]*\]|\([^()]*\)|\{[^{}]*\}")
_SIGNATURE = re.compile(rf"(.*?)\s*({_PARENTHESES})?", re.DOTALL)
_OF_THE_TOOLKIT = re.compile(r"(cub|cute|thrust|cuda|std|cooperative_groups|workbench_types)::|__|\$|vtable |typeinfo ")


class Declaration(NamedTuple):
    name: str  # with its namespaces
    template: str  # its heading, such as "template <int N>"; empty for a plain kernel
    parameters: list[str]
    defaults: list[str]  # the default arguments of its last parameters
    line: int
    is_prototype: bool = False


def declarations_in(text: str) -> Iterator[Declaration]:
    """Finds the `__global__` functions in a source.

    It is not preprocessed, so the result is a hint and may miss some.
    """
    code = code_of(text)
    scopes, template = list[str | None](), ""
    for found in _STRUCTURE.finditer(code):
        if found["name"]:
            name, (start, end) = "::".join([*filter(None, scopes), found["name"]]), found.span("list")
            names, defaults = _parameters(code[start + 1 : end - 1], text[start + 1 : end - 1])
            is_prototype = _PROTOTYPE_END.match(code, end) is not None
            yield Declaration(name, template, names, defaults, code.count("\n", 0, end) + 1, is_prototype)
        elif found[0].endswith("{"):
            scopes.append(found["space"])
        elif found[0] == "}":
            del scopes[-1:]
        template = _template_heading(code, found.start()) if found[0] == "template" else ""


def _template_heading(code: str, start: int) -> str:
    depth = 0
    for bracket in re.compile(rf"{_PARENTHESES}|<<|[<>;{{]").finditer(code, start):
        depth += {"<": 1, ">": -1}.get(bracket[0], 0)
        if not depth:
            return code[start : bracket.end()]
    return "template"


def _parameters(code: str, text: str) -> tuple[list[str], list[str]]:
    """Parses a parameter list into its names and its default arguments.

    `code` is `text` without comments and literals.
    """
    code = re.sub(r"\((\s*[*&][\w\s]*)\)", r" \1 ", code)  # as in float (*rows)[4]
    while (flat := _BRACKETED.sub(lambda found: " " * len(found[0]), code)) != code:
        code = flat
    parts = list(re.finditer(r"(?:^|,)([^,=]*)(=[^,]*)?", code))
    names = [(re.findall(r"\w+", part[1]) or ["?"])[-1] for part in parts]
    return names, [text[part.start(2) + 1 : part.end(2)] for part in parts if part[2]]


def listing(entries: Iterable[str], declared: Iterable[Declaration]) -> list[str]:
    """Lists a source's kernels by the names that a user can ask for.

    An overload has its parameters, as in "scale(float*)", and a template that has no instance is "gemv<...>".
    """
    made = [_split(name) for name in map(full_name, entries) if is_users(name)]
    names = [name for name, _ in made]
    templates = (x.name for x in declared if x.template and not any(answers_to(name, x.name) for name in names))
    return [
        *(name + parameters * (names.count(name) > 1) for name, parameters in made),
        *(f"{name}<...>" for name in dict.fromkeys(templates)),
    ]


def is_users(name: str) -> bool:
    """Whether a symbol is the user's own, and not one of the toolkit's libraries or the compiler's."""
    return not _OF_THE_TOOLKIT.match(source_name(name))


def stem(name: str) -> str:
    """A kernel's name without its template arguments and parameters."""
    return re.split("[<(]", source_name(name))[0].strip().removeprefix("::")


def answers_to(kernel: str, name: str) -> bool:
    """Whether `name` refers to `kernel`. It may leave out outer namespaces."""
    return f"::{stem(kernel)}".endswith(f"::{stem(name)}")


def completed(name: str, kernels: Sequence[str]) -> str:
    """Fills in what `name` leaves out, such as namespaces or template arguments, as far as that is unambiguous."""
    fitting = [kernel for kernel in kernels if answers_to(kernel, name)]
    if len(fitting) == 1 and name == stem(name):
        return fitting[0]
    stems = set(map(stem, fitting))
    return name.replace(stem(name), stems.pop(), 1) if len(stems) == 1 else name


def address_of(name: str) -> str:
    """A C++ expression for the kernel's address, which picks the overload if the name has parameters."""
    function, parameters = _split(name)
    return f"static_cast<void (*){parameters}>(&{function})" if parameters else f"&{function}"


def template_arguments(kernel: str) -> str:
    """The template arguments in a kernel's name, with their brackets. A plain kernel has none."""
    return "".join(_split(kernel)[0].partition("<")[1:])


def template_parameters(declared: Declaration, instance: str) -> dict[str, str | None]:
    """A template's parameters by name, each with its argument in the name `instance`, or its default, or None."""
    heading, given = declared.template.partition("<")[2][:-1], template_arguments(instance)[1:-1]
    names, defaults = _parameters(heading, heading) if heading else ([], [])
    arguments = re.split(r",(?![^<(]*[>)])", given) if given not in ("", "...") else []
    values = [*[None] * (len(names) - len(defaults)), *defaults]
    return dict(zip(names, [*arguments, *values[len(arguments) :]], strict=False))


def _split(signature: str) -> tuple[str, str]:
    found = _SIGNATURE.fullmatch(signature)
    assert found
    return found[1], found[2] or ""
