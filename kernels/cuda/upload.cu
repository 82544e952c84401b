// The kernels that copy a step's table from their argument into the workspace.
#include "kernels/cuda/kernels.cuh"

template <class Upload> O8_FN void o8_store_word(const Upload &upload) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < upload.count) upload.target[i] = upload.words[i];
}

O8_KERNEL o8_upload_small(const __grid_constant__ o8_small_upload upload) { o8_store_word(upload); }
O8_KERNEL o8_upload_large(const __grid_constant__ o8_large_upload upload) { o8_store_word(upload); }
