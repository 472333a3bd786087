"""The versions of product.cu and their measured times. On a GPU, `python product_times.py` measures them again."""

import functools
import itertools
import json
from pathlib import Path

import workbench as wb

N, VERSIONS = 2048, list(itertools.product((1, 2, 4, 8), (0, 1, 4)))
SAVED = Path(__file__).with_suffix(".json")


@functools.cache
def product(patch, pad):
    return wb.Kernel.from_cuda(Path(__file__).with_name("product.cu"), f"product<{patch}, {pad}>")


def saved():
    """Returns the card's model, such as "H200", and the microseconds of each (patch, pad)."""
    record = json.loads(SAVED.read_text("utf-8"))
    return record["card"].split()[1], dict(zip(VERSIONS, record["microseconds"], strict=True))


def measure():
    """Times each version by graph replay, over enough sets of arrays that none stays in L2."""
    import torch

    from workbench.bench.timing import device_times

    sets = torch.randn(6, 3, N, N, device="cuda")

    def launch(patch, pad, number):
        product(patch, pad).launch((N // (16 * patch),) * 2, (16, 16), *sets[number], N)

    times = device_times({str(version): functools.partial(launch, *version) for version in VERSIONS}, len(sets), 1000)
    record = {"card": torch.cuda.get_device_name(), "microseconds": [round(time, 1) for time in times.values()]}
    SAVED.write_text(json.dumps(record) + "\n", "utf-8")


if __name__ == "__main__":
    measure()
