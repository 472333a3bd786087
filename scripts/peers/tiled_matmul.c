// For gcc: workloads.cu's tiled_matmul, with a loop over the threads between barriers, in the order that vectorises.
#include <math.h>
enum { TILE = 16 };

void tiled_matmul(const float* a, const float* b, float* c, int n) {
  for (int row = 0; row < n; row += TILE)
    for (int column = 0; column < n; column += TILE) {
      float left[TILE][TILE], right[TILE][TILE], sum[TILE][TILE] = {0};
      for (int base = 0; base < n; base += TILE) {
        for (int y = 0; y < TILE; ++y)
          for (int x = 0; x < TILE; ++x) {
            left[y][x] = a[(row + y) * n + base + x];
            right[y][x] = b[(base + y) * n + column + x];
          }
        for (int y = 0; y < TILE; ++y)
          for (int k = 0; k < TILE; ++k)
            for (int x = 0; x < TILE; ++x) sum[y][x] = fmaf(left[y][k], right[k][x], sum[y][x]);
      }
      for (int y = 0; y < TILE; ++y)
        for (int x = 0; x < TILE; ++x) c[(row + y) * n + column + x] = sum[y][x];
    }
}
