// What CUDA 13 removed and many programs still use. It is included only when a build has failed for want of one of
// them.
#pragma once
#ifdef __cplusplus
  #include <cuda_runtime.h>

struct cudaDeviceProp12 : cudaDeviceProp {
  int clockRate, memoryClockRate, deviceOverlap, kernelExecTimeoutEnabled, computeMode, cooperativeMultiDeviceLaunch;
};

inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp12* found, int device) {
  if (cudaError_t error = cudaGetDeviceProperties(static_cast<cudaDeviceProp*>(found), device)) return error;
  cudaDeviceGetAttribute(&found->clockRate, cudaDevAttrClockRate, device);
  cudaDeviceGetAttribute(&found->memoryClockRate, cudaDevAttrMemoryClockRate, device);
  cudaDeviceGetAttribute(&found->deviceOverlap, cudaDevAttrGpuOverlap, device);
  cudaDeviceGetAttribute(&found->kernelExecTimeoutEnabled, cudaDevAttrKernelExecTimeout, device);
  cudaDeviceGetAttribute(&found->computeMode, cudaDevAttrComputeMode, device);
  found->cooperativeMultiDeviceLaunch = 0;
  return cudaSuccess;
}
  #define cudaDeviceProp cudaDeviceProp12

inline cudaError_t cudaThreadSynchronize() { return cudaDeviceSynchronize(); }
inline cudaError_t cudaThreadExit() { return cudaDeviceReset(); }
inline cudaError_t cudaThreadSetLimit(cudaLimit limit, size_t value) { return cudaDeviceSetLimit(limit, value); }
inline cudaError_t cudaThreadSetCacheConfig(cudaFuncCache config) { return cudaDeviceSetCacheConfig(config); }

inline cudaMemLocation cudaMemLocation12(int device) {
  return {device == cudaCpuDeviceId ? cudaMemLocationTypeHost : cudaMemLocationTypeDevice, device};
}
inline cudaError_t cudaMemPrefetchAsync(const void* start, size_t bytes, int device, cudaStream_t stream = 0) {
  return cudaMemPrefetchAsync(start, bytes, cudaMemLocation12(device), 0, stream);
}
inline cudaError_t cudaMemAdvise(const void* start, size_t bytes, cudaMemoryAdvise advice, int device) {
  return cudaMemAdvise(start, bytes, advice, cudaMemLocation12(device));
}

inline cudaError_t cudaGraphAddDependencies(cudaGraph_t graph, const cudaGraphNode_t* from, const cudaGraphNode_t* to,
                                            size_t count) {
  return cudaGraphAddDependencies(graph, from, to, nullptr, count);
}

namespace cub {
  #define WORKBENCH_OPERATOR(Name, expression)                            \
    struct Name {                                                         \
      template <typename A, typename B>                                   \
      __host__ __device__ auto operator()(const A& a, const B& b) const { \
        return expression;                                                \
      }                                                                   \
    }
WORKBENCH_OPERATOR(Sum, a + b);
WORKBENCH_OPERATOR(Max, b > a ? b : a);
WORKBENCH_OPERATOR(Min, b < a ? b : a);
WORKBENCH_OPERATOR(Equality, a == b);
  #undef WORKBENCH_OPERATOR
}  // namespace cub

namespace thrust {
template <typename Argument, typename Result>
struct unary_function {
  typedef Argument argument_type;
  typedef Result result_type;
};
template <typename First, typename Second, typename Result>
struct binary_function {
  typedef First first_argument_type;
  typedef Second second_argument_type;
  typedef Result result_type;
};
}  // namespace thrust
#endif
