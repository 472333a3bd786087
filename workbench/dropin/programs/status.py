"""CUDA's error codes, and the exception with which a served call returns one."""

import enum


class Status(enum.IntEnum):
    """The values of `cudaError_t` that are returned here."""

    SUCCESS = 0
    INVALID_VALUE = 1
    MEMORY_ALLOCATION = 2
    INVALID_CONFIGURATION = 9
    INVALID_PITCH_VALUE = 12
    INVALID_SYMBOL = 13
    INVALID_MEMCPY_DIRECTION = 21
    MISSING_CONFIGURATION = 52
    INVALID_DEVICE_FUNCTION = 98
    INVALID_DEVICE = 101
    INVALID_RESOURCE_HANDLE = 400
    ILLEGAL_STATE = 401
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    ASSERT = 710
    HOST_MEMORY_ALREADY_REGISTERED = 712
    HOST_MEMORY_NOT_REGISTERED = 713
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILURE = 719
    COOPERATIVE_LAUNCH_TOO_LARGE = 720
    CAPTURE_UNSUPPORTED = 900
    CAPTURE_INVALIDATED = 901
    CAPTURE_MERGE = 902
    CAPTURE_UNMATCHED = 903
    CAPTURE_UNJOINED = 904
    CAPTURE_ISOLATION = 905
    CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    GRAPH_UPDATE_FAILURE = 910
    INVALID_CLUSTER_SIZE = 912


class Failure(Exception):
    """A call fails as it would on a card. `why` is shown to the user, where the code alone would say too little."""

    def __init__(self, status: int, why: str = "") -> None:
        super().__init__(why)
        self.status = status


class Misuse(Exception):
    """A call misuses memory. It fails, and is reported too, since programs often ignore the code."""

    def __init__(self, kind: str, what: str) -> None:
        super().__init__(what)
        self.kind = kind


def require(holds: object, status: int = Status.INVALID_VALUE, why: str = "") -> None:
    if not holds:
        raise Failure(status, why)
