"""Finds the further changes that make a refused choice of the matmul explorer valid."""

import ast
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from workbench.core.targets import H100
from workbench.ops.api import Plan, algorithms
from workbench.ops.matmul.algorithms import ALGORITHMS
from workbench.ops.matmul.blueprint import Blueprint
from workbench.viz.explorer import REFUSALS, Changes

CUSTOM = "custom"
FIELDS = tuple(vars(Blueprint()))
_MOST_OFFERS, _MOST_TRIES = 2, 100


def parsed(text: str, names: Mapping[str, Any]) -> Any:
    """The value that a control's text stands for: a literal, one of `names`, or else the text itself."""
    try:
        return ast.literal_eval(text.strip() or "None")
    except (ValueError, TypeError, SyntaxError):
        return names.get(text.strip(), text.strip())


def applied(choice: Changes, changes: Changes) -> dict[str, Any]:
    return {**choice, **({"algorithm": CUSTOM} if changes.keys() & FIELDS else {}), **changes}


def named_in(message: str) -> Iterator[Changes]:
    """The changes that a message proposes. The planner's rules end in the form "Use a=1 and b=2, or 'algorithm'"."""
    for proposal in re.split(", or |; ", "".join(re.findall(r"\b(?:Use|Pass) (.*)", message))):
        pairs = re.findall(r"(\w+)=('\w*'|\([\d, ]*\)|\w+)", proposal)
        if fields := {name: parsed(text, {}) for name, text in pairs if name in FIELDS}:
            yield fields
        else:
            yield from ({"algorithm": name} for name in re.findall(r"'(\w+)'", proposal) if name in ALGORITHMS)


def search(plan_for: Callable[[Changes], Plan], choice: Changes, valid: Changes) -> list[Changes]:
    """Changes under which `choice` has a plan. None of them takes back what has been chosen since `valid`."""
    made = {name: value for name, value in choice.items() if value not in (valid[name], CUSTOM)}

    def keeps(changes: Changes) -> bool:
        return all(changes[name] != valid[name] for name in changes.keys() & made)

    def by_the_rules() -> Iterator[Changes]:
        queue, seen = deque[Changes]([{}]), list[Changes]()
        while queue and len(seen) < _MOST_TRIES:
            if (changes := queue.popleft()) in seen or not keeps(changes):
                continue
            seen.append(changes)
            try:
                plan_for(tried := applied(choice, changes))
            except REFUSALS as error:
                more = [*named_in(str(error)), *(_halved(tried, made) if "smaller" in str(error) else ())]
                queue.extend({**changes, **each} for each in more if "algorithm" not in each)
            else:
                yield changes

    def by_starting_afresh() -> Iterator[Changes]:
        """A named algorithm that has the chosen fields, or a type or a card that takes the chosen algorithm."""
        others = [{"dtype": "bf16"}, {"dtype": "f32"}, {"target": H100.name}]
        named = ({"algorithm": name} for name in ("auto", *algorithms()) if "algorithm" not in made)
        for changes in itertools.chain(named, (each for each in others if not each.keys() & made)):
            try:
                fields = vars(plan_for(applied(choice, changes)).blueprint)
            except REFUSALS:
                continue
            if all(fields.get(name, value) == value for name, value in made.items()):
                yield changes

    return [*itertools.islice(by_the_rules(), _MOST_OFFERS), *itertools.islice(by_starting_afresh(), 1)]


def _halved(choice: Changes, kept: Changes) -> Iterator[Changes]:
    """For each size of a custom blueprint, the change that halves its longest axis."""
    for name in ("partition", "stage", "tile_size") if choice["algorithm"] == CUSTOM else ():
        if name not in kept and (longest := max(size := list(choice[name]))) > 1:
            size[size.index(longest)] //= 2
            yield {name: tuple(size)}
