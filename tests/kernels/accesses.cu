// One access by one warp, at any offsets. tests/access_patterns.py profiles these on a GPU.

struct Offsets {
  unsigned of[32];
};

// Nothing gives this value, but the compiler cannot know, so it keeps the load.
#define KEEP(value)           \
  if ((value) == 0x12345678u) \
  *(volatile unsigned*)memory = *(volatile unsigned*)(tile + (value) % 64 * 4 + active % 2 * 4)

#define ACCESS(name, ...)                                                                                   \
  extern "C" __global__ void name(Offsets offsets, unsigned active, char* memory) {                         \
    __shared__ __align__(128) char tile[8192];                                                              \
    unsigned a = 0, b = 0, c = 0, d = 0, offset = offsets.of[threadIdx.x];                                  \
    unsigned shared = __cvta_generic_to_shared(tile + offset);                                              \
    char* global = memory + offset;                                                                         \
    if (active >> threadIdx.x & 1)                                                                          \
      asm volatile(__VA_ARGS__ : "+r"(a), "+r"(b), "+r"(c), "+r"(d) : "r"(shared), "l"(global) : "memory"); \
    KEEP(a ^ b ^ c ^ d ^ offset);                                                                           \
  }

#define WIDTH(bytes, type, registers)                                    \
  ACCESS(shared_load_##bytes, "ld.shared" type " " registers ", [%4];")  \
  ACCESS(shared_store_##bytes, "st.shared" type " [%4], " registers ";") \
  ACCESS(global_load_##bytes, "ld.global" type " " registers ", [%5];")  \
  ACCESS(global_store_##bytes, "st.global" type " [%5], " registers ";")

WIDTH(1, ".u8", "%0")
WIDTH(2, ".u16", "%0")
WIDTH(4, ".u32", "%0")
WIDTH(8, ".v2.u32", "{%0, %1}")
WIDTH(16, ".v4.u32", "{%0, %1, %2, %3}")

#define MATRICES(name, form, registers)                                                              \
  ACCESS(ldmatrix_##name##_16, "ldmatrix.sync.aligned.m8n8" form ".shared.b16 " registers ", [%4];") \
  ACCESS(stmatrix_##name##_16, "stmatrix.sync.aligned.m8n8" form ".shared.b16 [%4], " registers ";")

MATRICES(x1, ".x1", "{%0}")
MATRICES(x2, ".x2", "{%0, %1}")
MATRICES(x4, ".x4", "{%0, %1, %2, %3}")
MATRICES(transposed, ".x4.trans", "{%0, %1, %2, %3}")

ACCESS(copy_4, "cp.async.ca.shared.global [%4], [%5], 4; cp.async.wait_all;")
ACCESS(copy_8, "cp.async.ca.shared.global [%4], [%5], 8; cp.async.wait_all;")
ACCESS(copy_16, "cp.async.cg.shared.global [%4], [%5], 16; cp.async.wait_all;")
ACCESS(global_atomic_4, "atom.global.add.u32 %0, [%5], %4;")
