"""Validation of single arguments, with messages that name the argument."""

import operator
from typing import Any

import numpy as np

from workbench.core.errors import InvalidConfig


def require_choice(name: str, value: object, choices: tuple[Any, ...]) -> None:
    if isinstance(value, np.ndarray) or value not in choices:
        raise InvalidConfig(f"{name}={value!r} is not known. Use one of {', '.join(map(repr, choices))}.")


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None


def is_positive(value: object) -> bool:
    """Whether it is a positive integer."""
    return isinstance(value, int | np.integer) and bool(value > 0)


def require_positive(name: str, value: object) -> None:
    if not is_positive(value):
        raise InvalidConfig(f"{name}={value!r} is not valid. Use a positive integer.")


def name_of(value: object) -> str:
    """The text for an option's value in a message. A user's function or class goes by its name."""
    return getattr(value, "__name__", None) or str(value)
