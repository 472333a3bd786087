// For Oclgrind: workloads.cu's tiled_matmul.
#define TILE 16

kernel void tiled_matmul(global const float* a, global const float* b, global float* c, int n) {
  local float left[TILE][TILE], right[TILE][TILE];
  const int x = get_local_id(0), y = get_local_id(1), row = get_global_id(1), column = get_global_id(0);
  float sum = 0;
  for (int base = 0; base < n; base += TILE) {
    left[y][x] = a[row * n + base + x];
    right[y][x] = b[(base + y) * n + column];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int k = 0; k < TILE; ++k) sum = fma(left[y][k], right[k][x], sum);
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  c[row * n + column] = sum;
}
