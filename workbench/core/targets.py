"""Targets: the GPUs that plans are made for and that the emulator imitates, and the limits that all of them share."""

from dataclasses import dataclass

from workbench.core.architectures import Architecture, architecture_of
from workbench.core.errors import InvalidConfig, Unavailable
from workbench.core.layouts import round_up

WARP_SIZE = 32
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_CLUSTER = 8  # the portable size, which every GPU with clusters runs
MAX_STATIC_SHARED = 49_152
MAX_REGISTERS = 256  # per thread
MAX_GRID = (2**31 - 1, 65535, 65535)
SCHEDULERS = 4  # per SM; a warp stays with one scheduler, and takes its registers from that one's share
RESERVED_SHARED = 1024  # bytes of shared memory that the system reserves for each resident block
MBARRIER_BYTES = 8
SECTOR_BYTES = 32  # the smallest transfer from global memory
BANKS, BANK_BYTES = 32, 4  # of shared memory


@dataclass(frozen=True)
class Target:
    """One card: its compute capability, which decides its architecture, and its own SM count and shared memory."""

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
    def architecture(self) -> Architecture:
        return architecture_of(self.capability)

    def clusters(self, size: int) -> int:
        """How many clusters of `size` blocks run at once, with one block on each SM.

        A cluster must fit in one GPC (a group of SMs), so large clusters leave some SMs idle. An H100 is taken to hold
        66 clusters of 2 blocks, 39 of 3, 30 of 4 and 15 of 8.
        """
        usable = self.multiprocessors if size <= 2 else self.multiprocessors * 10 // 11 - size % 2
        return max(usable // size, 1)

    def most_warps(self, registers: int) -> int:
        """How many fit in an SM's register file. Each scheduler has an equal share, and registers come in eights."""
        return self.architecture.registers // SCHEDULERS // (round_up(max(registers, 1), 8) * WARP_SIZE) * SCHEDULERS

    def most_threads(self, registers: int) -> int:
        """The largest block that fits the register file."""
        return min(self.most_warps(registers) * WARP_SIZE, MAX_THREADS)

    def can_run(self, arch: str) -> bool:
        """Whether it runs PTX for this architecture. The suffix "a" ties PTX to one, and "f" to one family."""
        capability = int(arch.partition("_")[2].rstrip("af"))
        if arch.endswith("a"):
            return self.architecture.name.rstrip("a") == f"sm_{capability}"
        return capability <= self.capability and (not arch.endswith("f") or capability // 10 == self.capability // 10)

    @property
    def arch(self) -> str:
        """The architecture as the compiler names it, such as "sm_90a"."""
        return self.architecture.name


_CARDS = (("A100", 80, 108), ("A10", 86, 72), ("L40S", 89, 142), ("H100", 90, 132), ("H200", 90, 132))
_BLACKWELLS = (("B200", 100, 148), ("RTX5090", 120, 170))
TARGETS = tuple(Target(name, sm, count, architecture_of(sm).shared_bytes) for name, sm, count in _CARDS + _BLACKWELLS)


def as_target(target: Target | str) -> Target:
    """Looks a target up by a name such as "H100" or "sm_90". A `Target` is returned as it is."""
    if isinstance(target, Target):
        return target
    for known in TARGETS:
        if str(target).lower() in (known.name.lower(), known.arch, f"sm_{known.capability}"):
            return known
    names = ", ".join(f"{known.name!r} (sm_{known.capability})" for known in TARGETS)
    raise InvalidConfig(f"unknown target {target!r}. Use one of {names}, or describe yours with wb.Target.")


H100 = as_target("H100")
_for_host_arrays = [H100]


def host_target() -> Target:
    """The GPU that the shipped operations plan host arrays for: an H100, or the one that `wb.emulate` shows."""
    return _for_host_arrays[0]


def set_host_target(target: Target) -> None:
    _for_host_arrays[0] = target
