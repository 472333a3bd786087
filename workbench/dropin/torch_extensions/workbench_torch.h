// Takes the place of torch's headers for CUDA streams, events, guards, allocators and error checks.
// There is one device, and every stream is the default one.
#pragma once
#include <ATen/Context.h>
#include <ATen/DeviceGuard.h>
#include <c10/cuda/CUDAMacros.h>
#include <c10/util/Logging.h>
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
#define C10_CUDA_CHECK_WARN(call)                               \
  do {                                                          \
    if (const cudaError_t error_ = (call)) {                    \
      cudaGetLastError();                                       \
      TORCH_WARN("CUDA warning: ", cudaGetErrorString(error_)); \
    }                                                           \
  } while (0)
#define C10_CUDA_ERROR_HANDLED(call) call
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define AT_CUDA_DRIVER_CHECK(call) TORCH_CHECK(!(call), "CUDA driver error in " #call)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define TORCH_CUDABLAS_CHECK(call) TORCH_CHECK(!(call), "CUDA error: cuBLAS failed in " #call)

namespace c10::cuda {

struct CUDAStream {
  cudaStream_t stream() const { return nullptr; }
  operator cudaStream_t() const { return nullptr; }
  bool operator==(const CUDAStream&) const { return true; }
  StreamId id() const { return 0; }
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

struct CUDAEvent {
  CUDAEvent(unsigned = 0) {}
  void record(CUDAStream = {}) {}
  void block(CUDAStream) {}
  void synchronize() const { CUDAStream().synchronize(); }
  bool query() const { return synchronize(), true; }
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getStreamFromPool(int = 0, DeviceIndex = -1) { return {}; }
inline void setCurrentCUDAStream(CUDAStream) {}
inline void stream_synchronize(cudaStream_t stream) { C10_CUDA_CHECK(cudaStreamSynchronize(stream)); }
inline cudaError_t GetDevice(DeviceIndex* device) { return *device = 0, cudaSuccess; }
inline cudaError_t SetDevice(DeviceIndex device) { return cudaSetDevice(device); }
inline cudaError_t MaybeSetDevice(DeviceIndex device) { return cudaSetDevice(device); }
inline DeviceIndex current_device() { return 0; }
inline DeviceIndex device_count() { return 1; }
inline void set_device(DeviceIndex device) { C10_CUDA_CHECK(cudaSetDevice(device)); }
inline void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }

inline void memcpy_and_sync(void* to, const void* from, int64_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, kind, stream));
  stream_synchronize(stream);
}

namespace CUDACachingAllocator {

inline void* raw_alloc(size_t bytes) {
  void* data;
  C10_CUDA_CHECK(cudaMalloc(&data, bytes));
  return data;
}
inline void raw_delete(void* data) { cudaFree(data); }
inline void recordStream(const DataPtr&, CUDAStream) {}
inline void emptyCache() {}

struct CUDAAllocator {
  DataPtr allocate(size_t bytes) const {
    void* data = raw_alloc(bytes);
    return {data, data, raw_delete, Device(kCUDA, 0)};
  }
};
inline CUDAAllocator* get() {
  static CUDAAllocator allocator;
  return &allocator;
}

}  // namespace CUDACachingAllocator
}  // namespace c10::cuda

namespace at::cuda {

using namespace c10::cuda;

inline cudaDeviceProp* getDeviceProperties(DeviceIndex device) {
  static cudaDeviceProp properties;
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
  return &properties;
}
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
inline auto* getCUDADeviceAllocator() { return CUDACachingAllocator::get(); }
inline bool is_available() { return true; }
inline int warp_size() { return getCurrentDeviceProperties()->warpSize; }

#if __has_include(<cublas_v2.h>)
inline cublasHandle_t getCurrentCUDABlasHandle() {
  static cublasHandle_t handle;
  if (!handle) cublasCreate(&handle);
  return handle;
}
#endif

}  // namespace at::cuda
