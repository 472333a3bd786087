"""Serves a library's CUDA calls, and turns what goes wrong in them into error codes and reports."""

import abc
import ctypes
import re
import threading
from collections.abc import Sequence

from workbench.core.errors import HostFault, InvalidConfig, KernelFault, Unavailable
from workbench.dropin.ledger import Ledger
from workbench.dropin.programs.bridge import Next
from workbench.dropin.programs.calls import find_call
from workbench.dropin.programs.context import Context
from workbench.dropin.programs.images import Image, Stack
from workbench.dropin.programs.status import Failure, Misuse, Status
from workbench.runtime.backends import emulator

# What a library returns when its work on the device fails: CUBLAS_STATUS_EXECUTION_FAILED, CURAND_STATUS_LAUNCH_FAILURE
_LIBRARY_FAILURES = {"cublas": 13, "curand": 201}
# A card stops a kernel for these faults too, and tells the program.
_STICKY = {"out_of_bounds": Status.ILLEGAL_ADDRESS, "misaligned": Status.MISALIGNED_ADDRESS}
_CAPTURING = range(Status.CAPTURE_UNSUPPORTED, Status.CAPTURED_EVENT + 1)
_UNMAPPED = re.compile(r"(0x[0-9a-f]+), which is no argument or variable.*")


class Server(abc.ABC):
    """A subclass says where reports go, and how the user's code is stopped."""

    on_error = Next.LEAVE

    def __init__(self, ledger: Ledger) -> None:
        emulator()  # Its libraries load ahead of the user's, so that at exit they are finalised after it.
        self.context, self._lock = Context(ledger), threading.RLock()
        self.image: Image

    @abc.abstractmethod
    def explain(self, message: str) -> None:
        """Says why a call has failed as it would on a card."""

    @abc.abstractmethod
    def report(self, fault: KernelFault | HostFault) -> None:
        """Takes a fault from which the user's code goes on, with an error code."""

    @abc.abstractmethod
    def stop(self, error: BaseException) -> None:
        """Takes an error from which the user's code cannot go on."""

    def attach(self, image: Image, encode_tensor_map: int) -> None:
        self.image, self.context.encode_tensor_map = image, encode_tensor_map

    def serve(self, name: str, words: Sequence[int], stack: Stack) -> tuple[int, Next]:
        with self._lock:
            try:
                self.context.stack = stack
                return self.result(name, words), Next.GO_ON
            except BaseException as error:  # ctypes would print it, and let the user's code go on.
                if isinstance(error, Unavailable):
                    text = str(error).removesuffix(" Use backend='gpu'.")  # Host code has no such keyword.
                    error = Unavailable(f"{text}{self.image.quoted('', stack)}")
                self.stop(error)
                self._message = ctypes.create_string_buffer(str(error).encode(errors="replace"))
                is_thrown = self.on_error == Next.THROW
                return ctypes.addressof(self._message) if is_thrown else Status.LAUNCH_FAILURE, self.on_error

    def result(self, name: str, words: Sequence[int]) -> int:
        context, library_failure = self.context, _LIBRARY_FAILURES.get(name[:6])
        context.is_per_thread = name.endswith(("_ptsz", "_ptds"))
        name, call = find_call(name)
        try:
            if context.sticky_error and call.needs_device:
                raise Failure(library_failure or context.sticky_error)
            return call(context, words)
        except Failure as error:
            failure = Failure(library_failure) if library_failure and error.status in _CAPTURING else error
            if str(error):
                self.explain(f"{error}{self.image.quoted('', context.stack)}")
        except Misuse as error:
            failure = Failure(library_failure or Status.INVALID_VALUE)
            self.report(HostFault(self._with_history(f"{error.kind}: {name} {error}", "")))
        except KernelFault as fault:
            self._report_launch(fault)
            return Status.SUCCESS  # A launch is asynchronous, so it is the next call that fails.
        if name.startswith(("cuda", "__cuda")):
            context.thread.last_error = failure
        return failure.status

    def _report_launch(self, fault: KernelFault) -> None:
        text = self._with_history(_UNMAPPED.sub(self._unmapped, str(fault), 1), "It was launched at:")
        fault.args = (text, *fault.args[1:])
        if fault.kind == "trap":
            self.context.sticky_error = Status.ASSERT if "the assertion `" in text else Status.LAUNCH_FAILURE
        elif fault.kind in _STICKY:
            self.context.sticky_error = _STICKY[fault.kind]
        else:
            raise fault
        self.report(fault)

    def _unmapped(self, found: re.Match[str]) -> str:
        """Says what the emulator cannot know about an address at which a kernel found no memory."""
        allocation = self.context.memory.find(address := int(found[1], 16))
        if allocation and allocation.freed is not None:
            return f"byte {address - allocation.address:,} of {allocation.name}, which is a use_after_free."
        return f"{found[1]}, which is in no allocation. If that is the host's memory, copy it to the device first."

    def _with_history(self, text: str, heading: str) -> str:
        """Adds the user's lines that made this call, and those that made and freed each allocation that is named."""
        names = dict.fromkeys(re.findall(r"\ballocation\d+\b", text.partition("\n")[0]))
        text += self.image.quoted(heading, self.context.stack)
        for allocation in filter(None, map(self.context.memory.named.get, names)):
            text += self.image.quoted(f"{allocation.name} was made at:", allocation.made)
            text += self.image.quoted("It was freed at:", allocation.freed or ())
        return text


class CallServer(Server):
    """For functions that Python calls. It keeps what goes wrong until the function has returned."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._errors: list[BaseException] = []
        self._explanation = ""

    def explain(self, message: str) -> None:
        self._explanation = message

    def report(self, fault: KernelFault | HostFault) -> None:
        self.stop(fault)

    def stop(self, error: BaseException) -> None:
        self._errors.append(error)

    def raise_first_error(self, ending: HostFault | None = None) -> None:
        """It leaves the device fit for the next call."""
        __tracebackhide__ = True
        context, errors, explanation = self.context, self._errors, self._explanation
        ignored = context.thread.last_error
        self._errors, self._explanation = [], ""
        context.sticky_error, context.thread.last_error = Status.SUCCESS, None
        context.timeline.wait_for_all()
        if errors:
            raise errors[0] from None
        if ending:
            raise ending from InvalidConfig(explanation) if explanation else None
        if ignored and str(ignored):
            raise InvalidConfig(explanation)
