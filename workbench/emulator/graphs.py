"""The one graph search that the emulator's analyses share."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def closure(seeds: Iterable[Node], successors: Callable[[Node], Iterable[Node] | None]) -> set[Node]:
    """Returns the seeds and every node that can be reached from them."""
    found = set(seeds)
    due = list(found)
    while due:
        fresh = set(successors(due.pop()) or ()) - found
        found |= fresh
        due += fresh
    return found
