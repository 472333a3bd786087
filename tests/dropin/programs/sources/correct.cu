// A correct program, which checks what each family of calls returns.
#include <cuda.h>
#include <string.h>

#include <thread>
#include <vector>

#include "check.h"

const int N = 64;
__constant__ int factors[2];
__device__ int total;
__managed__ int everywhere = 2;

struct Span {
  int* data;
  int size;
};

__global__ void scale(Span span) {
  if (threadIdx.x < span.size) span.data[threadIdx.x] *= factors[1];
}
__global__ void add_up(int** table) { atomicAdd(&total, table[0][threadIdx.x]); }
__global__ void fill(int* out, int value) { out[blockIdx.x * blockDim.x + threadIdx.x] = value; }
__global__ void increment() { ++everywhere; }
__global__ void greet() { printf("device\n"); }
__global__ void __launch_bounds__(64) staged(int* out) {
  extern __shared__ int stage[];
  stage[threadIdx.x] = __clusterSizeInBlocks();
  out[blockIdx.x] = stage[threadIdx.x];
}
__global__ void store_box(const __grid_constant__ CUtensorMap map) {
  __shared__ alignas(128) int box[8];
  for (int i = 0; i < 8; ++i) box[i] = i + 1;
  asm volatile("fence.proxy.async;" ::: "memory");
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {4, 1}], [%1];" ::"l"(&map),
               "r"((unsigned)__cvta_generic_to_shared(box))
               : "memory");
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

int at(const int* device) {
  int value;
  OK(cudaMemcpy(&value, device, sizeof value, cudaMemcpyDeviceToHost));
  return value;
}

void use_memory(int* data) {
  int host[N], chosen[] = {0, 3}, sum, **table, *managed, *pinned, *address;
  for (int i = 0; i < N; ++i) host[i] = i;
  OK(cudaMemcpy(data, host, sizeof host, cudaMemcpyHostToDevice));
  OK(cudaMemcpyToSymbol(factors, chosen + 1, 4, 4));
  scale<<<1, N>>>({data, N});
  OK(cudaMalloc(&table, sizeof data));
  OK(cudaMemcpy(table, &data, sizeof data, cudaMemcpyDefault));
  add_up<<<1, N>>>(table);
  OK(cudaMemcpyFromSymbol(&sum, total, 4));
  EXPECT(sum == 3 * N * (N - 1) / 2);
  OK(cudaGetSymbolAddress((void**)&address, total));
  EXPECT(at(address) == sum);

  OK(cudaMallocManaged(&managed, 4));
  OK(cudaMallocHost(&pinned, 4));
  OK(cudaHostRegister(host, sizeof host, 0));
  FAILS(cudaHostRegister(host + 1, 4, 0), cudaErrorHostMemoryAlreadyRegistered);
  EXPECT(everywhere == 2);
  for (int* both : {managed, pinned, host, &everywhere}) {
    *both = 5;
    scale<<<1, N>>>({both, 1});
    OK(cudaDeviceSynchronize());
    EXPECT(*both == 15);
  }
  increment<<<1, 1>>>();
  OK(cudaDeviceSynchronize());
  EXPECT(everywhere == 16);
  OK(cudaHostUnregister(host));
  cudaPointerAttributes found;
  EXPECT(!cudaPointerGetAttributes(&found, managed) && found.type == cudaMemoryTypeManaged);
  EXPECT(!cudaPointerGetAttributes(&found, data + 1) && found.type == cudaMemoryTypeDevice && !found.hostPointer);
  EXPECT(!cudaPointerGetAttributes(&found, host) && found.type == cudaMemoryTypeUnregistered);
  OK(cudaFree(managed));
  OK(cudaFreeHost(pinned));

  size_t pitch;
  OK(cudaMallocPitch(&address, &pitch, 8, 3));
  OK(cudaMemset2D(address, pitch, 1, 8, 3));
  OK(cudaMemcpy2D(address, pitch, host + 4, 16, 4, 3, cudaMemcpyHostToDevice));
  EXPECT(at(address + pitch / 2) == 12 && at(address + pitch / 2 + 1) == 0x01010101);
  EXPECT(!cuMemsetD32Async(CUdeviceptr(address), 0x12345678, 2, 0) && !cuMemsetD16Async(CUdeviceptr(address), 7, 1, 0));
  EXPECT(at(address) == 0x12340007 && at(address + 1) == 0x12345678);
}

void repeat_launches(int* data) {
  for (int i = 0; i < 1000; ++i) fill<<<1, N>>>(data, 1);
  OK(cudaMemset(data, 0, 4));
  fill<<<1, N>>>(data, 1);
  for (int i = 0; i < 4; ++i) scale<<<1, N>>>({data, N});
  EXPECT(at(data) == 81);
}

void fail_as_a_card_does(int* data) {
  int value;
  void* huge;
  fill<<<1, 1025>>>(data, 0);
  LAUNCH_FAILED(cudaErrorInvalidConfiguration);
  staged<<<1, 1, 65536>>>(data);
  LAUNCH_FAILED(cudaErrorInvalidValue);
  FAILS(cudaFuncSetAttribute(staged, cudaFuncAttributeMaxDynamicSharedMemorySize, 1 << 20), cudaErrorInvalidValue);
  OK(cudaFuncSetAttribute(staged, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536));
  staged<<<1, 1, 65536>>>(data);
  OK(cudaGetLastError());
  void* arguments[] = {&data, &value};
  FAILS(cudaLaunchCooperativeKernel(fill, 100000, 32, arguments), cudaErrorCooperativeLaunchTooLarge);
  FAILS(cudaMalloc(&huge, 1ull << 50), cudaErrorMemoryAllocation);
  FAILS(cudaMemcpy(data, &value, 4, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);
  FAILS(cudaMemcpyToSymbol(value, &value, 4), cudaErrorInvalidSymbol);
  FAILS(cudaSetDevice(1), cudaErrorInvalidDevice);
  EXPECT(!strcmp(cudaGetErrorName(cudaErrorInvalidDevice), "cudaErrorInvalidDevice"));
  EXPECT(!strcmp(cudaGetErrorString(cudaErrorMemoryAllocation), "out of memory"));
  std::thread([] { EXPECT(cudaSetDevice(1) && cudaPeekAtLastError()); }).join();
  OK(cudaGetLastError());
}

void use_streams(int* data) {
  cudaStream_t stream;
  cudaEvent_t start, end;
  float elapsed;
  int called = 0;
  OK(cudaDeviceSynchronize());
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  OK(cudaEventCreate(&start));
  OK(cudaEventCreate(&end));
  OK(cudaEventRecord(start, stream));
  FAILS(cudaEventElapsedTime(&elapsed, start, end), cudaErrorInvalidResourceHandle);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  cudaLaunchConfig_t config = {4, 1, 4, stream, &cluster, 1};
  OK(cudaLaunchKernelEx(&config, staged, data));
  OK(cudaLaunchHostFunc(stream, [](void* flag) { *(int*)flag = 1; }, &called));
  OK(cudaEventRecord(end, stream));
  OK(cudaStreamSynchronize(stream));
  OK(cudaEventElapsedTime(&elapsed, start, end));
  EXPECT(called && at(data + 3) == 2);
  config.gridDim = 3;
  FAILS(cudaLaunchKernelEx(&config, staged, data), cudaErrorInvalidClusterSize);
  OK(cudaStreamDestroy(stream));
  FAILS(cudaStreamSynchronize(stream), cudaErrorInvalidResourceHandle);

  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) threads.emplace_back([=] { fill<<<1, 1>>>(data + i, 10 + i); });
  for (auto& thread : threads) thread.join();
  for (int i = 0; i < 4; ++i) EXPECT(at(data + i) == 10 + i);
}

void ask_about_the_device() {
  struct {
    cudaDeviceProp card;
    int after = 7;
  } found;
  memset(&found.card, 1, sizeof found.card);
  OK(cudaGetDeviceProperties(&found.card, 0));
  EXPECT(found.after == 7 && ((char*)&found.after)[-1] == 0);
  EXPECT(found.card.major == 9 && found.card.maxThreadsDim[2] == 64 && found.card.clusterLaunch);
  int value;
  EXPECT(!cudaDeviceGetAttribute(&value, cudaDevAttrMultiProcessorCount, 0) && value == 132);
  EXPECT(!cudaOccupancyMaxActiveBlocksPerMultiprocessor(&value, fill, 512, 0) && value == 4);
  cudaFuncAttributes kernel;
  OK(cudaFuncGetAttributes(&kernel, staged));
  EXPECT(kernel.maxThreadsPerBlock == 64 && kernel.maxDynamicSharedSizeBytes == 65536 && kernel.numRegs > 0);
}

void use_tensor_map(int* data) {
  decltype(&cuTensorMapEncodeTiled) encode;
  OK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, cudaEnableDefault));
  CUtensorMap map;
  auto with_pitch = [&](cuuint64_t pitch) {
    cuuint64_t extents[] = {8, 4};
    cuuint32_t box[] = {4, 2}, steps[] = {1, 1};
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, data, extents, &pitch, box, steps, {}, {}, {}, {});
  };
  EXPECT(with_pitch(40) == CUDA_ERROR_INVALID_VALUE && with_pitch(64) == CUDA_SUCCESS);
  store_box<<<1, 1>>>(map);
  EXPECT(at(data + 16 + 4) == 1 && at(data + 32 + 7) == 8);
}

struct Buffer {
  int* data;
  Buffer() { OK(cudaMalloc(&data, N * sizeof(int))); }
  ~Buffer() { printf("freed: %d\n", cudaFree(data)); }
} buffer;

void use_volumes() {
  const cudaExtent extent = make_cudaExtent(2, 2, 2);
  char host[] = "abcdefgh";
  cudaMemcpy3DParms copy = {};
  OK(cudaMalloc3D(&copy.dstPtr, make_cudaExtent(3, 3, 3)));
  OK(cudaMemset3D(copy.dstPtr, '.', make_cudaExtent(3, 3, 3)));
  copy.srcPtr = make_cudaPitchedPtr(host, 2, 2, 2), copy.dstPos = make_cudaPos(1, 0, 1), copy.extent = extent;
  copy.kind = cudaMemcpyDefault;
  OK(cudaMemcpy3D(&copy));
  std::swap(copy.srcPtr, copy.dstPtr);
  copy.srcPos = make_cudaPos(0, 1, 1), copy.dstPos = {};
  OK(cudaMemcpy3D(&copy));
  EXPECT(!strcmp(host, ".c...g.."));

  CUdeviceptr start;
  CUdevice device;
  size_t size;
  int major;
  const char* name;
  EXPECT(!cuInit(0) && !cuMemGetAddressRange(&start, &size, CUdeviceptr(copy.srcPtr.ptr) + 5));
  EXPECT(start == CUdeviceptr(copy.srcPtr.ptr) && size == 9 * copy.srcPtr.pitch);
  EXPECT(!cuDeviceGet(&device, 0) &&
         !cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  EXPECT(major == 9 && !cuGetErrorName(cuDeviceGet(&device, 1), &name) && !strcmp(name, "CUDA_ERROR_INVALID_DEVICE"));
}

int main(int count, char** words) {
  use_memory(buffer.data);
  repeat_launches(buffer.data);
  fail_as_a_card_does(buffer.data);
  use_streams(buffer.data);
  ask_about_the_device();
  use_tensor_map(buffer.data);
  use_blas();
  use_volumes();
  printf("host\n");
  for (int i = 0; i < 4; ++i) greet<<<1, 1>>>();
  OK(cudaDeviceSynchronize());
  for (int i = 1; i < count; ++i) printf("%s\n", words[i]);
  return count;
}
