"""`wb.Blueprint`: every choice that makes a matmul kernel, as one flat value that can be hashed and saved."""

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
# The fields that each schedule reads. `schedules/__init__.py` fills this in, since the schedules import this module.
FIELDS_READ: dict[str, frozenset[str]] = {}

ScheduleName = Literal[
    "simple",
    "double",
    "ordered",
    "specialized",
    "persistent",
    "skinny",
    "compact",
    "direct",
    "naive",
    "split_bf16",
    "split_f16",
    "scaled_wgmma",
    "scaled_mma",
]
TileName = Literal["register", "vecmat", "mma", "wgmma"]
Buffering = Literal["single", "double", "deferred"]
Writer = Literal["plane", "unit", "tma"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Blueprint:
    """The choices that make a matmul kernel. `docs/matmul.md` explains each field and its limits.

    In the names of fields and their values, a cube is a thread block, a plane is a warp, and a unit is a thread.

    The result's bits depend on `tile`, `tf32`, `out_dtype` and `split_k`. With the vecmat tile or the naive, skinny
    or scaled_mma schedule they also depend on the tile's k, and with the last two on `slices`.
    Each split or scaled schedule has bits of its own.
    """

    # Tile: one acc += lhs @ rhs in registers.
    tile: TileName | type = "register"
    tile_size: tuple[int, int, int] = (4, 4, 4)  # (m, n, k) in elements
    tf32: bool = False  # lets tensor cores round f32 operands
    out_dtype: str | None = None  # None: the operands' common type

    # Stage: one step along k, read from shared memory.
    partition: tuple[int, int, int] = (1, 1, 1)  # (m, n, k) in tiles: the share of a warp, or of a thread
    stage: tuple[int, int] = (8, 8)  # (m, n) in partitions
    interleaved: bool = False  # partitions take tiles in turn, so neighbouring threads touch neighbouring memory
    partition_buffering: Buffering = "single"

    # Global: the loop over k for one output tile.
    schedule: ScheduleName = "simple"
    stages: int | None = None  # buffers in shared memory; None: as few as the schedule needs
    load_planes: int | None = None  # producer warps of the specialized schedule; None: about as many as compute
    slices: int = 1  # warps of the skinny or scaled_mma schedule that take turns along k
    lhs_layout: Major = "row_major"  # an operand in another layout is copied into this one first
    rhs_layout: Major = "row_major"
    lhs_loader: str | Loader = "cyclic"
    rhs_loader: str | Loader = "cyclic"
    lhs_async: bool = False  # cp.async
    rhs_async: bool = False
    lhs_order: Major | TilingOrder = "row_major"  # the order of the tiles in a stage, if the loader leaves a choice
    rhs_order: Major | TilingOrder = "row_major"
    lhs_vector: int | None = None  # elements that a thread loads at a time; None: as many as fit in 16 bytes
    rhs_vector: int | None = None
    lhs_swizzle: int = 0  # bytes
    rhs_swizzle: int = 0
    out_swizzle: int = 0  # for the plane writer's buffer
    writer: Writer | None = None  # None: the one that goes with the tile

    # Batch: which output tiles each block computes.
    transposed: bool = False  # computes the result's transpose, so that `lhs` is b's transpose and `rhs` is a's
    folded: bool = False  # batch axes that one operand is broadcast along join M or N
    split_k: int = 1  # K is cut into at most this many parts, which different blocks sum
    cluster: tuple[int, int] = (1, 1)  # (m, n) blocks of the persistent schedule that share loads by multicast
    global_partition: tuple[int, int, int] = (1, 1, 1)  # (m, n, batch) output tiles that one block computes
    global_partition_order: Major = "row_major"
    cube_count: CubeCount = "from_problem"
    sm_usage: SmUsage = "exact"  # read if cube_count is "sm", like cubes_first
    cubes_first: bool = True
    global_order: GlobalOrder = "row_major"  # read unless cube_count is "from_problem"
    global_order_width: int = 4  # output tiles across a band of a swizzled order
    occupancy: int = 1  # blocks that must fit on an SM, which limits their registers

    def __post_init__(self) -> None:
        self._set(vars(self))

    def _set(self, values: dict[str, Any]) -> None:
        """Checks and normalises each field. Equal blueprints share cached plans, so they must hold the same values."""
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

    @property
    def relevant(self) -> dict[str, Any]:
        """The fields that this blueprint's schedule reads. Only these are printed."""
        return {name: value for name, value in vars(self).items() if name in FIELDS_READ[self.schedule]}

    def __repr__(self) -> str:
        shown = self.relevant
        listed = (
            f"{name}={name_of(x) if callable(x) else repr(x)}" for name, x in self.changes.items() if name in shown
        )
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
    """The values that a menu should offer for a field, the default first. Empty if it takes any number or type."""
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
