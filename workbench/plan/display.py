"""The hook by which an object shows itself in a notebook."""

import importlib


def as_html(thing: object) -> str:
    """For a class's `_repr_html_`. The one import that points upwards, and only once a notebook asks."""
    return str(importlib.import_module("workbench.viz.display").html_of(thing))
