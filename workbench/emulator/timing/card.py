"""`Card`: the physical constants of a GPU, as `workbench calibrate` measures them."""

import functools
import json
import math
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from workbench.core.architectures import architecture_of
from workbench.core.errors import Unavailable
from workbench.core.targets import Target, as_target

_SHIPPED = Path(__file__).with_name("cards")


@dataclass(frozen=True)
class Card:
    """A GPU as the time model sees it. `dataclasses.replace` makes one that differs in some constants."""

    name: str
    capability: int
    multiprocessors: int
    l2_bytes: int

    clock: float  # GHz
    tensor_clock: float  # GHz, to which the clock falls when all tensor cores are busy
    launch: float  # the microseconds that a kernel in a graph takes beyond its own instructions

    # Latencies, in cycles.
    block_interval: float  # between the starts of two blocks on one SM
    block_turnaround: float  # from a block's end to the start of the one that takes its place
    shared_latency: float
    l1_latency: float
    l2_latency: float
    dram_latency: float
    atomic_turn: float  # for which an atomic on one sector holds its slice of L2

    # What one SM does in a cycle: lanes of each pipe, and floating-point operations on 16-bit operands.
    integer_rate: float
    fp64_rate: float
    special_rate: float
    mma_rate: float
    wgmma_rate: float

    # Bandwidths, in bytes per nanosecond. A copy counts the bytes that it reads and those that it writes.
    sm_write_bandwidth: float
    l2_read_bandwidth: float
    l2_write_bandwidth: float
    l2_atomic_bandwidth: float
    dram_read_bandwidth: float
    dram_copy_bandwidth: float

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name != "name" and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ValueError(f"a card's {name} must be a positive number, not {value!r}.")

    @property
    def target(self) -> Target:
        return Target(self.name, self.capability, self.multiprocessors, architecture_of(self.capability).shared_bytes)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Card":
        """Reads a file that `workbench calibrate` has written."""
        try:
            return Card(**json.loads(Path(path).read_text("utf-8")))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a card ({error}). Make one with `workbench calibrate`.") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(asdict(self), indent=2) + "\n", "utf-8")


@functools.cache
def _shipped() -> list[Card]:
    return [*map(Card.load, sorted(_SHIPPED.glob("*.json")))]


def as_card(target: Card | Target | str) -> Card:
    """Finds a target's constants. A real GPU's target has a longer name, such as "NVIDIA H100 80GB HBM3"."""
    if isinstance(target, Card):
        return target
    target = as_target(target)
    for card in _shipped():
        if card.name in target.name.split() and replace(target, name=card.name) == card.target:
            return card
    raise Unavailable(
        f"estimates need a card's measured constants, which come for {' and '.join(x.name for x in _shipped())} but "
        f"not for {target.name}. Run `workbench calibrate` on yours, and pass target=wb.Card.load(FILE)."
    )
