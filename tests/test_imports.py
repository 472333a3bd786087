import ast
import subprocess
import sys

import pytest

from tests.helpers import ROOT

LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"viz", "lab"},
    {"testing", "bench"},
    {"ops", "kernel"},
    {"calls", "operands"},
    {"backends"},
    {"options"},
    {"debugger"},
    {"transfers", "arguments", "runs"},
    {"arrays"},
    {"emulator", "gpu"},
    {"plan", "cache"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
PACKAGE = ROOT / "workbench"


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import would escape this check"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{prefix}{alias.name}.__init__".split(".")
                if package == "workbench":
                    yield part if part in DEPTH else "__init__"


@pytest.mark.parametrize("part", sorted({path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}))
def test_imports_point_one_way(part):
    own = part.removesuffix(".py")
    for path in [PACKAGE / part] if part != own else (PACKAGE / part).rglob("*.py"):
        assert not {other for other in imported_parts(path) if other != own and DEPTH[other] <= DEPTH[own]}, path


def test_the_emulator_and_the_gpu_meet_in_one_module():
    meeting = [path.name for path in PACKAGE.rglob("*.py") if {"emulator", "gpu"} <= set(imported_parts(path))]
    assert meeting == ["backends.py"]


def test_importing_the_package_is_light():
    script = "import sys, workbench; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "workbench.ops" in modules
    assert not {
        "numba",
        "torch",
        "hypothesis",
        "matplotlib",
        "IPython",
        "ipywidgets",
        "cuda",
        "cuda.bindings",
        "cuda.core",
    } & set(modules)
