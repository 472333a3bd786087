"""Fit the time model's ratios to the families that are not held out: python -m tests.timings.fit"""

import argparse
import itertools

import numpy as np

from tests.timings.catalog import CARDS, FAMILIES, HELD_OUT, recording
from tests.timings.score import with_arrays
from workbench.core.targets import H100
from workbench.emulator.timing.card import as_card
from workbench.emulator.timing.model import FITTED, Fitted, predict
from workbench.runtime.estimator import observe

STEP = 0.25  # Each ratio's logarithm moves by this much, to find its effect.
SMALL_ERROR = 0.12  # Larger errors count by their size and not by its square, so that outliers do not lead.
DAMPING = 0.3


def observations():
    """Return what the model sees of each launch, with a card that is drawn at random, and its cold time there."""
    found, recorded = [], {card: recording(card)["launches"] for card in CARDS}
    cards = iter(np.random.default_rng(0).choice(CARDS, len(recorded[CARDS[0]])))
    for launch, kernel, args in with_arrays(family for family in FAMILIES if family.name not in HELD_OUT):
        seen, card = [], str(next(cards))
        kernel.launch(*args, **launch.keywords, instead=lambda *given, seen=seen: seen.extend(observe(*given, H100)))
        found.append((seen, as_card(card), recorded[card][launch.name]["cold"]["us"]))
    return found


def log_errors(observed, ratios):
    return np.log([predict(*seen, card, fitted=Fitted(*ratios)).microseconds / time for seen, card, time in observed])


def improved(observed, ratios, errors):
    """Take one damped Gauss-Newton step."""
    identity, change = np.eye(len(ratios)), np.zeros(len(ratios))
    slopes = np.transpose([log_errors(observed, ratios * np.exp(STEP * axis)) - errors for axis in identity])
    for _ in range(8):
        weighted = slopes.T / np.maximum(np.abs(errors + slopes @ change), SMALL_ERROR)
        change = -np.linalg.solve(weighted @ slopes + DAMPING * identity, weighted @ errors)
    return (ratios * np.exp(STEP * change.clip(-2, 2))).round(2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="how many to take from the shipped ratios (default: 2)")
    steps, observed, ratios = parser.parse_args().steps, observations(), np.array(FITTED)
    for step in itertools.count():
        errors = log_errors(observed, ratios)
        print(f"mean |log error| {np.abs(errors).mean():.4f}: {Fitted(*ratios.tolist())}", flush=True)
        if step >= steps:
            return
        ratios = improved(observed, ratios, errors)


if __name__ == "__main__":
    main()
