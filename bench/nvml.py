"""Reads reference values for GPU 0 from NVML. Calls getters only."""

import ctypes
from functools import cache

NVML_CLOCK_SM = 1


@cache
def open_device() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """Returns the initialized library and the handle of GPU 0."""
    library, device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    if code := library.nvmlInit_v2():
        raise RuntimeError(f"nvmlInit_v2 returned {code}")
    if code := library.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device)):
        raise RuntimeError(f"nvmlDeviceGetHandleByIndex_v2 returned {code} for index 0")
    return library, device


def read_energy_joules() -> float:
    library, device = open_device()
    millijoules = ctypes.c_ulonglong()
    if code := library.nvmlDeviceGetTotalEnergyConsumption(device, ctypes.byref(millijoules)):
        raise RuntimeError(f"nvmlDeviceGetTotalEnergyConsumption returned {code}")
    return millijoules.value / 1e3


def read_sm_clock_mhz() -> int:
    library, device = open_device()
    clock_mhz = ctypes.c_uint()
    if code := library.nvmlDeviceGetClockInfo(device, NVML_CLOCK_SM, ctypes.byref(clock_mhz)):
        raise RuntimeError(f"nvmlDeviceGetClockInfo returned {code}")
    return clock_mhz.value
