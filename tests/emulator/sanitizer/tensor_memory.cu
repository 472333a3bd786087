// Each kernel is correct, unless BUG is set. A report must then name the lines that end in "// !". A and B are tiles of
// 128 by 32 bytes that hold zeros and ones, with no swizzle.
typedef unsigned u32;
typedef unsigned long long u64;

#define KERNEL(name)  \
  template <bool BUG> \
  __global__ void __launch_bounds__(128) name(float* y)
#define T u32(threadIdx.x)
#define PTX(text, ...) asm volatile(text : : __VA_ARGS__ : "memory")
#define INLINE __device__ __forceinline__

constexpr u32 F16_128_BY_32 = 1 << 4 | 32 / 8 << 17 | 128 / 16 << 24, F16_256_BY_32 = F16_128_BY_32 + (128 / 16 << 24);
constexpr u32 MXFP8_128_BY_32 = 32 / 8 << 17 | 1 << 23 | 128 / 16 << 24;

INLINE u32 smem(const void* p) { return __cvta_generic_to_shared(p); }
INLINE void meet_cluster() { PTX("barrier.cluster.arrive; barrier.cluster.wait;"); }

struct Block {
  alignas(128) u32 tile[1024];
  u64 gate;
  u32 start;

  INLINE void fill(u32 word = 0x3C00) {
    for (u32 i = T; i < 1024; i += 128) tile[i] = word;
  }
  INLINE u64 described() { return smem(tile) >> 4 & 0x3FFF | 8ull << 16 | 16ull << 32 | 1ull << 46; }
  INLINE void await(u32 parity = 0) {
    PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }", "r"(smem(&gate)),
        "r"(parity));
  }
  INLINE void prepare() {
    if (T == 0) PTX("mbarrier.init.shared.b64 [%0], 1;", "r"(smem(&gate)));
    fill();
    PTX("fence.proxy.async;");
    __syncthreads();
  }
  INLINE void allocate(u32 columns) {
    if (T < 32) PTX("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;", "r"(smem(&start)), "r"(columns));
  }
  INLINE void free(u32 columns) {
    if (T < 32) PTX("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;", "r"(start), "r"(columns));
  }
  INLINE void open() { allocate(64), prepare(); }
  INLINE void close() { __syncthreads(), free(64); }
  INLINE u32 own(u32 column = 0) { return start + (T / 32 * 32 << 16) + column; }
  INLINE void commit() {
    if (T == 0) PTX("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];", "r"(smem(&gate)));
  }
  INLINE void multiply(u32 adds = 0, u32 shape = F16_128_BY_32, u64 flaw = 0) {
    if (T == 0)
      PTX("{ .reg .pred p; setp.ne.u32 p, %3, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %1, %2, p; }", "r"(start),
          "l"(described() ^ flaw), "r"(shape), "r"(adds));
  }
  INLINE void multiply_held_a() {
    if (T == 0)
      PTX("tcgen05.mma.cta_group::1.kind::f16 [%0], [%0 + 32], %1, %2, 0;", "r"(start), "l"(described()),
          "r"(F16_128_BY_32));
  }
  INLINE void multiply_scaled() {
    if (T == 0)
      PTX("tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [%0], %1, %1, %2, [%0 + 32], [%0 + 32], 0;", "r"(start),
          "l"(described()), "r"(MXFP8_128_BY_32));
  }
  INLINE void allocate_for_pair() {
    if (T < 32) PTX("tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], 32;", "r"(smem(&start)));
  }
  INLINE void multiply_for_pair() {
    if (T == 0 && blockIdx.x == 0)
      PTX("tcgen05.mma.cta_group::2.kind::f16 [%0], %1, %1, %2, 0;"
          "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%3], %4;",
          "r"(start), "l"(described()), "r"(F16_256_BY_32), "r"(smem(&gate)), "h"((unsigned short)3));
  }
  INLINE void free_for_pair() {
    meet_cluster();
    if (T < 32) PTX("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, 32;", "r"(start));
  }
};
#define BLOCK __shared__ Block b

INLINE float load(u32 address) {
  float value;
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}
INLINE void store(u32 address, u32 word) {
  PTX("tcgen05.st.sync.aligned.32x32b.x8.b32 [%0], {%1, %1, %1, %1, %1, %1, %1, %1};", "r"(address), "r"(word));
}
INLINE void await_loads() { PTX("tcgen05.wait::ld.sync.aligned;"); }
INLINE void await_stores() { PTX("tcgen05.wait::st.sync.aligned;"); }

// Addresses and allocations.

KERNEL(another_warps_rows) {
  BLOCK;
  b.open(), b.multiply(), b.commit(), b.await();
  y[T] = load(BUG ? b.start : b.own());  // !
  b.close();
}

KERNEL(past_the_allocation) {
  BLOCK;
  b.open();
  store(b.own(BUG ? 60 : 56), 1);  // !
  await_stores(), b.close();
}

KERNEL(never_freed) {
  BLOCK;
  b.open();  // !
  if (!BUG) b.close();
}

KERNEL(freed_twice) {
  BLOCK;
  b.open(), b.close();
  if (BUG) b.free(64);  // !
}

KERNEL(odd_number_of_columns) {
  BLOCK;
  b.allocate(BUG ? 96 : 64);  // !
  b.close();
}

KERNEL(allocation_after_relinquishing) {
  BLOCK;
  if (BUG) PTX("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
  __syncthreads();
  b.open();  // !
  b.close();
}

KERNEL(more_than_there_is) {
  BLOCK;
  b.allocate(512);
  if (!BUG) b.free(512);
  b.open();  // !
  b.close();
}

// Undefined cells.

KERNEL(first_product_accumulates) {
  BLOCK;
  b.open();
  b.multiply(BUG);  // !
  b.multiply(1), b.commit(), b.await();
  y[T] = load(b.own());  // !
  b.close();
}

KERNEL(column_beyond_the_product) {
  BLOCK;
  b.open(), b.multiply(), b.commit(), b.await();
  y[T] = load(b.own(31 + BUG));  // !
  b.close();
}

// Work in flight.

KERNEL(load_before_the_wait) {
  BLOCK;
  b.open();
  b.multiply();  // !
  b.commit(), __syncthreads();
  if (!BUG) b.await();
  y[T] = load(b.own());  // !
  b.await(), b.close();
}

KERNEL(commit_before_the_last_product) {
  BLOCK;
  b.open(), b.multiply();
  if (BUG) b.commit();
  b.multiply(1);  // !
  if (!BUG) b.commit();
  __syncthreads(), b.await();
  y[T] = load(b.own());  // !
  b.close();
}

KERNEL(operand_refilled_too_soon) {
  BLOCK;
  b.open();
  b.multiply();  // !
  b.commit(), __syncthreads();
  if (!BUG) b.await();
  b.fill(0);  // !
  b.await(), b.close();
}

KERNEL(freed_under_a_product) {
  BLOCK;
  b.open();
  b.multiply();  // !
  b.commit();
  if (!BUG) b.await();
  b.close();  // !
}

KERNEL(freed_under_another_warps_load) {
  BLOCK;
  b.open(), b.multiply(), b.commit(), b.await();
  y[T] = load(b.own());
  if (!BUG) __syncthreads();
  b.free(64);
}

KERNEL(store_without_its_wait) {
  BLOCK;
  b.open();
  store(b.own(32), 0x3C00);  // !
  if (!BUG) await_stores();
  __syncthreads();
  b.multiply_held_a();  // !
  b.commit(), b.await(), y[T] = load(b.own()), b.close();
}

KERNEL(load_without_its_wait) {
  BLOCK;
  b.open(), b.multiply(), b.commit(), b.await();
  float sum = load(b.own());  // !
  if (!BUG) await_loads();
  __syncthreads();
  b.multiply();  // !
  b.commit(), b.await(1), y[T] = sum, b.close();
}

KERNEL(scales_changed_in_flight) {
  BLOCK;
  b.open(), store(b.own(32), 127), await_stores(), __syncthreads();
  b.multiply_scaled();  // !
  b.commit(), __syncthreads();
  if (!BUG) b.await();
  store(b.own(32), 128);  // !
  await_stores(), b.await(), y[T] = load(b.own()), b.close();
}

KERNEL(no_proxy_fence) {
  BLOCK;
  b.open();
  b.fill(0x4000);  // !
  if (!BUG) PTX("fence.proxy.async;");
  __syncthreads();
  b.multiply();  // !
  b.commit(), b.await(), b.close();
}

// Operands.

KERNEL(scales_differ_between_quarters) {
  BLOCK;
  b.open(), store(b.own(32), 127 + BUG * (T / 32)), await_stores(), __syncthreads();
  b.multiply_scaled();  // !
  b.commit(), b.await(), b.close();
}

KERNEL(shape_that_does_not_exist) {
  BLOCK;
  b.open();
  b.multiply(0, BUG ? F16_256_BY_32 : F16_128_BY_32);  // !
  b.commit(), b.await(), b.close();
}

KERNEL(descriptor_of_a_wgmma) {
  BLOCK;
  b.open();
  b.multiply(0, F16_128_BY_32, u64(BUG) << 46);  // !
  b.commit(), b.await(), b.close();
}

// Pairs of blocks.

KERNEL(pair_whose_peer_is_not_ready) {
  BLOCK;
  meet_cluster(), b.allocate_for_pair(), meet_cluster(), b.prepare();
  if (!BUG) meet_cluster();
  b.multiply_for_pair();
  b.await(), y[128 * blockIdx.x + T] = load(b.own()), b.free_for_pair();
}

KERNEL(pair_whose_peer_does_not_wait) {
  BLOCK;
  meet_cluster(), b.allocate_for_pair(), b.prepare(), meet_cluster();
  b.multiply_for_pair();  // !
  if (!BUG || blockIdx.x == 0) b.await();
  y[128 * blockIdx.x + T] = load(b.own());  // !
  b.free_for_pair();
}

KERNEL(pair_that_allocates_at_once) {
  BLOCK;
  if (!BUG) meet_cluster();
  b.allocate_for_pair();  // !
  __syncthreads(), b.free_for_pair();
}
