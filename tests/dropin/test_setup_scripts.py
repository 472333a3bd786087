import subprocess
import sys

from tests.dropin.test_python_projects import needs
from tests.runtime.kernels.support import needs_nvcc

SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension

assert CUDA_HOME
options = {"nvcc": ["-Iinclude", "-gencode", "arch=compute_80,code=sm_80"]}
good = CUDAExtension("package._C", ["a.cu"], define_macros=[("TEXT", '"a b"')], extra_compile_args=options)
bad = CUDAExtension("package.bad", ["bad.cu"])
setup(name="package", packages=["package"], ext_modules=[good, bad], cmdclass={"build_ext": BuildExtension})
"""
SOURCE = """
#include <Python.h>
#include "kernel.h"

static PyObject* greet(PyObject*, PyObject*) { kernel<<<1, 1>>>(); Py_RETURN_NONE; }
static PyMethodDef methods[] = {{"greet", greet, METH_NOARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
"""
FILES = {
    "setup.py": SETUP,
    "a.cu": SOURCE,
    "bad.cu": "namespace at::cuda { void absent(int); }\nvoid use() { at::cuda::absent(1); }",
    "include/kernel.h": '__global__ void kernel() { printf("%s\\n", TEXT); }',
    "package/__init__.py": "",
    "use.py": "import torch\nfrom package import _C\n_C.greet()\ntorch.ops.load_library('package/bad.py')",
}


@needs("torch")
@needs_nvcc
def test_an_extension_of_a_setup_script_is_built_when_it_is_imported(tmp_path):
    def run(*words):
        command = [sys.executable, "-m", "workbench", "run", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)

    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    built = run("setup.py", "build_ext", "--inplace")
    assert built.returncode == 0, built.stderr
    used = run("use.py")
    assert used.stdout == "a b\n", used.stderr
    assert "the extension bad needs at::cuda::absent(int)" in used.stderr
