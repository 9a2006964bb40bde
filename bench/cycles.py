"""Times GPU work on the device, in seconds and in the cycles of one SM, without NVML."""

import ctypes
import importlib

# Writes %clock64 and %globaltimer to `out`. Each SM has its own cycle counter, so only SM 0 writes.
KERNEL = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry stamp(.param .u64 out) {
    .reg .pred other;
    .reg .u32 sm;
    .reg .u64 to, cycles, nanoseconds;
    mov.u32 sm, %smid;
    setp.ne.u32 other, sm, 0;
    @other ret;
    ld.param.u64 to, [out];
    mov.u64 cycles, %clock64;
    mov.u64 nanoseconds, %globaltimer;
    st.v2.u64 [to], {cycles, nanoseconds};
    ret;
}
"""
# Large enough that every SM runs at least one block.
BLOCK_COUNT = 1024


class CycleCounter:
    """Times the work that PyTorch queues between `start_timing` and `stop_timing`."""

    def __init__(self) -> None:
        torch = importlib.import_module("torch")
        self.timestamps = torch.zeros(2, 2, device="cuda", dtype=torch.int64)
        self.cuda, self.kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        module = ctypes.c_void_p()
        if code := self.cuda.cuModuleLoadData(ctypes.byref(module), KERNEL):
            raise RuntimeError(f"cuModuleLoadData returned {code} for the timestamp kernel")
        if code := self.cuda.cuModuleGetFunction(ctypes.byref(self.kernel), module, b"stamp"):
            raise RuntimeError(f"cuModuleGetFunction returned {code} for the timestamp kernel")

    def start_timing(self) -> None:
        self._record_timestamp(0)

    def stop_timing(self) -> tuple[float, int]:
        """Synchronizes with the GPU, and returns the elapsed seconds and cycles."""
        self._record_timestamp(1)
        first, last = self.timestamps.tolist()
        return (last[1] - first[1]) / 1e9, last[0] - first[0]

    def _record_timestamp(self, row_index: int) -> None:
        output_address = ctypes.c_uint64(self.timestamps[row_index].data_ptr())
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(output_address))
        if code := self.cuda.cuLaunchKernel(
            self.kernel, BLOCK_COUNT, 1, 1, 1, 1, 1, 0, None, arguments, None
        ):
            raise RuntimeError(f"cuLaunchKernel returned {code} for the timestamp kernel")
