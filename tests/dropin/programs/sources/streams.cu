// Each case races, unless the program gets a second argument.
#include <cstdio>
#include <string>

__global__ void fill(int* y, int value) { y[blockIdx.x * blockDim.x + threadIdx.x] = value; }
__global__ void add(const int* x, int* y, bool waits) {
  if (waits) cudaGridDependencySynchronize();
  y[threadIdx.x] += x[threadIdx.x];  // adds
}

extern "C" int cublasCreate_v2(void**);
extern "C" int cublasSetStream_v2(void*, cudaStream_t);
extern "C" int cublasScopy_v2(void*, int, const void*, int, void*, int);

int main(int count, char** words) {
  const std::string name = words[1];
  const bool waits = count > 2;
  int *x, *y, *pinned, *managed, total = 0;
  cudaStream_t first, second, apart;
  cudaEvent_t filled;
  cudaMalloc(&x, 4096), cudaMalloc(&y, 4096), cudaMallocHost(&pinned, 4096), cudaMallocManaged(&managed, 4096);
  cudaStreamCreate(&first), cudaStreamCreate(&second), cudaStreamCreateWithFlags(&apart, cudaStreamNonBlocking);
  cudaEventCreate(&filled);
  cudaMemset(y, 0, 4096);
  cudaDeviceSynchronize();

  fill<<<1, 1024, 0, first>>>(x, 1);
  cudaEventRecord(filled, first);
  if (name == "kernels") {
    if (waits) cudaStreamWaitEvent(second, filled);
    add<<<1, 32, 0, second>>>(x, y, false);
  } else if (name == "copy") {
    if (waits) cudaEventSynchronize(filled);
    cudaMemcpyAsync(y, x, 128, cudaMemcpyDeviceToDevice, second);  // copies
  } else if (name == "blas") {
    void* handle;
    cublasCreate_v2(&handle);
    cublasSetStream_v2(handle, waits ? first : second);
    cublasScopy_v2(handle, 4, x, 1, y, 1);  // calls cuBLAS
  } else if (name == "non-blocking") {
    fill<<<1, 32>>>(y, 0);
    add<<<1, 32, 0, waits ? second : apart>>>(x, y, false);
  } else if (name == "columns") {
    cudaMemset2DAsync(y + 2, 32, 0, 8, 4, first);
    cudaMemset2DAsync(y + (waits ? 4 : 3), 32, 0, 8, 4, second);  // clears
  } else if (name == "dependent") {
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {1, 32, 0, first, &early, 1};
    cudaLaunchKernelEx(&config, add, (const int*)x, y, waits);
  } else if (name == "download") {
    cudaMemcpyAsync(pinned, x, 4096, cudaMemcpyDeviceToHost, first);
    if (waits) cudaStreamSynchronize(first);
    total = pinned[5];  // reads pinned memory
  } else if (name == "upload") {
    cudaMemcpyAsync(y, pinned, 4096, cudaMemcpyHostToDevice, first);
    total = pinned[5];
    if (waits) cudaStreamSynchronize(first);
    *(volatile int*)pinned = 2;  // refills
  } else if (name == "managed") {
    fill<<<1, 1024>>>(managed, 1);
    if (waits) cudaDeviceSynchronize();
    total = managed[5];  // reads managed memory
  }
  printf("%d\n", total);
}
