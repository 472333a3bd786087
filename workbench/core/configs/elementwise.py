"""The constants of the elementwise kernels: the copy and powi."""

import enum
from dataclasses import dataclass

from workbench.core.dtypes import DType, short_name


class Access(enum.Enum):
    """How a thread loads or stores its vector of one operand."""

    VECTOR = enum.auto()  # adjacent and aligned: one access
    SHIFTED = enum.auto()  # adjacent but misaligned: two aligned loads, whose bytes are shifted into place
    STRIDED = enum.auto()  # one access per element
    BROADCAST = enum.auto()  # every element of the vector is the same one
    SCALAR = enum.auto()  # not in memory: the argument is the value


@dataclass(frozen=True)
class CopyConfig:
    element: DType
    source: Access
    out: Access
    index: DType
    rank: int
    vector: int
    unroll: int
    ragged: bool

    def __str__(self) -> str:
        accesses = f"{self.source.name} to {self.out.name}".lower()
        return f"{self.vector} x {short_name(self.element)}, {accesses}; {short_name(self.index)} index"
