import workbench as wb


def plain(w, y):
    y[w.lane] = w.lane


@wb.Kernel.from_spec
def decorated(w, y):
    plain(w, y)
