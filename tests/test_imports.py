import ast
import graphlib
import subprocess
import sys

import pytest

from tests.helpers import ROOT

LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"viz", "lab"},
    {"testing", "bench", "dropin"},
    {"ops"},
    {"runtime"},
    {"emulator", "gpu", "compilers"},
    {"core"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "workbench").rglob("*.py")
}


def part_of(module):
    return f"{module}.__init__".split(".")[1]


def imports_of(module):
    """Also those inside functions and for type checking."""
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this check"
            if node.module in MODULES:
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in MODULES else node.module for name in names)


@pytest.mark.parametrize("part", sorted({*map(part_of, MODULES)}))
def test_imports_point_one_way(part):
    imports = [(module, other) for module in MODULES if part_of(module) == part for other in imports_of(module)]
    assert not [pair for pair in imports if part_of(pair[1]) != part and DEPTH[part_of(pair[1])] <= DEPTH[part]]


def test_no_imports_form_a_circle():
    order = graphlib.TopologicalSorter({module: set(imports_of(module)) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


def test_importing_the_package_is_light():
    script = "import sys, workbench; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "workbench.ops" in modules
    assert not {"numba", "torch", "triton", "hypothesis", "matplotlib", "IPython", "ipywidgets", "cuda"} & set(modules)
