"""The matmul's blueprint: every choice of its four layers, as one flat value."""

import json
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np

from workbench.core.checks import is_positive, name_of, require_choice, require_positive
from workbench.core.cubes import CubeCount, GlobalOrder, SmUsage
from workbench.core.errors import InvalidConfig, Unavailable
from workbench.core.precision import result_type
from workbench.core.stages import LOADERS, Loader, Major, TilingOrder
from workbench.core.tensor_maps import SWIZZLES

FORMAT = 1

ScheduleName = Literal[
    "simple", "double", "ordered", "specialized", "persistent", "skinny", "compact", "direct", "naive"
]
TileName = Literal["register", "vecmat", "mma", "wgmma"]
Buffering = Literal["single", "double", "deferred"]
Writer = Literal["plane", "unit", "tma"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Blueprint:
    """A matmul, layer by layer. `docs/matmul.md` explains each field, and the rules that planning holds them to.

    The bits depend on `tile`, `tf32`, `out_dtype` and `split_k`. For the vecmat tile and the naive and skinny schedules
    they depend on the tile's k too, and for the last on `slices`.
    """

    # Tile: one acc += lhs @ rhs in registers.
    tile: TileName | type = "register"
    tile_size: tuple[int, int, int] = (4, 4, 4)  # (m, n, k) in elements
    tf32: bool = False  # lets tensor cores round f32 operands
    out_dtype: str | None = None  # None: the operands' common type

    # Stage: one step along k, out of shared memory.
    partition: tuple[int, int, int] = (1, 1, 1)  # (m, n, k) in tiles: the share of a plane, or of a unit
    stage: tuple[int, int] = (8, 8)  # (m, n) in partitions
    interleaved: bool = False  # the partitions take tiles in turn, so that neighbouring units touch neighbouring memory
    partition_buffering: Buffering = "single"

    # Global: the loop over k for one block of the output.
    schedule: ScheduleName = "simple"
    stages: int | None = None  # buffers; None: as few as the schedule needs
    load_planes: int | None = None  # of the specialized schedule; None: about as many as compute
    slices: int = 1  # of the skinny schedule: planes that take turns along k
    lhs_layout: Major = "row_major"  # an operand that lies otherwise is packed first
    rhs_layout: Major = "row_major"
    lhs_loader: str | Loader = "cyclic"
    rhs_loader: str | Loader = "cyclic"
    lhs_async: bool = False  # cp.async
    rhs_async: bool = False
    lhs_order: Major | TilingOrder = "row_major"  # of the tiles, for the loaders that leave a choice
    rhs_order: Major | TilingOrder = "row_major"
    lhs_vector: int | None = None  # elements of a load task; None: as many as fit
    rhs_vector: int | None = None
    lhs_swizzle: int = 0  # bytes
    rhs_swizzle: int = 0
    out_swizzle: int = 0  # of the plane writer's scratch tile
    writer: Writer | None = None  # None: the one that goes with the tile

    # Batch: which blocks a cube computes.
    transposed: bool = False  # computes the result's transpose, so that `lhs` is b's transpose and `rhs` is a's
    folded: bool = False  # batch axes that one operand is broadcast along join M or N
    split_k: int = 1  # the most parts of K, which different cubes sum
    cluster: tuple[int, int] = (1, 1)  # (m, n) in cubes of the persistent schedule, which share their loads
    global_partition: tuple[int, int, int] = (1, 1, 1)  # (m, n, batch) in blocks
    global_partition_order: Major = "row_major"
    cube_count: CubeCount = "from_problem"
    sm_usage: SmUsage = "exact"  # of the "sm" count, like cubes_first
    cubes_first: bool = True
    global_order: GlobalOrder = "row_major"  # of every count but "from_problem"
    global_order_width: int = 4  # of a swizzled order's bands
    occupancy: int = 1  # cubes that an SM must have the registers for

    def __post_init__(self) -> None:
        self._set(vars(self))

    def _set(self, values: dict[str, Any]) -> None:
        """Checks each field by itself. Equal blueprints share cached plans, so each value gets one spelling."""
        for name, value in values.items():
            default = getattr(Blueprint, name)
            vars(self)[name] = value if value is default else _normalised(name, value, default)

    def replace(self, **changes: Any) -> Self:
        """A copy with other values in these fields."""
        if unknown := changes.keys() - (known := vars(self)).keys():
            raise TypeError(f"a blueprint has no field {min(unknown)!r}. Its fields are {', '.join(known)}.")
        vars(copy := object.__new__(type(self))).update(known)  # planning makes hundreds, so only changes are checked
        copy._set(changes)
        return copy

    @property
    def changes(self) -> dict[str, Any]:
        """The fields that do not have their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(Blueprint, name)}

    def __repr__(self) -> str:
        listed = (f"{name}={name_of(x) if callable(x) else repr(x)}" for name, x in self.changes.items())
        return f"Blueprint({', '.join(listed)})"

    def to_json(self) -> str:
        for name, value in vars(self).items():
            if callable(value):
                raise Unavailable(f"{name}={name_of(value)} is Python code, which JSON cannot hold. Use pickle.")
        return json.dumps({"format": FORMAT, **vars(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        record = json.loads(text)
        if not isinstance(record, dict) or "format" not in record:
            raise ValueError("this JSON holds no blueprint. Pass what Blueprint.to_json wrote.")
        if (version := record.pop("format")) != FORMAT:
            raise ValueError(f"the blueprint has format {version}, but this version reads format {FORMAT}. Upgrade it.")
        return cls().replace(**record)


_CHOICES: dict[str, tuple[Any, ...]] = {
    "tile": get_args(TileName),
    "partition_buffering": get_args(Buffering),
    "schedule": get_args(ScheduleName),
    "loader": (*LOADERS, "tma"),
    "swizzle": SWIZZLES,
    "writer": get_args(Writer),
    "cube_count": get_args(CubeCount),
    "sm_usage": ("exact", "full", (1, 4)),
    "global_order": get_args(GlobalOrder),
    "vector": (1, 2, 4, 8, 16),
    **dict.fromkeys(("layout", "order", "global_partition_order"), get_args(Major)),
    **dict.fromkeys(("tf32", "async", "cubes_first", "interleaved", "transposed", "folded"), (False, True)),
}


def choices_of(name: str) -> tuple[Any, ...]:
    """The values that a field is usually given, its default first; none if it takes any numbers or a type."""
    choices = _CHOICES.get(_kind(name))
    return tuple(dict.fromkeys((getattr(Blueprint, name), *choices))) if choices else ()


def _kind(name: str) -> str:
    return name[4:] if name[:4] in ("lhs_", "rhs_", "out_") else name


def _normalised(name: str, value: Any, default: Any) -> Any:
    if name == "out_dtype":
        return result_type(value).name
    kind = _kind(name)
    if kind in ("tile", "loader", "order") and callable(value):
        return value
    if kind == "sm_usage" and isinstance(value, tuple | list):
        return _counts(name, value, 2)
    if kind in _CHOICES:
        require_choice(name, value, choices := _CHOICES[kind])
        return choices[choices.index(value)]
    if isinstance(default, tuple):
        return _counts(name, value, len(default))
    require_positive(name, value)
    return int(value)


def _counts(name: str, values: Any, length: int) -> tuple[int, ...]:
    listed = list(values) if np.iterable(values) else []
    if len(listed) != length or not all(map(is_positive, listed)):
        raise InvalidConfig(f"{name}={values!r} is not valid. Use {length} positive integers.")
    return tuple(map(int, listed))
