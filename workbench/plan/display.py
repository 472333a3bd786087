"""How objects show themselves: in a notebook, and by name in a message."""

import importlib


def as_html(thing: object) -> str:
    """For a class's `_repr_html_`. The one import that points upwards, and only once a notebook asks."""
    return str(importlib.import_module("workbench.viz.display").html_of(thing))


def name_of(part: object) -> str:
    return getattr(part, "__name__", None) or str(part)
