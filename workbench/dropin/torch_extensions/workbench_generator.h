// Takes the place of torch's headers for the device's random generator. Host and device draw from the CPU's.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/cuda/PhiloxCudaState.h>
#include <workbench_torch.h>

#ifdef __CUDACC__
  #include <ATen/cuda/PhiloxUtils.cuh>
#endif

namespace at {

// Each request gets a seed of its own, so no offset has to advance.
struct CUDAGeneratorImpl : CPUGeneratorImpl {
  PhiloxCudaState philox_cuda_state(uint64_t) { return {random64(), 0}; }
  std::pair<uint64_t, uint64_t> philox_engine_inputs(uint64_t) { return {random64(), 0}; }
};

namespace cuda::detail {
inline const Generator& getDefaultCUDAGenerator(DeviceIndex = -1) { return at::detail::getDefaultCPUGenerator(); }
}  // namespace cuda::detail

}  // namespace at
