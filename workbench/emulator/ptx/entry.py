"""Reads a kernel's parameters and launch constraints from its PTX.

This needs no native code, and serves the GPU too.
"""

from collections.abc import Sequence
from dataclasses import replace

from workbench.core.cxx import source_name
from workbench.core.errors import InvalidConfig
from workbench.core.launch import Dim3, Geometry
from workbench.core.signature import Parameter, Type
from workbench.emulator.ptx.syntax import TYPES, ParsedFunction, ParsedModule, Variable

MAX_PARAMETER_BYTES = 32_764
# `from_cuda` adds these entries, to learn parameters' types from their mangled names.
_ADDED_ENTRIES = "_ZN15workbench_types"


def find_entry(module: ParsedModule, name: str | None) -> ParsedFunction:
    """Finds a kernel by its mangled or its plain name. With None, the module must have exactly one."""
    entries = [entry for entry in module.entries if not entry.startswith(_ADDED_ENTRIES)]
    found = [name] if name in entries else [entry for entry in entries if name in (None, source_name(entry))]
    if len(found) != 1:
        missing = f"no kernel is named {name}" if name else "no kernel"
        asked = "say which kernel is meant with name=" if found else missing
        raise ValueError(f"{asked}. The PTX has the entries: {', '.join(found or entries) or 'none'}.")
    entry = module.functions[found[0]]
    if sum(parameter.size for parameter in entry.parameters) > MAX_PARAMETER_BYTES:
        raise InvalidConfig(
            f"a kernel's parameters may take {MAX_PARAMETER_BYTES:,} bytes. Pass large ones by pointer."
        )
    return entry


def declared_parameters(entry: ParsedFunction) -> Sequence[Parameter]:
    return [Parameter(each.name.removeprefix(f"{entry.name}_"), _type_of(each)) for each in entry.parameters]


def _type_of(variable: Variable) -> Type:
    sizes = variable.size, variable.alignment
    if variable.shape or variable.points_to:
        return Type("struct" if variable.shape else "pointer", *sizes)
    if variable.type in ("f16", "bf16", "f32", "f64"):
        return Type("float", *sizes, TYPES[variable.type])
    return Type("bits" if variable.type[0] == "b" else "word" if variable.size == 8 else "integer", *sizes)


def constrained(geometry: Geometry, entry: ParsedFunction) -> Geometry:
    """Checks a launch against the kernel's directives, and adds the cluster shape if the kernel fixes one."""
    rules = {name: Dim3(*values[:3]) for name, values in entry.directives.items() if values}
    name, block = source_name(entry.name), geometry.block
    if rules.get("reqntid", block) != block:
        raise InvalidConfig(f"{name} was compiled for blocks of {rules['reqntid']}, not {block}. Launch it with those.")
    if block.size > (most := rules.get("maxntid", block).size):
        raise InvalidConfig(f"{name}'s __launch_bounds__ allow {most} threads, not {block.size}. Use a smaller block.")
    cluster = geometry.cluster or rules.get("reqnctapercluster")
    if cluster != rules.get("reqnctapercluster", cluster):
        raise InvalidConfig(
            f"{name} fixes its cluster at {rules['reqnctapercluster']}, not {cluster}. Leave cluster= out."
        )
    if cluster is None and "explicitcluster" in entry.directives:
        raise InvalidConfig(f"{name} must be launched in clusters. Pass cluster=.")
    if cluster and cluster.size > (most := rules.get("maxclusterrank", cluster).size):
        raise InvalidConfig(f"{name} allows clusters of {most} blocks, not {cluster.size}. Use a smaller one.")
    return geometry if cluster == geometry.cluster else replace(geometry, cluster=cluster)
