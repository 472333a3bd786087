// Each kernel is correct, unless BUG is set. A report must then name the lines that end in "// !", and its cure must
// name a line that ends in "// ?". Where a project has had the fault, the comment names its issue or pull request.
typedef unsigned u32;
typedef unsigned long long u64;
struct alignas(64) Map {
  int words[32];
};

#define KERNEL(name)  \
  template <bool BUG> \
  __global__ void __launch_bounds__(384, 1) name(const __grid_constant__ Map map, int* x, int* y, int* zeros)
#define T int(threadIdx.x)
#define B int(blockIdx.x)
#define PTX(text, ...) asm volatile(text : : __VA_ARGS__ : "memory")
#define INLINE __device__ __forceinline__

INLINE u32 smem(const void* p) { return __cvta_generic_to_shared(p); }
INLINE u32 in_block(const void* p, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(smem(p)), "r"(rank));
  return address;
}
INLINE int* peer(int* p) { return (int*)__cluster_map_shared_rank(p, B % 2 ^ 1); }
INLINE void meet_cluster() { PTX("barrier.cluster.arrive; barrier.cluster.wait;"); }
INLINE void meet_relaxed() { PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;"); }
INLINE void fence_async() { PTX("fence.proxy.async;"); }

INLINE void start(u64* gate, int count) { PTX("mbarrier.init.shared.b64 [%0], %1;", "r"(smem(gate)), "r"(count)); }
INLINE void arrive(u64* gate) { PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(smem(gate))); }
INLINE void arrive_at_peer(u64* gate) {
  PTX("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];", "r"(in_block(gate, B % 2 ^ 1)));
}
INLINE void expect(u64* gate, int bytes) {
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(smem(gate)), "r"(bytes));
}
INLINE void await(u64* gate, int parity) {
  PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.b64 p, [%0], %1; @!p bra again; }", "l"(gate),
      "r"(parity));
}

INLINE void fetch(void* to, const void* from, int bytes, u64* gate) {
  expect(gate, bytes);
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];", "r"(smem(to)),
      "l"(from), "r"(bytes), "r"(smem(gate)));
}
INLINE void send(void* to, const void* from, int bytes) {
  PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;", "l"(to),
      "r"(smem(from)), "r"(bytes));
}
INLINE void commit() { PTX("cp.async.bulk.commit_group;"); }
INLINE void await_sent() { PTX("cp.async.bulk.wait_group 0;"); }
INLINE void await_read() { PTX("cp.async.bulk.wait_group.read 0;"); }

// The map's boxes are 32 elements of a vector.
INLINE void fetch_box(void* to, const Map* map, u64* gate) {
  expect(gate, 128);
  PTX("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0}], [%2];",
      "r"(smem(to)), "l"(map), "r"(smem(gate)));
}
INLINE void send_box(const Map* map, int corner, const void* from) {
  PTX("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {%1}], [%2]; cp.async.bulk.commit_group;", "l"(map),
      "r"(corner), "r"(smem(from)));
}
INLINE void point_at(Map* map, const int* array) {
  PTX("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;", "l"(map), "l"(array));
}
INLINE void release_maps() { PTX("fence.proxy.tensormap::generic.release.gpu;"); }
INLINE void acquire_map(const Map* map) { PTX("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;", "l"(map)); }

INLINE void raise_flag(int* flag) { PTX("st.release.gpu.s32 [%0], 1;", "l"(flag)); }
INLINE void await_flag(const int* flag) {
  PTX("{ .reg .pred p; .reg .b32 v; again: ld.acquire.gpu.s32 v, [%0]; setp.eq.s32 p, v, 0; @p bra again; }", "l"(flag));
}

#define SUMS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
INLINE void fence_sums(float (&d)[4]) { asm volatile("wgmma.fence.sync.aligned;" : SUMS::"memory"); }
INLINE void multiply(float (&d)[4], const void* tile) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
      : SUMS
      : "l"(smem(tile) >> 4 & 0x3FFF | 8ull << 16 | 16ull << 32)
      : "memory");
}
INLINE void clear(int* tile) {
  for (int i = T; i < 512; i += blockDim.x) tile[i] = 0;
}

// The async proxy.

// MoonshotAI/FlashKDA 25: only a barrier lies between a conversion and the store of its result.
KERNEL(stores_then_bulk_store) {
  __shared__ alignas(16) int tile[128];
  tile[T] = 2 * x[T];  // !
  if (!BUG) fence_async();
  __syncthreads();
  if (T == 0) send(y, tile, 512), await_read();  // !
}

// MoonshotAI/FlashKDA 25: the only fence is in a loop, which an empty sequence skips.
KERNEL(fence_in_empty_loop) {
  __shared__ alignas(16) int state[128];
  state[T] = 0;  // !
  if (!BUG) fence_async();
  for (int step = 0; step < zeros[0]; ++step) state[T] += x[step], fence_async();
  __syncthreads();
  if (T == 0) send(y, state, 512), await_read();  // !
}

KERNEL(fence_before_the_barrier_by_one) {
  __shared__ alignas(16) int tile[128];
  tile[T] = x[T];  // !
  if (BUG && T == 0) fence_async();
  __syncthreads();
  if (!BUG && T == 0) fence_async();
  if (T == 0) send(y, tile, 512), await_read();  // !
}

KERNEL(stores_then_wgmma) {
  __shared__ alignas(128) int tile[512];
  clear(tile);  // !
  if (!BUG) fence_async();
  __syncthreads();
  float d[4] = {};
  fence_sums(d), multiply(d, tile);  // !
  y[T] = d[0];
}

KERNEL(fence_for_the_wrong_space) {
  __shared__ alignas(16) int tile[128];
  __shared__ u64 full;
  zeros[T] = x[T];  // !
  if (T == 0) start(&full, 1);
  if (BUG) PTX("fence.proxy.async.shared::cta;");
  if (!BUG) PTX("fence.proxy.async.global;");
  __syncthreads();
  if (T == 0) fetch(tile, zeros, 512, &full);  // !
  await(&full, 0);
  y[T] = tile[T];
}

// deepseek-ai/DeepEP 642: a block polls a flag, and then fetches the data with a bulk copy.
KERNEL(flag_then_bulk_load) {
  __shared__ alignas(16) int tile[128];
  __shared__ u64 full;
  if (B == 0) zeros[4 + T] = x[T];  // !
  if (T == 0) start(&full, 1);
  __syncthreads();
  if (B == 0 && T == 0) raise_flag(zeros);
  if (B == 0) return;
  if (T == 0) await_flag(zeros);
  if (!BUG) fence_async();
  if (T == 0) fetch(tile, zeros + 4, 512, &full);  // !
  await(&full, 0);
  y[T] = tile[T];
}

// deepseek-ai/DeepEP 642 and NVIDIA/TransformerEngine 2695: a copy refills a stage that plain loads have read.
KERNEL(loads_then_refill) {
  __shared__ alignas(16) int tile[128];
  __shared__ u64 full;
  if (T == 0) start(&full, 1);
  for (int step = 0; step < 2; ++step) {
    if (!BUG) fence_async();
    __syncthreads();
    if (T == 0) fetch(tile, x + 128 * step, 512, &full);  // !
    await(&full, step);
    y[128 * step + T] = tile[T];  // !
  }
}

KERNEL(cp_async_then_wgmma) {
  __shared__ alignas(128) int tile[512];
  PTX("cp.async.cg.shared.global [%0], [%1], 16; cp.async.wait_all;", "r"(smem(tile + 4 * T)), "l"(zeros));  // !
  if (!BUG) fence_async();
  __syncthreads();
  float d[4] = {};
  fence_sums(d), multiply(d, tile);  // !
  y[T] = d[0];
}

// What a wait completes.

// NVIDIA/Fuser 5448: the wait for a loop's bulk stores follows the loop.
KERNEL(wait_after_the_loop) {
  __shared__ alignas(16) int tile[128];
  for (int step = 0; step < 2; ++step) {
    tile[T] = x[T] + step;  // !
    fence_async(), __syncthreads();
    if (T == 0) send(y + 128 * step, tile, 512);  // !
    if (!BUG || step) await_read();
    __syncthreads();
  }
}

// tile-ai/TileOPs 1550: the thread that stores waits for its copy, but the others refill the buffer at once.
KERNEL(only_the_sender_waits) {
  __shared__ alignas(16) int tile[128];
  for (int step = 0; step < 2; ++step) {
    tile[T] = x[T] + step;  // !
    fence_async(), __syncthreads();
    if (T == 0) send(y + 128 * step, tile, 512), await_read();  // !
    if (!BUG) __syncthreads();
  }
}

KERNEL(flag_after_source_read) {
  __shared__ alignas(16) int tile[4];
  if (T) return;
  if (B == 0) {
    *(int4*)tile = *(int4*)x, fence_async();
    send(zeros + 4, tile, 16), await_read();  // !
    if (!BUG) await_sent();
    raise_flag(zeros);
  } else {
    await_flag(zeros);
    y[0] = zeros[5];  // !
  }
}

KERNEL(own_load_after_source_read) {
  __shared__ alignas(16) int tile[4];
  if (T) return;
  *(int4*)tile = *(int4*)x, fence_async();
  PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], 16;", "l"(zeros), "r"(smem(tile)));  // !
  commit(), await_read();
  PTX("cp.async.bulk.wait_group %0;", "n"(int(BUG)));
  y[0] = zeros[1];  // !
}

KERNEL(source_changed_in_flight) {
  __shared__ alignas(16) int tile[4];
  __shared__ u64 full;
  if (T) return;
  start(&full, 1), fetch(tile, x, 16, &full);  // !
  if (!BUG) await(&full, 0);
  x[2] = -1;  // !
  await(&full, 0);
  y[0] = tile[2];
}

KERNEL(cp_async_source_changed) {
  __shared__ int tile[128];
  PTX("cp.async.ca.shared.global [%0], [%1], 4;", "r"(smem(tile + T)), "l"(x + T));  // !
  if (!BUG) PTX("cp.async.wait_all;");
  x[T] = -1;  // !
  PTX("cp.async.wait_all;");
  y[T] = tile[T];
}

// NVIDIA/Fuser 1769: no barrier follows an mbarrier's initialisation.
KERNEL(no_barrier_after_init) {
  __shared__ u64 gate;
  if (T == 0) start(&gate, 128), atomicExch(zeros, 1);  // !
  while (!atomicOr(zeros, 0));
  if (!BUG) __syncthreads();
  arrive(&gate), await(&gate, 0);  // !
}

KERNEL(barrier_in_place_of_mbarrier) {
  __shared__ int inbox;
  __shared__ u64 full;
  if (T == 0) start(&full, 1), expect(&full, 4);
  meet_cluster();
  const u32 to = in_block(&inbox, B ^ 1), gate = in_block(&full, B ^ 1);
  if (T == 0) PTX("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], 5, [%1];", "r"(to), "r"(gate));  // !
  BUG ? meet_cluster() : await(&full, 0);
  y[128 * B + T] = inbox;  // !
  await(&full, 0);
}

// Tensor maps.

// triton-lang/triton 7293: a kernel makes a map, and its copies are not fenced from that.
KERNEL(map_not_acquired) {
  __shared__ alignas(128) int tile[32];
  __shared__ u64 full;
  if (T) return;
  Map* own = (Map*)zeros;
  *own = map, point_at(own, x + 32), release_maps();  // !
  if (!BUG) acquire_map(own);
  start(&full, 1), fetch_box(tile, own, &full), await(&full, 0);  // !
  y[0] = tile[1];
}

KERNEL(map_from_another_block) {
  __shared__ alignas(128) int tile[32];
  __shared__ u64 full;
  if (T) return;
  Map* own = (Map*)zeros + 1;
  if (B == 0) {
    *own = map;  // !
    if (!BUG) release_maps();
    return raise_flag(zeros);
  }
  await_flag(zeros), acquire_map(own);
  start(&full, 1), fetch_box(tile, own, &full), await(&full, 0);  // !
  y[0] = tile[1];
}

// NVIDIA/cutlass 2162: a grouped GEMM points its map at the next output while a store is in flight.
KERNEL(map_changed_under_a_store) {
  __shared__ alignas(128) int tile[32];
  if (T) return;
  Map* own = (Map*)zeros;
  for (int i = 0; i < 32; ++i) tile[i] = i;
  *own = map, fence_async();
  for (int group = 0; group < 2; ++group) {
    if (!BUG) await_read();
    point_at(own, y + 32 * group), release_maps(), acquire_map(own);  // !
    send_box(own, 0, tile);  // !
  }
  await_read();
}

// The cure is a wait for a bulk group, although the load signals an mbarrier.
KERNEL(map_changed_under_a_load) {
  __shared__ alignas(128) int tiles[2][32];
  __shared__ u64 full[2];
  Map* own = (Map*)zeros;
  if (T == 0) start(full, 1), start(full + 1, 1), *own = map;
  __syncthreads();
  for (int group = 0; group < 2 && T == 0; ++group) {
    if (!BUG) commit(), await_read();
    point_at(own, x + 32 * group), release_maps(), acquire_map(own);  // !
    fetch_box(tiles[group], own, full + group);  // !
    if (group == 0) await_flag(zeros + 32);
  }
  if (T == 32) await(full, 0), atomicExch(zeros + 32, 1), await(full + 1, 0), y[0] = tiles[0][0] + tiles[1][0];
}

KERNEL(map_in_shared_memory) {
  __shared__ alignas(128) int tile[32];
  __shared__ Map copy;
  __shared__ u64 full;
  if (T) return;
  copy = map;
  start(&full, 1), fetch_box(tile, BUG ? &copy : &map, &full), await(&full, 0);  // !
}

KERNEL(map_in_local_memory) {
  __shared__ alignas(128) int tile[32];
  __shared__ u64 full;
  if (T) return;
  Map copy = map;
  copy.words[31 - zeros[0]] = map.words[31];
  start(&full, 1), fetch_box(tile, BUG ? &copy : &map, &full), await(&full, 0);  // !
}

KERNEL(store_at_negative_corner) {
  __shared__ alignas(128) int tile[128];
  tile[T] = T, fence_async(), __syncthreads();
  if (T == 0) send_box(&map, BUG ? -4 : 4, tile), await_read();  // !
}

// Flags, fences and scopes.

// deepseek-ai/DeepEP 136: data from another block is read through the read-only cache.
KERNEL(cached_load_after_flag) {
  if (B == 0) zeros[1 + T] = x[T];  // !
  __syncthreads();
  if (B == 0 && T == 0) raise_flag(zeros);
  if (B == 0) return;
  await_flag(zeros);
  y[T] = BUG ? __ldg(zeros + 1 + T) : zeros[1 + T];  // !
}

// A cached load before the store is harmless, and kernels that work in place have one.
KERNEL(cached_load_in_place) {
  const int old = __ldg(x + T);
  x[T] = old + 1;  // !
  __syncthreads();
  y[T] = BUG ? __ldg(x + 127 - T) : old;  // !
}

// NVIDIA/Fuser 2391: a serial split-K frees its semaphore with no fence.
KERNEL(semaphore_without_fence) {
  volatile int* turn = zeros;
  if (T == 0) while (*turn != B);
  __threadfence(), __syncthreads();
  zeros[1 + T] += x[T];  // !
  if (!BUG) __threadfence();
  __syncthreads();
  if (T == 0) *turn = B + 1;  // ?
}

KERNEL(volatile_data_without_fence) {
  if (T) return;
  volatile int* parts = zeros + 1;
  parts[B] = x[B];  // !
  if (!BUG) __threadfence();
  if (atomicAdd(zeros, 1) < gridDim.x - 1) return;  // ?
  __threadfence();
  y[0] = parts[0] + parts[1];  // !
}

KERNEL(block_fence_in_a_cluster) {
  __shared__ int message, ready;
  if (T == 0) ready = 0;
  meet_cluster();
  if (B == 0 && T == 0) {
    *peer(&message) = 7;  // !
    if (BUG) __threadfence_block();
    if (!BUG) PTX("fence.acq_rel.cluster;");
    atomicExch(peer(&ready), 1);  // ?
  } else if (T == 0) {
    await_flag(&ready);
    y[0] = message;  // !
  }
}

KERNEL(ticket_without_acquire) {
  if (T) return;
  zeros[1 + B] = x[B];  // !
  __threadfence();
  if (atomicAdd(zeros, 1) < gridDim.x - 1) return;  // ?
  if (!BUG) __threadfence();
  y[0] = zeros[1] + zeros[2];  // !
}

KERNEL(block_atomics_between_blocks) {
  BUG ? atomicAdd_block(zeros, 1) : atomicAdd(zeros, 1);  // !
}

KERNEL(relaxed_cluster_barrier) {
  __shared__ int tile[128];
  tile[T] = x[T];  // !
  BUG ? meet_relaxed() : meet_cluster();  // ?
  y[128 * B + T] = peer(tile)[T];  // !
  meet_relaxed();
}

KERNEL(remote_arrival_at_block_scope) {
  __shared__ int message;
  __shared__ u64 full;
  if (T == 0) start(&full, 1);
  meet_cluster();
  if (T) return;
  *peer(&message) = B;  // !
  if (BUG) PTX("mbarrier.arrive.shared::cluster.b64 _, [%0];", "r"(in_block(&full, B ^ 1)));  // ?
  if (!BUG) arrive_at_peer(&full);
  await(&full, 0);
  y[B] = message;  // !
}

// facebookexperimental/triton 1240: a relaxed barrier of the cluster follows an mbarrier's initialisation.
KERNEL(init_without_its_fence) {
  __shared__ u64 gate;
  if (T == 0) start(&gate, 1);  // !
  if (!BUG) PTX("fence.mbarrier_init.release.cluster;");
  meet_relaxed();
  if (T == 0) arrive_at_peer(&gate), await(&gate, 0);  // !
}

// Lanes.

KERNEL(one_lane_arrives) {
  __shared__ int tile[32];
  __shared__ u64 full;
  if (T == 0) start(&full, 1);
  __syncthreads();
  if (T < 32) tile[T] = x[T];  // !
  if (!BUG) __syncwarp();
  if (T == 0) arrive(&full);  // ?
  if (T >= 32) await(&full, 0), y[T] = tile[T % 32];  // !
}

KERNEL(one_lane_waits) {
  __shared__ int tile[32];
  __shared__ u64 full;
  if (T == 0) start(&full, 32);
  __syncthreads();
  if (T < 32) tile[T] = x[T], arrive(&full);  // !
  if (T == 32) await(&full, 0);  // ?
  if (T / 32 == 1) BUG ? (void)__shfl_sync(~0u, T, 0) : __syncwarp();
  if (T / 32 == 1) y[T] = tile[T % 32];  // !
}

KERNEL(one_lane_signals) {
  if (T >= 32) return;
  if (B == 0) {
    zeros[1 + T] = x[T];  // !
    __threadfence();
    if (!BUG) __syncwarp();
    if (T == 0) atomicExch(zeros, 1);  // ?
  } else {
    await_flag(zeros);
    y[T] = zeros[1 + T];  // !
  }
}

// Lifetimes.

KERNEL(peer_not_started) {
  __shared__ int inbox[128];
  if (!BUG) meet_relaxed();
  peer(inbox)[T] = x[T];  // !
  meet_cluster();
  y[128 * B + T] = inbox[T];
}

// Only the first block is read from, so in most orders it is not the one that has exited.
KERNEL(peer_may_exit) {
  __shared__ int tile[128];
  tile[T] = x[T];
  meet_cluster();
  if (B == 0) y[T] = peer(tile)[T];  // !
  if (!BUG) meet_relaxed();
}

// facebookexperimental/triton 1105: a block frees its peer's last stage, for which nothing waits.
KERNEL(arrival_at_a_departed_peer) {
  __shared__ u64 empty;
  if (T == 0) start(&empty, 1);
  meet_cluster();
  if (T == 64) arrive_at_peer(&empty);  // !
  if (!BUG && T == 0) await(&empty, 0);
}

KERNEL(exit_with_load_in_flight) {
  __shared__ alignas(16) int tiles[2][4];
  __shared__ u64 full[2];
  if (T) return;
  for (int i = 0; i < 2; ++i) start(full + i, 1), fetch(tiles[i], x, 16, full + i);  // !
  await(full + 1, 0);
  if (!BUG) await(full, 0);
}

KERNEL(exit_with_source_in_flight) {
  __shared__ alignas(16) int tile[4];
  __shared__ u64 full;
  if (T == 0) start(&full, 1), expect(&full, 16), *(int4*)tile = *(int4*)x, fence_async();
  meet_cluster();
  if (T == 0 && B == 0)
    PTX("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];",  // !
        "r"(in_block(tile, 1)), "r"(smem(tile)), "r"(in_block(&full, 1)));
  if (B == 1) await(&full, 0);
  if (!BUG) meet_cluster();
}

KERNEL(exit_with_store_in_flight) {
  __shared__ alignas(128) int tile[4];
  if (T == 0) {
    for (int i = 0; i < 4; ++i) tile[i] = x[i];
    fence_async();
    send(y, tile, 16);  // !
    if (!BUG) await_read();
  }
}

// The rules of single instructions.

KERNEL(registers_oversubscribed) {
  if (T < 128) PTX("setmaxnreg.dec.sync.aligned.u32 %0;", "n"(BUG ? 40 : 24));
  if (T >= 128) PTX("setmaxnreg.inc.sync.aligned.u32 240;");  // !
  __syncthreads();
  y[T] = 1;
}

KERNEL(wgmma_in_three_warps) {
  __shared__ alignas(128) int tile[512];
  clear(tile), fence_async(), __syncthreads();
  float d[4] = {};
  if (T >= 32 * BUG) fence_sums(d), multiply(d, tile);  // !
  y[T] = d[0];
}

// NVIDIA/Fuser 3680: the sums are scaled between two wgmmas.
KERNEL(no_fence_after_scaling) {
  __shared__ alignas(128) int tile[512];
  clear(tile), fence_async(), __syncthreads();
  float d[4] = {};
  fence_sums(d);
  for (int step = 0; step < x[0]; ++step) {
    multiply(d, tile);  // !
    for (float& sum : d) sum *= 0.5f;
    if (!BUG) fence_sums(d);
  }
  y[T] = d[0];
}

KERNEL(warps_at_two_barriers) {
  if (T < (BUG ? 64 : 128)) {
    y[T] = x[T];
    __syncthreads();  // !
    zeros[T] = y[T ^ 32];
  } else {
    zeros[T] = 5;
    __syncthreads();  // !
    y[T] = zeros[T ^ 32] + 1;
  }
}

KERNEL(one_barrier_two_counts) {
  if (T < 96) PTX("bar.sync 1, %0;", "r"(BUG && T / 32 == 1 ? 64 : 96));  // !
}

KERNEL(two_arrivals_in_a_phase) {
  if (T < 32) PTX("bar.arrive 1, 64;");
  if (T < 32 && BUG) PTX("bar.arrive 1, 64;");  // !
  if (T / 32 == 1 && !BUG) PTX("bar.sync 1, 64;");
}

KERNEL(cluster_wait_without_arrival) {
  if (!BUG) PTX("barrier.cluster.arrive;");
  PTX("barrier.cluster.wait;");  // !
}

KERNEL(wait_at_a_peer) {
  __shared__ u64 gate;
  if (T == 0) start(&gate, 1), arrive(&gate);
  meet_cluster();
  await(BUG ? (u64*)peer((int*)&gate) : &gate, 0);  // !
  meet_cluster();
}

KERNEL(phase_that_nothing_sees) {
  __shared__ u64 gate;
  if (T) return;
  for (int life = 0; life < 2; ++life) {
    start(&gate, 1), arrive(&gate);
    if (!BUG) await(&gate, 0);
    arrive(&gate), await(&gate, 1), arrive(&gate);  // !
  }
}

KERNEL(arrival_that_must_not_complete) {
  __shared__ u64 gate;
  if (T) return;
  start(&gate, BUG ? 1 : 2);
  PTX("{ .reg .b64 state; mbarrier.arrive.noComplete.shared.b64 state, [%0], 1; }", "r"(smem(&gate)));  // !
}

KERNEL(source_longer_than_copy) {
  __shared__ int tile[128];
  const int bytes = BUG ? x[2] : min(x[2], 4);
  PTX("cp.async.ca.shared.global [%0], [%1], 4, %2; cp.async.wait_all;", "r"(smem(tile + T)), "l"(x), "r"(bytes));  // !
  y[T] = tile[T];
}

// Overruns into a neighbour.

KERNEL(into_the_next_local_array) {
  int a[8], b[8];
  for (int i = 0; i < x[5] + BUG; ++i) a[i] = x[i];  // !
  for (int i = 0; i < x[5]; ++i) b[i] = x[i + 1];
  y[T] = (T % 2 ? a : b)[x[T] % 8];
}

KERNEL(into_the_next_parameter) {
  y[T] = map.words[x[28] + BUG];  // !
}
