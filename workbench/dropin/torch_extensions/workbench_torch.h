// Takes the place of torch's headers for CUDA streams, guards and error checks. There is one device.
#pragma once
#include <ATen/Context.h>
#include <ATen/DeviceGuard.h>
#include <c10/cuda/CUDAMacros.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#if __has_include(<cublas_v2.h>)
  #include <cublas_v2.h>
#endif

#define C10_CUDA_CHECK(call)                                                        \
  do {                                                                              \
    const cudaError_t error_ = (call);                                              \
    if (error_ != cudaSuccess) cudaGetLastError();                                  \
    TORCH_CHECK(error_ == cudaSuccess, "CUDA error: ", cudaGetErrorString(error_)); \
  } while (0)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define TORCH_CUDABLAS_CHECK(call) TORCH_CHECK(!(call), "CUDA error: cuBLAS failed in " #call)

namespace c10::cuda {

struct CUDAStream {
  cudaStream_t stream() const { return nullptr; }
  operator cudaStream_t() const { return nullptr; }
  DeviceIndex device_index() const { return 0; }
  Device device() const { return {kCUDA, 0}; }
  void synchronize() const { C10_CUDA_CHECK(cudaStreamSynchronize(nullptr)); }
};

struct CUDAGuard {
  CUDAGuard() {}
  explicit CUDAGuard(DeviceIndex) {}
  explicit CUDAGuard(std::optional<Device> device) {
    TORCH_CHECK(!device || device->is_cuda(), "CUDAGuardImpl initialized with non-CUDA DeviceType: ", device->type());
  }
  ~CUDAGuard() {}
  void set_device(Device) {}
  void set_index(DeviceIndex) {}
};
using OptionalCUDAGuard = CUDAGuard;

struct CUDAStreamGuard {
  explicit CUDAStreamGuard(CUDAStream) {}
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) { return {}; }
inline DeviceIndex current_device() { return 0; }
inline DeviceIndex device_count() { return 1; }
inline void set_device(DeviceIndex device) { C10_CUDA_CHECK(cudaSetDevice(device)); }
inline void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }

}  // namespace c10::cuda

namespace at::cuda {

using namespace c10::cuda;

inline cudaDeviceProp* getDeviceProperties(DeviceIndex device) {
  static cudaDeviceProp properties;
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
  return &properties;
}
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
inline int warp_size() { return getCurrentDeviceProperties()->warpSize; }

#if __has_include(<cublas_v2.h>)
inline cublasHandle_t getCurrentCUDABlasHandle() {
  static cublasHandle_t handle;
  if (!handle) cublasCreate(&handle);
  return handle;
}
#endif

}  // namespace at::cuda
