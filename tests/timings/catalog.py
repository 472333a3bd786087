"""All families and their launches, the split for fitting, and the recorded timings."""

import json
from pathlib import Path

from tests.timings import access, arithmetic, attention, matmuls, reductions, stencils

GROUPS = [access, reductions, stencils, arithmetic, matmuls, attention]
FAMILIES = [family for group in GROUPS for family in group.FAMILIES]
LAUNCHES = [launch for family in FAMILIES for launch in family.launches]
CARDS = ["h100", "h200"]

# Every third family is held out from fitting, which spreads them over the groups. New families go at the end.
HELD_OUT = {family.name for family in FAMILIES[2::3]}


def recording(card):
    return json.loads((Path(__file__).parents[1] / "data" / "timings" / f"{card}.json").read_text())
