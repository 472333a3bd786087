"""Timed calls rotate over copies of their inputs, so that none finds its operands in the cache."""

ROTATION_BYTES = 256 * 2**20  # several times any L2 cache
_MOST_SETS = 128
_REPLAY_MICROSECONDS = 500  # a graph lasts at least about this long, which hides the cost of starting it


def input_sets(bytes_per_set: int) -> int:
    return min(max(ROTATION_BYTES // bytes_per_set + 1, 2), _MOST_SETS)


def calls_per_graph(sets: int, estimate: float) -> int:
    """`estimate` is a call's microseconds."""
    return sets * max(1, round(_REPLAY_MICROSECONDS / (sets * estimate)))
