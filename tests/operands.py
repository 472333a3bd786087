"""Awkward and ordinary values of PTX's types, as bits. They depend on `random.Random.random` alone."""

import functools
import random

_FLOATS = {"f64": (11, 52), "f32": (8, 23), "f16": (5, 10), "bf16": (8, 7), "e4m3": (4, 3), "e5m2": (5, 2)}


class Dice:
    """Of a `Random`'s methods, only `random` is promised to give the same numbers in every version of Python."""

    def __init__(self, seed):
        self._random = random.Random(seed).random

    def below(self, limit):
        return int(self._random() * limit)

    def pick(self, choices):
        return choices[self.below(len(choices))]

    def bits(self, count):
        return (self.below(2**32) << 32 | self.below(2**32)) % 2**count


def _width(name):
    return 1 if name == "pred" else 1 + sum(_FLOATS[name]) if name in _FLOATS else int(name[1:])


@functools.cache
def edges(name):
    if name.endswith("x2"):
        halves = edges(name[:-2])
        return [low | high << _width(name[:-2]) for low, high in zip(halves, halves[7:] + halves[:7], strict=True)]
    width = _width(name)
    if name not in _FLOATS:
        values = [2**power + step for power in (0, 5, 6, 7, 8, 15, 16, 23, 24, 31, 32, 63) for step in (-1, 0, 1)]
        return sorted({value % 2**width for value in (*values, -1, -2, -32, -128, -129, -32768, -32769, -(2**31))})
    exponent, fraction = _FLOATS[name]
    unit, bias = 1 << fraction, 2 ** (exponent - 1) - 1
    one, infinity = bias * unit, (2 * bias + 1) * unit
    values = [0, 1, unit // 2, unit - 1, unit, unit + 1, one - unit, one - 1, one, one + 1, one + unit // 2]
    values += [one + unit + unit // 4, infinity - 1, infinity, infinity + 1, infinity + unit // 2, infinity + unit - 1]
    values += [
        one + power * unit - step for power in (7, 8, 15, 16, 31, 32, 63, 64) if power <= bias for step in (0, 1)
    ]
    return [value | sign << width - 1 for value in values for sign in (0, 1)]


def draw(dice, name):
    if name.endswith("x2"):
        return draw(dice, name[:-2]) | draw(dice, name[:-2]) << _width(name[:-2])
    kind, width = dice.below(8), _width(name)
    if kind < 2:
        return dice.bits(width) if kind else dice.pick(edges(name))
    if name not in _FLOATS:
        small, sized = dice.below(80) - 8, dice.bits(1 + dice.below(width)) * dice.pick((1, -1))
        return (small if kind < 5 else sized) % 2**width
    exponent, fraction = _FLOATS[name]
    spread = (2, 2, 6, 6, 30, 150)[kind - 2]
    power = min(max(2 ** (exponent - 1) - 1 + dice.below(2 * spread) - spread, 0), 2**exponent - 2)
    zeros = dice.below(fraction) * dice.below(2)  # short fractions make ties
    return dice.below(2) << width - 1 | power << fraction | dice.bits(fraction) >> zeros << zeros
