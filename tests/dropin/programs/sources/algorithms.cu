// thrust and cub ask about the device and its kernels before they launch.
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/sequence.h>

#include <cstdio>

int main() {
  thrust::device_vector<int> values(100);
  thrust::sequence(values.begin(), values.end());
  printf("%d\n", thrust::reduce(values.begin(), values.end()));
}
