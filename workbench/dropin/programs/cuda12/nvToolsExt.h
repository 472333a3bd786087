// CUDA 13 has only NVTX 3, which has the same functions and needs no library.
#include <nvtx3/nvToolsExt.h>
