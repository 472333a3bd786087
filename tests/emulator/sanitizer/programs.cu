// Interprets the generated programs of programs.py. Two clusters have two blocks of two warps each, and the first two
// lanes of each warp are the actors.
typedef unsigned u32;
typedef unsigned long long u64;

enum Op {
  LOAD, STORE, COPY_OUT, COPY_IN, SYNC_WARP, SYNC_BLOCK, SYNC_CLUSTER, SYNC_RELAXED, FENCE_BLOCK, FENCE_CLUSTER,
  FENCE_GPU, FENCE_PROXY, SET, SET_RELEASE, POLL, POLL_ACQUIRE, ARRIVE, ARRIVE_AT_BLOCK_SCOPE, AWAIT
};
struct Step {
  int op, actors, block, number;  // `block` owns the cell or the mbarrier; -1 stands for global memory
};

#define PTX(text, ...) asm volatile(text : : __VA_ARGS__ : "memory")
#define POLL_WITH(load) \
  PTX("{ .reg .pred p; .reg .b32 v; again: " load ".gpu.s32 v, [%0]; setp.eq.s32 p, v, 0; @p bra again; }", "l"(flag))

__global__ void interpret(const Step* steps, int count, int4* cells, int4* outbox, int* flags) {
  __shared__ int4 own_cells[2], inbox[32];
  __shared__ u64 gates[32];
  const auto smem = [](const void* p) { return u32(__cvta_generic_to_shared(p)); };
  const auto await = [&](int gate) {
    PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%0], 0; @!p bra again; }",
        "r"(smem(gates + gate)));
  };
  if (threadIdx.x < 32) PTX("mbarrier.init.shared.b64 [%0], 1;", "r"(smem(gates + threadIdx.x)));
  if (threadIdx.x < 2) own_cells[threadIdx.x] = {};
  PTX("fence.proxy.async; barrier.cluster.arrive; barrier.cluster.wait;");

  const int lane = threadIdx.x % 32, first = 4 * blockIdx.x + threadIdx.x / 32 * 2;
  for (int i = 0; i < count; ++i) {
    const auto [op, actors, block, number] = steps[i];
    int4* cell = block < 0 ? cells + number : (int4*)__cluster_map_shared_rank(own_cells + number, block % 2);
    const int* flag = flags + number;
    const u32 gate = smem(gates + number) % (1 << 24) | block % 2 << 24;
    const bool by_whole_warps = SYNC_WARP <= op && op <= SYNC_RELAXED;
    switch (by_whole_warps || lane < 2 ? actors >> first + (by_whole_warps ? 0 : lane) & 1 ? op : -1 : -1) {
      case LOAD: PTX("{ .reg .b32 v; ld.s32 v, [%0]; }", "l"(cell)); break;
      case STORE: PTX("st.s32 [%0], %1;", "l"(cell), "r"(1 + 16 * i + first + lane)); break;
      case COPY_OUT:  // reads a cell through the async proxy
        if (block < 0) {
          PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 16;", "r"(smem(gates + i % 32)));
          PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];",
              "r"(smem(inbox + i % 32)), "l"(cell), "r"(smem(gates + i % 32)));
          await(i % 32);
          break;
        }
        PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16;", "l"(outbox + i), "r"(smem(own_cells + number)));
        PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;");
        break;
      case COPY_IN:  // writes a cell of the actor's block through the async proxy, with a value of its own
        PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 16;", "r"(smem(gates + i % 32)));
        PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];",
            "r"(smem(own_cells + number)), "l"(outbox + 32 + i), "r"(smem(gates + i % 32)));
        await(i % 32);
        break;
      case SYNC_WARP: __syncwarp(); break;
      case SYNC_BLOCK: __syncthreads(); break;
      case SYNC_CLUSTER: PTX("barrier.cluster.arrive; barrier.cluster.wait;"); break;
      case SYNC_RELAXED: PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;"); break;
      case FENCE_BLOCK: PTX("fence.acq_rel.cta;"); break;
      case FENCE_CLUSTER: PTX("fence.acq_rel.cluster;"); break;
      case FENCE_GPU: PTX("fence.acq_rel.gpu;"); break;
      case FENCE_PROXY: PTX("fence.proxy.async;"); break;
      case SET: PTX("st.relaxed.gpu.s32 [%0], 1;", "l"(flag)); break;
      case SET_RELEASE: PTX("st.release.gpu.s32 [%0], 1;", "l"(flag)); break;
      case POLL: POLL_WITH("ld.relaxed"); break;
      case POLL_ACQUIRE: POLL_WITH("ld.acquire"); break;
      case ARRIVE: PTX("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];", "r"(gate)); break;
      case ARRIVE_AT_BLOCK_SCOPE: PTX("mbarrier.arrive.shared::cluster.b64 _, [%0];", "r"(gate)); break;
      case AWAIT: await(number); break;
    }
    PTX("{ .reg .pred p; vote.sync.all.pred p, 1, -1; }");  // keeps a warp at one step, and orders no memory
  }
  PTX("barrier.cluster.arrive; barrier.cluster.wait;");
}
