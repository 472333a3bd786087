"""What planning needs to know of a GPU."""

from dataclasses import dataclass

from workbench.core.errors import InvalidConfig, Unavailable

PLANE = 32
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_CLUSTER = 8  # the portable size, which every GPU with clusters runs
MAX_STATIC_SHARED = 49_152
REGISTERS = 65_536  # of a block
MAX_REGISTERS = 256  # of a thread
MAX_GRID = (2**31 - 1, 65535, 65535)
SCHEDULERS = 4  # of an SM; a plane stays with one, and takes its registers from that one's share
RESERVED_SHARED = 1024  # bytes of an SM's shared memory that each block takes beside its own
SECTOR_BYTES = 32  # what global memory moves at a time
BANKS, BANK_BYTES = 32, 4  # of shared memory
_DATA_CENTRE = (80, 90, 100, 103)


@dataclass(frozen=True)
class Target:
    name: str
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for

    def __post_init__(self) -> None:
        if self.capability < 80:
            raise Unavailable(f"{self.name} is sm_{self.capability}, but the kernels need sm_80 (Ampere) or later.")
        if self.multiprocessors < 1 or self.shared_bytes < 1:
            raise InvalidConfig(f"{self} describes no GPU: multiprocessors and shared_bytes must be positive.")

    @property
    def resident_threads(self) -> int:
        """Of one multiprocessor."""
        return 2048 if self.capability in _DATA_CENTRE else 1536

    @property
    def resident_blocks(self) -> int:
        """Of one multiprocessor."""
        return 32 if self.capability in _DATA_CENTRE else 16 if self.capability < 89 else 24

    @property
    def largest_cluster(self) -> int:
        """With the non-portable size allowed, as the `gpu` backend and Triton do."""
        return 16 if self.capability in _DATA_CENTRE else MAX_CLUSTER

    def clusters(self, size: int) -> int:
        """That run at once, with an SM for each cube. A cluster stays within a GPC, so large ones leave SMs over."""
        return max(self.multiprocessors * (11 if size <= 2 else 10) // (11 * size), 1)

    @property
    def arch(self) -> str:
        """The compiler's name for it. Hopper's own instructions need the suffix."""
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"


H100 = Target("H100", 90, 132, 232_448)
TARGETS = (
    Target("A100", 80, 108, 166_912),
    Target("A10", 86, 72, 101_376),
    Target("L40S", 89, 142, 101_376),
    H100,
)


def as_target(target: Target | str) -> Target:
    """A target itself, or the one with that name or architecture."""
    if isinstance(target, Target):
        return target
    for known in TARGETS:
        if str(target).lower() in (known.name.lower(), known.arch, f"sm_{known.capability}"):
            return known
    names = ", ".join(f"{known.name!r} (sm_{known.capability})" for known in TARGETS)
    raise InvalidConfig(f"unknown target {target!r}. Use one of {names}, or describe yours with wb.Target.")
