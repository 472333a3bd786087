"""Finds the further changes that make a refused choice of the matmul explorer valid."""

import ast
import contextlib
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from workbench.core.targets import H100
from workbench.ops.api import Plan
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

    def by_starting_afresh() -> Iterator[tuple[int, Changes]]:
        """Named algorithms with the chosen fields, if need be on another type or card, each with its distance."""
        named = [{}] if "algorithm" in made else [{"algorithm": name} for name in ALGORITHMS]
        others = [
            each for each in ({}, {"dtype": "bf16"}, {"dtype": "f32"}, {"target": H100.name}) if not each.keys() & made
        ]
        for other, algorithm in itertools.product(others, named):
            with contextlib.suppress(*REFUSALS):
                fields = plan_for(applied(choice, algorithm | other)).blueprint.relevant
                if all(fields.get(name) == value for name, value in made.items() if name in FIELDS):
                    yield len(FIELDS) * len(other) - sum(choice[x] == fields[x] for x in fields), algorithm | other

    found: list[Changes] = []
    for changes in itertools.islice(by_the_rules(), _MOST_OFFERS):
        replaces_the_choice = len(changes) > 1 and changes.keys() & made
        found += [changes] * (not replaces_the_choice and not any(x.items() <= changes.items() for x in found))
    return found + [changes for _, changes in sorted(by_starting_afresh(), key=lambda pair: pair[0])[:1]]


def _halved(choice: Changes, kept: Changes) -> Iterator[Changes]:
    """For each size of a custom blueprint, the change that halves its longest axis."""
    for name in ("partition", "stage", "tile_size") if choice["algorithm"] == CUSTOM else ():
        if name not in kept and (longest := max(size := list(choice[name]))) > 1:
            size[size.index(longest)] //= 2
            yield {name: tuple(size)}
