// Kernels for the stand-in's own tests: sound ones, and then ones with a fault each.
#include "samples.hpp"

#define KERNEL extern "C" __global__ void

constexpr unsigned everyone = 0xffffffff;

static __device__ unsigned thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

template <class Combine> static __device__ uint32_t by_shuffles(uint32_t value, Combine combine) {
    for (int distance = 16; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(everyone, value, distance));
    return value;
}

KERNEL use_collectives(Seen *all_seen) {
    const uint32_t value = offer(thread_number()), lane = threadIdx.x % 32;
    Seen &seen = all_seen[thread_number()];
#if __CUDA_ARCH__ >= 800
    seen.max = __reduce_max_sync(everyone, value);
    seen.sum = __reduce_add_sync(everyone, value);
#else
    seen.max = by_shuffles(value, [](uint32_t a, uint32_t b) { return max(a, b); });
    seen.sum = by_shuffles(value, [](uint32_t a, uint32_t b) { return a + b; });
#endif
    seen.min = by_shuffles(value, [](uint32_t a, uint32_t b) { return min(a, b); });
    seen.broadcast = __shfl_sync(everyone, value, 0);
    seen.up = __shfl_up_sync(everyone, value, 3);
    seen.down = __shfl_down_sync(everyone, value + 0.5, 4);
    seen.butterfly = __shfl_xor_sync(everyone, value, 5);
    seen.in_eights = __shfl_sync(everyone, value, 10, 8);
    seen.ballot = __ballot_sync(everyone, lane % 3 == 0);
    seen.votes = __any_sync(everyone, lane == 7) + 2 * __all_sync(everyone, lane != 7) +
                 4 * __all_sync(everyone, lane < 32) + 8 * __uni_sync(everyone, lane == 7);
    seen.of_half = __shfl_sync(lane < 16 ? 0xffff : 0xffff0000, value, 1, 16);
}

KERNEL take_tickets(unsigned long long *tickets) {
    tickets[thread_number()] = atomicAdd(tickets + gridDim.x * blockDim.x, 1);
}

KERNEL count_threads(unsigned long long *sum) { atomicAdd(sum, __shfl_sync(everyone, 1, 0)); }

KERNEL add_a_trifle(float *sum) { *sum = (*sum + 1.0F) + 1e-20F; }

KERNEL append_digit(unsigned *number, unsigned digit) {
    const unsigned old = __shfl_sync(everyone, *number, 0);
    if (threadIdx.x == 31) *number = old * 10 + digit;
}

KERNEL mix_all(const uint64_t *inputs, uint64_t *results) {
    const unsigned i = thread_number();
    mix(inputs[2 * i], inputs[2 * i + 1], results + i * mixture_results);
}

struct Span {
    int first, count;
    short factor;
};

static __device__ __noinline__ int2 sum_and_last(Span span, const int *values) {
    int sum = 0;
    for (int i = 0; i < span.count; i++) sum += values[span.first + i] * span.factor;
    return {sum, values[span.first + span.count]};
}

__constant__ int primes[4] = {2, 3, 5, 7};
__device__ const int *second_prime = primes + 1;

// Each call gets a pointer to another state space.
KERNEL call_functions(int *out) {
    __shared__ int squares[64];
    const int t = threadIdx.x;
    const int own[] = {t, t + 1, t + 2, t + 3};
    squares[t] = t * t;
    __syncthreads();
    const int2 far = sum_and_last({63 - t, 0, 0}, squares);
    const int2 near = t % 2 ? sum_and_last({0, t % 4, -2}, own) : int2{primes[t % 4], 0};
    out[t] = far.y + 10000 * near.x + sum_and_last({0, 1, 1}, second_prime).y * 1000000;
}

KERNEL number_threads(unsigned *out) {
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const unsigned i =
        ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    out[i] = i;
}

KERNEL exchange_in_a_warp(unsigned *words) {
    words[threadIdx.x] = threadIdx.x;
    __syncwarp();
    const unsigned next = words[(threadIdx.x + 1) % 32];
    __syncwarp();
    words[threadIdx.x] = next;
}

// The faults. `buffer` has 101 bytes.

KERNEL leave_early(char *buffer) {
    if (threadIdx.x != 5) buffer[threadIdx.x] = __shfl_sync(everyone, threadIdx.x, 0);
}

KERNEL diverge(char *buffer) {
    buffer[threadIdx.x] =
        threadIdx.x == 5 ? __any_sync(everyone, true) : __shfl_sync(everyone, 1, 0);
}

KERNEL leave_oneself_out(char *buffer) { buffer[threadIdx.x] = __any_sync(everyone - 1, true); }

KERNEL split_a_barrier(char *buffer) {
    if (threadIdx.x < 32) {
        asm volatile("bar.sync 0;");
        buffer[threadIdx.x] = 1;
    } else {
        asm volatile("barrier.sync 0;");
    }
}

KERNEL write_at(char *buffer, int offset) { buffer[offset] = 1; }
KERNEL read_at(char *buffer, int offset) { buffer[0] = buffer[offset]; }

KERNEL read_word_at(char *buffer, int offset) {
    *reinterpret_cast<int *>(buffer) = *reinterpret_cast<int *>(buffer + offset);
}

KERNEL write_quad_at(char *buffer, int offset) { *reinterpret_cast<uint4 *>(buffer + offset) = {}; }

KERNEL overrun_local(char *buffer, int offset) {
    char own[16];
    for (int i = 0; i < 16; i++) own[i] = buffer[i];
    buffer[0] = own[offset];
}

KERNEL read_shared_at(char *buffer, int offset) {
    __shared__ char bytes[64];
    bytes[threadIdx.x] = 1;
    __syncthreads();
    buffer[threadIdx.x] = bytes[offset];
}

KERNEL take_global_for_shared(char *buffer) { asm volatile("st.shared.u8 [%0], 1;" ::"l"(buffer)); }

KERNEL take_constant_for_global(char *) { asm volatile("st.global.u8 [%0], 1;" ::"l"(primes)); }

// Right only if lanes run in lock step.
KERNEL shift_in_place(char *buffer) { buffer[threadIdx.x] = buffer[threadIdx.x + 1]; }

// A shuffle is no fence.
KERNEL read_after_a_shuffle(char *buffer) {
    buffer[threadIdx.x] = 1;
    buffer[32 + threadIdx.x] = buffer[__shfl_xor_sync(everyone, threadIdx.x, 1)];
}

KERNEL write_by_lane(char *buffer) { buffer[threadIdx.x % 32] = 1; }

KERNEL mix_atomic_and_plain(char *buffer) {
    if (threadIdx.x == 0) *reinterpret_cast<int *>(buffer) = 0;
    atomicAdd(reinterpret_cast<int *>(buffer), 1);
}

KERNEL write_after_noncoherent_read(char *buffer) {
    buffer[1] = __ldg(buffer);
    buffer[0] = 0;
}

KERNEL trap(char *) { __trap(); }
