"""Kernels to draw, and reading a figure back."""

import numpy as np

import workbench as wb


@wb.Kernel.from_spec
def transpose(w, x, y, *, PITCH):
    tile = w.shared((32, PITCH), np.float32)
    tile[w.plane, w.lane] = x[w.plane, w.lane]
    w.sync()
    y[w.plane, w.lane] = tile[w.lane, w.plane]


def transposed(pitch=32, **options):
    x, y = np.zeros((2, 32, 32), "f4")
    return transpose.launch(1, 1024, x, y, PITCH=pitch, **({"trace": True, "count": True} | options))


@wb.Kernel.from_spec
def idle(w, x):
    pass


def operands(m, n, k, dtype):
    return np.ones((m, k), dtype), np.ones((k, n), dtype)


def words(ax):
    return "\n".join([ax.get_title("left"), *(text.get_text().replace("\n", " ") for text in ax.texts)])


def tips(page):
    """The text for each patch that the pointer can be on."""
    return [patch[-1] for panel in page.picture.maps for patch in panel["patches"]]


def click(explorer, label):
    def buttons(widget):
        yield from [widget] * (getattr(widget, "description", "") == label)
        for child in getattr(widget, "children", ()):
            yield from buttons(child)

    next(buttons(explorer.widget)).click()


def drawn_boxes(ax):
    """The (left, top, width, height, label) of each labelled rectangle."""
    return [
        (*path.get_extents().bounds, label)
        for boxes in ax.collections
        if getattr(boxes, "labels", None) is not None
        for path, label in zip(boxes.get_paths(), boxes.labels, strict=True)
    ]
