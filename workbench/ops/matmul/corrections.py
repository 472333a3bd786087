"""What prices alone miss, such as two items that get in each other's way: a small network over the items' shares.

It sees no shapes. `scripts/fit_prices.py` fits it, after the prices.
"""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from workbench.core.dtypes import NDArray

WEIGHTS_FILE = Path(__file__).with_name("corrections.json")
REACH = 0.5  # the most that it changes the logarithm of a time
WHOLE = "whole"  # an item that always has a share of 1


def factor(model: str, shares: Mapping[str, float]) -> float:
    """Rounded, so that no choice hangs on the order in which this machine adds."""
    hidden, output = _weights(model)
    known = {item: share for item, share in {WHOLE: 1.0, **shares}.items() if share > 0 and item in hidden}
    layer = np.sqrt([*known.values()]) @ [hidden[item] for item in known]
    return round(math.exp(REACH * math.tanh(np.maximum(layer, 0) @ output)), 4)


@functools.cache
def _weights(model: str) -> tuple[dict[str, NDArray], NDArray]:
    weights = json.loads(WEIGHTS_FILE.read_text("utf-8"))
    return {item: np.array(row) for item, row in (weights["all"] | weights[model]).items()}, np.array(weights["output"])
