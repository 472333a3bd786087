#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/autograd.h>
#include <torch/library.h>
#include <torch/types.h>

#include <ATen/cuda/CUDAApplyUtils.cuh>
#include <ATen/cuda/CUDAGraphsUtils.cuh>

template <typename T>
__global__ void twice_kernel(const T* x, T* y, int count) {
  if (threadIdx.x < count) y[threadIdx.x] = x[threadIdx.x] + x[threadIdx.x];  // doubles
}

static void launch(const torch::Tensor& x, const torch::Tensor& y, int64_t count, int64_t threads = 128) {
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "twice", [&] {
    twice_kernel<<<1, threads, 0, at::cuda::getCurrentCUDAStream()>>>(x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(),
                                                                      count);
  });
}

torch::Tensor twice(torch::Tensor x, int64_t count, int64_t threads) {
  TORCH_CHECK(x.is_cuda() && x.type().is_cuda() && x.device().type() == torch::kCUDA, "x must be a CUDA tensor");
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  const at::OptionalDeviceGuard other_guard(x.device());
  TORCH_CHECK(at::cuda::getCurrentDeviceProperties()->major == 9 && x.get_device() == 0);
  auto y = torch::empty(x.sizes(), x.options());
  launch(x.contiguous(), y, count, threads);
  return y;
}

// The workspace outlasts the call that makes it.
torch::Tensor remembered(torch::Tensor x) {
  static torch::Tensor workspace = torch::zeros({4}, torch::kCUDA);
  auto y = torch::empty_like(x);
  launch(workspace, y, 4);
  C10_CUDA_CHECK(cudaMemcpy(workspace.data_ptr(), x.data_ptr(), x.nbytes(), cudaMemcpyDeviceToDevice));
  return y;
}

__global__ void store_seed(at::PhiloxCudaState state, uint64_t* seed) {
  *seed = std::get<0>(at::cuda::philox::unpack(state));
}

uint64_t drawn_seed() {
  auto* generator =
      at::get_generator_or_default<at::CUDAGeneratorImpl>({}, at::cuda::detail::getDefaultCUDAGenerator());
  const at::DataPtr buffer = c10::cuda::CUDACachingAllocator::get()->allocate(8);
  const auto side = at::cuda::getStreamFromPool(true), current = at::cuda::getCurrentCUDAStream();
  at::cuda::CUDAEvent stored;
  uint64_t seed;
  store_seed<<<1, 1, 0, side>>>(generator->philox_cuda_state(4), (uint64_t*)buffer.get());
  stored.record(side);
  stored.block(current);
  at::cuda::memcpy_and_sync(&seed, buffer.get(), 8, cudaMemcpyDeviceToHost, current);
  return seed;
}

// x times x. Its backward doubles `count` of the saved elements.
struct Square : torch::autograd::Function<Square> {
  static torch::Tensor forward(torch::autograd::AutogradContext* context, torch::Tensor x, int64_t count) {
    context->save_for_backward({x});
    context->saved_data["count"] = count;
    return x * x;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list gradients) {
    TORCH_CHECK(gradients[0].is_cuda());
    return {twice(context->get_saved_variables()[0], context->saved_data["count"].toInt(), 32) * gradients[0], {}};
  }
};

TORCH_LIBRARY(checked, library) {
  library.def("scale(Tensor x) -> Tensor");
  library.def("square", [](torch::Tensor x, int64_t count) { return Square::apply(x, count); });
}
TORCH_LIBRARY_IMPL(checked, CUDA, library) {
  library.impl("scale", [](torch::Tensor x) { return twice(x, x.numel(), 32); });
}
TORCH_LIBRARY_IMPL(checked, CPU, library) {
  library.impl("scale", [](torch::Tensor x) { return x * 3; });
}
