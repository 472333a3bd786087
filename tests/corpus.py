"""The conformance corpus: short kernels, each with what a GPU made of one launch. Its README gives the format."""

import json

import numpy as np

import workbench as wb
from tests.helpers import ROOT

FOLDER = ROOT / "tests" / "data" / "conformance"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/case.json"))
_TYPE_NAMES = {"float8_e4m3": "float8_e4m3fn"}


class Case:
    def __init__(self, name):
        self.folder = FOLDER / name
        self.about = json.loads((self.folder / "case.json").read_text("utf-8"))
        self.fault = self.about.get("fault")
        self.adds_floats_atomically = "atomics" in self.about["features"] and self.about["compare"] != "bits"
        with np.load(self.folder / "data.npz") as data:
            self.data = dict(data)
        self.arrays = {}

    def kernel(self, language, stem=None):
        """By default the one without a fault."""
        path = self.folder / f"{stem or ('fixed' if self.fault else 'kernel')}.{language}"
        if language == "ptx":
            return wb.Kernel.from_ptx(path, self.about["entry"])
        return wb.Kernel.from_cuda(path, self.about["entry"], options=self.about.get("nvrtc_options", ()))

    def arguments(self):
        """With fresh arrays, which `arrays` keeps by name."""
        return [self._argument(**argument) for argument in self.about["args"]]

    def _argument(self, name, kind, dtype=None, value=None, uninitialized=False, **_):
        if kind in ("scalar", "null"):
            return value and (bytes.fromhex(value) if dtype == "bytes" else value)
        array = self.arrays[name] = self.data[f"in_{name}"].copy()
        array = array.view(_TYPE_NAMES.get(dtype, dtype))
        if kind == "tensor_map":
            swizzle = int(value["swizzle"].rstrip("B")) if value["swizzle"][0].isdigit() else None
            return wb.TensorMap(array.reshape(value["dims"][::-1]), value["box"][::-1], swizzle=swizzle)
        return wb.Out(array) if uninitialized else array

    def launch(self, kernel, **options):
        about = self.about
        options |= {"shared_bytes": about["shared_bytes"], "cluster": about.get("cluster")}
        return kernel.launch(about["grid"], about["block"], *self.arguments(), **options)

    def assert_recorded_outputs(self, *, exact=True):
        for name, array in self.arrays.items():
            recorded = self.data.get(f"out_{name}", self.data[f"in_{name}"])
            if exact or array.dtype.kind != "f":
                np.testing.assert_array_equal(array.view(np.uint8), recorded.view(np.uint8), name)
            else:
                np.testing.assert_allclose(array, recorded, **self.about["compare"], err_msg=name)
