"""Plans `powi`, which is `x ** exponent` for integer exponents."""

from dataclasses import dataclass
from typing import ClassVar, Self

from workbench.core.configs.elementwise import Access
from workbench.core.dtypes import FLOATS, INTEGERS, short_name
from workbench.core.launch import Operand, Schedule
from workbench.core.layouts import Layout, Scalar, broadcast_shapes, vector_size
from workbench.ops.walk import Walk, geometry_of


@dataclass(frozen=True)
class PowiBlueprint:
    precise: bool = True

    operation: ClassVar[str] = "powi"
    inputs: ClassVar[tuple[str, ...]] = ("x", "exponent")
    in_place: ClassVar[bool] = True

    def result(self, x: Layout, exponent: Layout) -> Layout:
        if x.dtype not in FLOATS:
            raise TypeError(f"x is {short_name(x.dtype)}, but powi takes an f16, bf16, f32 or f64 base. Convert it.")
        if exponent.dtype not in INTEGERS:
            raise TypeError(
                f"exponent is {short_name(exponent.dtype)}, but powi takes integer exponents. "
                "Convert it to an integer type, or use pow for fractional powers."
            )
        shape = broadcast_shapes(x.shape, exponent.shape)
        if shape is None:
            raise ValueError(
                f"x of shape {x.shape} and exponent of shape {exponent.shape} do not broadcast: "
                "counting from the last axis, extents must be equal, or one of them 1."
            )
        follows_x = self.precise and x.unbroadcast().shape == shape  # keep x's layout, as NumPy and torch do
        return Layout.dense(shape, x.dtype, x.axis_order if follows_x else None)

    def for_spec(self) -> Self:
        return self

    def schedule(self, schedule: Schedule, x: Operand, exponent: Operand, out: Operand) -> None:
        layouts = [operand.layout.broadcast_to(out.layout.shape) for operand in (x, exponent, out)]
        scalar = isinstance(exponent.layout, Scalar)
        if self.precise:
            walk = Walk.for_speed(layouts)
        else:
            tensors = [x.layout] if scalar else [x.layout, exponent.layout]
            vector = min(vector_size(t.dtype.itemsize, t.shape, t.strides) for t in tensors)
            walk = Walk.in_row_major_order(layouts, vector)
        argument, constants = walk.lowered()
        constants |= {
            "T": x.layout.dtype,
            "Exponent": exponent.layout.dtype,
            "X": walk.access(0),
            "EXPONENT": Access.SCALAR if scalar else walk.access(1),
            "OUT": walk.access(2),
            "PRECISE": self.precise,
        }
        schedule.add("powi.powi", geometry_of(walk), x, exponent, out, argument, **constants)
