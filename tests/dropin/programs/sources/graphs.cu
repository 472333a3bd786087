// Without an argument it checks graphs. With one, it launches a graph that lacks an edge.
#include "check.h"

__global__ void add(int* y, const int* x, int value) { y[threadIdx.x] += (x ? x[threadIdx.x] : 0) + value; }  // adds

int *x, *y, *pinned;
cudaStream_t first, second;
cudaEvent_t event;

int read(const int* from) {
  int value;
  OK(cudaMemcpy(&value, from, 4, cudaMemcpyDeviceToHost));
  return value;
}

cudaGraph_t forked(int value, bool is_ordered) {
  cudaGraph_t graph;
  OK(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
  OK(cudaMemsetAsync(y, 0, 128, first));
  OK(cudaEventRecord(event, first));
  OK(cudaStreamWaitEvent(second, event));
  add<<<1, 32, 0, second>>>(x, nullptr, value);
  OK(cudaEventRecord(event, second));
  if (is_ordered) OK(cudaStreamWaitEvent(first, event));
  add<<<1, 32, 0, first>>>(y, x, 100);  // captures
  OK(cudaStreamWaitEvent(first, event));
  OK(cudaStreamEndCapture(first, &graph));
  return graph;
}

void capture_and_update(bool is_ordered) {
  cudaGraph_t graph = forked(1, is_ordered);
  cudaGraphExec_t executable;
  cudaGraphExecUpdateResultInfo info;
  size_t count;
  EXPECT(!cudaGraphGetNodes(graph, nullptr, &count) && count == 3 && read(x) == 0);
  OK(cudaGraphInstantiate(&executable, graph));
  OK(cudaGraphDestroy(graph));
  for (auto stream : {first, second, first}) OK(cudaGraphLaunch(executable, stream));  // launches
  EXPECT(read(y) == 103);
  OK(cudaGraphExecUpdate(executable, forked(10, true), &info));
  OK(cudaGraphLaunch(executable, first));
  EXPECT(read(y) == 113);
  FAILS(cudaGraphExecUpdate(executable, forked(10, false), &info), cudaErrorGraphExecUpdateFailure);
  EXPECT(info.result == cudaGraphExecUpdateErrorTopologyChanged);
}

void build_by_nodes() {
  cudaGraph_t graph, outer;
  cudaGraphExec_t executable;
  cudaGraphNode_t fill, kernel, copy, host, child;
  int value = 2, *none = nullptr;
  void* arguments[] = {&y, &none, &value};
  const cudaKernelNodeParams launch = {(void*)add, 1, 32, 0, arguments};
  const cudaMemsetParams sevens = {y, 0, 7, 4, 32, 1};
  const cudaHostNodeParams negate = {[](void* data) { *(int*)data *= -1; }, pinned};
  OK(cudaGraphCreate(&graph, 0));
  OK(cudaGraphAddKernelNode(&kernel, graph, nullptr, 0, &launch));
  value = 5;
  OK(cudaGraphAddMemsetNode(&fill, graph, nullptr, 0, &sevens));
  OK(cudaGraphAddDependencies(graph, &fill, &kernel, nullptr, 1));
  OK(cudaGraphAddMemcpyNode1D(&copy, graph, &kernel, 1, pinned, y, 4, cudaMemcpyDeviceToHost));
  OK(cudaGraphAddHostNode(&host, graph, &copy, 1, &negate));
  OK(cudaGraphCreate(&outer, 0));
  OK(cudaGraphAddChildGraphNode(&child, outer, nullptr, 0, graph));
  OK(cudaGraphInstantiate(&executable, outer));
  EXPECT(!cudaGraphLaunch(executable, 0) && !cudaStreamSynchronize(0) && *pinned == -9);
  OK(cudaGraphInstantiate(&executable, graph));
  OK(cudaGraphExecKernelNodeSetParams(executable, kernel, &launch));
  EXPECT(!cudaGraphLaunch(executable, 0) && !cudaStreamSynchronize(0) && *pinned == -12);
  OK(cudaGraphAddDependencies(graph, &host, &fill, nullptr, 1));
  FAILS(cudaGraphInstantiate(&executable, graph), cudaErrorInvalidValue);
}

void spoil_capture(cudaError_t (*misuse)(), cudaError_t error, cudaError_t ending) {
  cudaGraph_t graph;
  OK(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
  FAILS(misuse(), error);
  FAILS(cudaStreamEndCapture(first, &graph), ending);
  EXPECT(!graph);
}

cudaError_t leave_unjoined() {
  cudaEventRecord(event, first), cudaStreamWaitEvent(second, event);
  return cudaMemsetAsync(x, 0, 4, second);
}

int main(int count, char**) {
  const cudaError_t UNSUPPORTED = cudaErrorStreamCaptureUnsupported, INVALIDATED = cudaErrorStreamCaptureInvalidated;
  cudaMalloc(&x, 128), cudaMalloc(&y, 128), cudaMallocHost(&pinned, 4), cudaMemset(x, 0, 128);
  cudaStreamCreate(&first), cudaStreamCreate(&second), cudaEventCreate(&event);
  capture_and_update(count == 1);
  build_by_nodes();
  FAILS(cudaStreamBeginCapture(cudaStreamLegacy, cudaStreamCaptureModeGlobal), UNSUPPORTED);
  spoil_capture([] { return cudaStreamSynchronize(first); }, UNSUPPORTED, INVALIDATED);
  spoil_capture([] { return cudaDeviceSynchronize(); }, UNSUPPORTED, INVALIDATED);
  spoil_capture([] { return cudaMalloc(&y, 4); }, UNSUPPORTED, INVALIDATED);
  spoil_capture([] { return cudaMemsetAsync(x, 0, 4); }, cudaErrorStreamCaptureImplicit, INVALIDATED);
  spoil_capture(leave_unjoined, cudaSuccess, cudaErrorStreamCaptureUnjoined);
}
