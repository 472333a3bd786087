// Asynchronous copies from global to shared memory, for exercises.ipynb.
#pragma once

__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a cp.async of one float, as a group of its own.
__device__ void start_copy(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until this thread has at most PENDING copies in flight. Those are its latest.
template <int PENDING>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

struct __align__(64) TensorMap {
  char opaque[128];
};

// Each of its phases ends when one TMA copy has landed. The first phase has parity 0, the next 1, and so on in turn.
struct MBarrier {
  unsigned long long state;

  __device__ void init() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(this)) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ void wait(int parity) {
    for (unsigned ended = 0; !ended;)
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(ended)
                   : "r"(shared_address(this)), "r"(parity)
                   : "memory");
  }
};

// Starts a TMA copy of one row of a matrix.
template <int COLUMNS>
__device__ void start_row(float (&to)[COLUMNS], const TensorMap& matrix, int row, MBarrier& full) {
  const unsigned barrier = shared_address(&full);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "n"(4 * COLUMNS) : "memory");
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(shared_address(to)), "l"(&matrix), "r"(0), "r"(row), "r"(barrier)
               : "memory");
}
