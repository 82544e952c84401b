/* Fits a job's chunks to the addresses of its arrays. kernels/cuda/layout.cuh is the other side. */
#include "kernels/cuda/dispatch.h"

typedef struct array {
    const void *data;
    int width;
    int accesses; /* in a step: 2 if it is written too */
} array;

/* Those whose chunks are aligned if they start `misalignment` elements before the array does. */
static int aligned_accesses(const array *arrays, int count, int misalignment) {
    int total = 0;
    for (const array *next = arrays; next < arrays + count; next++) {
        uintptr_t start = (uintptr_t)next->data - (uintptr_t)(misalignment * next->width);
        if (o8_suits_vector_access(start, next->width)) total += next->accesses;
    }
    return total;
}

bool o8_cuda_align_job(o8_job *job, const o8_formats *formats) {
    array arrays[3 + O8_MAX_STATES] = {{job->weight.data, o8_dtype_width(job->weight.dtype), 2},
                                       {job->grad, o8_dtype_width(job->grad_dtype), 1}};
    int count = 2;
    int extra_width = o8_extra_width(job->weight.rounding);
    if (extra_width) arrays[count++] = (array){job->weight.extra, extra_width, 2};
    for (int s = 0; s < formats->count; s++)
        arrays[count++] = (array){job->state.values[s], o8_code_width(formats->state[s].code), 2};

    int most = aligned_accesses(arrays, count, 0);
    job->misalignment = 0;
    if (most == 2 * count - 1) {
        int unit =
            o8_writes_floats(job->storage, job->weight) ? O8_CUDA_INTERLEAVED : O8_CUDA_CHUNK;
        return job->state.row_length % unit == 0;
    }
    for (int misalignment = 1; misalignment < O8_CUDA_CHUNK; misalignment++) {
        int aligned = aligned_accesses(arrays, count, misalignment);
        if (aligned <= most) continue;
        most = aligned;
        job->misalignment = (uint8_t)misalignment;
    }
    return false;
}
