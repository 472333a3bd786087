"""The emulated device's address space.

A device address holds the number of its allocation from bit 40 up. So an overrun cannot reach a neighbouring array, and
a pointer into an array that is gone matches nothing. Host addresses have at most 48 bits, and lie below all of these.
"""

import ctypes

import numpy as np

from workbench.core.dtypes import NDArray

NUMBER_SHIFT = 40
# The generic windows of shared and local memory, and the allocations that the device makes for every launch.
SHARED, LOCAL, PARAMETERS, FUNCTIONS, WORKSPACE, FIRST_ALLOCATION = range(256, 262)
NUMBER_LIMIT = 2**23  # Addresses stay positive as signed integers.

_ORIGIN = 2**38  # An index far below 0 still belongs to its allocation.


def base_address(number: int) -> int:
    return (number << NUMBER_SHIFT) + _ORIGIN


def host_bytes(address: int, size: int) -> NDArray:
    """An array over memory that the caller has checked, and keeps alive."""
    return np.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(address))
