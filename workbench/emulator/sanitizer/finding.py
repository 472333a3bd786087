"""What native code records of a fault, as Python reads it."""

from typing import NamedTuple

from workbench.emulator.sanitizer.events import clocks
from workbench.emulator.sanitizer.events import state as m


class Finding(NamedTuple):
    """A copy of `FINDING` in `events/state.py`, which explains the fields."""

    kind: int
    site: int
    other: int
    how: int
    warp: int
    agent: int
    lane: int
    area: int
    place: int
    width: int

    @property
    def other_site(self) -> int:
        """The site of a race's other access."""
        return int(clocks.site_of(self.other))

    @property
    def follows_a_load(self) -> bool:
        """Whether it is a write that races with an earlier load into registers."""
        is_late_write = self.kind == m.RACE and self.how & (m.WRITE | m.OTHER_WRITES) == m.WRITE
        return is_late_write and not self.other & clocks.PROXIED

    @property
    def load_site(self) -> int:
        """The site of the load in a race between a load and a write."""
        return self.other_site if self.how & m.WRITE else self.site

    def repeats(self, race: "Finding") -> bool:
        """Whether this finding is of the same kind as `race`, and between the same two sites."""
        return (self.kind, self.site, self.other_site) == (race.kind, race.site, race.other_site)
