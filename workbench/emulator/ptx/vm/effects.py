"""The terms in which a micro-op says what it does. The sanitizer's watchers and the data-flow analyses follow them.

Each operand has a `Role`, which tells the registers that are read and written. Everything else is in `Effects`.
"""

from typing import Literal, NamedTuple

from workbench.core.dtypes import DType
from workbench.emulator.ptx.vm.state import GENERIC

# Only data may hold an undefined value. In the other registers that are read, the sanitizer reports one. A condition
# decides where lanes go, and a control is a count, a member mask or a phase.
ReadRole = Literal["data", "address", "condition", "control", "atomic operand", "accumulator"]
# A result is undefined if the data or the memory behind it is. An accumulator is both read and written.
WriteRole = Literal["result", "defined result", "accumulator"]
# A transferred register is read if the micro-op writes memory, and otherwise written. The last three roles are not
# registers; a callback is the 64-bit address of native code.
Role = Literal[ReadRole, WriteRole, "transferred", "number", "label", "callback"]

# What kind of step a micro-op is. `Instrumenter` has a method `_on_<action>` for each. For "other", the roles of the
# operands say all that there is to watch, and for "python" the micro-op's function reports to the monitor itself.
_OnRegisters = Literal["compute", "permute", "shuffle", "collective", "mma", "wgmma"]
_OnMemory = Literal["locate", "load", "store", "atomic", "move_matrices", "move_fragment"]
_OnCopies = Literal["copy", "bulk_copy", "commit", "wait"]
_OnMbarrier = Literal["mbarrier_init", "mbarrier_init_fence", "mbarrier_arrive", "mbarrier_test"]
_OnTensorMemory = Literal["tensor_allocation", "tensor_access", "tensor_copy", "tensor_product"]
_OnControl = Literal["fence", "barrier", "cluster_barrier", "exit"]
Action = Literal[_OnRegisters, _OnMemory, _OnCopies, _OnMbarrier, _OnTensorMemory, _OnControl, "python", "other"]

# The part of an SM that does the work. "none" is for bookkeeping that a GPU has no instruction for.
Pipe = Literal["integer", "float", "fp64", "special", "tensor", "load/store", "constant", "tma", "control", "none"]

# These three are the PTX memory model's, except that `ld.global.nc` counts as a proxy of its own.
Order = Literal["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]
Scope = Literal["cta", "cluster", "gpu", "sys"]
Proxy = Literal["generic", "async", "tensormap", "alias", "non-coherent"]

# How a thread learns that the work is done. On a commit or a wait, it names the work that is meant.
_ByTcgen05 = Literal["tcgen05 loads", "tcgen05 stores", "tcgen05 commit"]
Completion = Literal[
    "immediate", "cp.async group", "bulk group", "bulk group read", "wgmma group", "mbarrier", _ByTcgen05
]


class Effects(NamedTuple):
    """A handler declares what holds for all of its micro-ops, and lowering adds what the instruction says."""

    action: Action
    pipe: Pipe

    reads: bool = False  # whether it reads memory
    writes: bool = False  # whether it writes memory
    space: int = GENERIC  # the state space that it accesses or fences; for a copy, the destination's
    source_space: int = GENERIC  # for a copy
    size: int = 0  # bytes for each lane, if that is known before the launch
    lanes: int = 0  # If not 0, the addresses come from this many leading lanes, and not from the active ones.
    operation: str = ""  # of an atomic or a reduction, such as "cas"
    dtype: DType | None = None  # of that operation's elements

    order: Order = "weak"
    scope: Scope | None = None
    proxy: Proxy = "generic"
    completion: Completion = "immediate"

    converges: bool = False  # It first waits for the lanes that its operand `members` names.
    aligned: bool = False  # All lanes of a warp must come to this same barrier instruction.
    leaves: bool = False  # The lanes that run it do not go on to the next micro-op.
    multiply_adds: int = 0  # on the tensor cores, for each warp
