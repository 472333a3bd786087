"""The instructions, by family. To add one, write a function under `@instruction`: see docs/emulator.md."""

from workbench.emulator.ptx.instructions import (  # noqa: F401
    bulk,
    calls,
    conversions,
    floats,
    integers,
    launch_control,
    matrices,
    memory,
    predicates,
    synchronisation,
    tensor_memory,
    warp,
)
from workbench.emulator.ptx.instructions.registry import lower_instruction

__all__ = ["calls", "lower_instruction"]
