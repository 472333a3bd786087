"""Generators of random numbers for the emulated device.

torch's operations draw from Mersenne twisters on the CPU. On a GPU, a generator's state is a Philox seed and offset,
which dropout kernels read and advance themselves. Here the offset also stands for how far the twisters have moved.
"""

import ctypes
import functools
import struct
import zlib
from typing import Any, NamedTuple, Self

import torch

_Twister = torch.Generator
_SEED_AND_OFFSET = struct.Struct("<QQ")
_OFFSET_STEP = 4


def _checksum(twisters: tuple[bytes, ...]) -> int:
    return zlib.crc32(b"".join(twisters))


class _Position(NamedTuple):
    """The twisters' states, with the offset that was last set and their checksum at that time."""

    twisters: tuple[bytes, ...]
    last_offset: int
    last_checksum: int

    @property
    def offset(self) -> int:
        return self.last_offset + _OFFSET_STEP * ((_checksum(self.twisters) - self.last_checksum) % 2**32)


# What each state that was handed out stands for.
_positions: dict[bytes, _Position] = {}


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class _AnyGenerator(type(_Twister)):  # type: ignore[misc]
    __instancecheck__ = staticmethod(functools.partial(type.__instancecheck__, _Twister))


class Generator(_Twister, metaclass=_AnyGenerator):  # type: ignore[misc, valid-type]
    """Takes the place of `torch.Generator`."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return DeviceGenerator() if torch.device(device).type == "cuda" else _Twister(device)


class DeviceGenerator(_Twister):  # type: ignore[misc, valid-type]
    device = torch.device("cuda", 0)

    def __new__(cls, device: Any = None, host: Any = None) -> Any:
        """The default generator is given the host's, from which operations draw if they are passed none."""
        generator = super().__new__(cls, "cpu")
        generator._twisters = (host or generator, generator)
        return generator.set_offset(0)

    def manual_seed(self, seed: int) -> Self:
        for twister in self._twisters:
            _Twister.manual_seed(twister, seed)
        return self.set_offset(0)

    def initial_seed(self) -> int:
        return int(_Twister.initial_seed(self._twisters[0]))

    def get_offset(self) -> int:
        return self._position().offset

    def set_offset(self, offset: int) -> Self:
        self._last_offset, self._last_checksum = offset, _checksum(self._twister_states())
        return self

    def get_state(self) -> torch.Tensor:
        position = self._position()
        state = _SEED_AND_OFFSET.pack(self.initial_seed(), position.offset)
        _positions[state] = position
        return _tensor(state)

    def set_state(self, new_state: torch.Tensor) -> Self:
        state = bytes(new_state.tolist())
        if len(state) != _SEED_AND_OFFSET.size:
            raise RuntimeError("RNG state is wrong size")
        if state not in _positions:
            seed, offset = _SEED_AND_OFFSET.unpack(state)
            return (self if seed == self.initial_seed() else self.manual_seed(seed)).set_offset(offset)
        twisters, self._last_offset, self._last_checksum = _positions[state]
        # The first twister is the one that operations draw from. It may also be the second, so it is restored last.
        for twister, saved in reversed(list(zip(self._twisters, twisters, strict=True))):
            _Twister.set_state(twister, _tensor(saved))
        return self

    def _twister_states(self) -> tuple[bytes, ...]:
        states = [_Twister.get_state(twister) for twister in self._twisters]
        return tuple(ctypes.string_at(state.data_ptr(), state.nbytes) for state in states)

    def _position(self) -> _Position:
        return _Position(self._twister_states(), self._last_offset, self._last_checksum)
