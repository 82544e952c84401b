// What samples.cu shares with the tests that launch it.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define BOTH __host__ __device__
#else
#define BOTH
#endif

struct Seen {
    uint32_t max, min, sum, broadcast, up, butterfly, in_eights, ballot, votes, of_half;
    double down;
};

// Over one warp these are 100 + 1000 * warp + (0 to 31), in a mixed order.
BOTH inline uint32_t offer(unsigned thread) {
    return 100 + thread / 32 * 1000 + (thread * 7 + 3) % 32;
}

constexpr unsigned mixture_results = 16;

// Branches, a loop, a table in local memory and many operations, for two compilers to agree on.
BOTH inline void mix(uint64_t x, uint64_t y, uint64_t *out) {
    const auto a = static_cast<int32_t>(x), b = static_cast<int32_t>(y >> (x & 63));
    const auto u = static_cast<uint32_t>(a), v = static_cast<uint32_t>(b);
    const float f = static_cast<float>(a) / 4096, g = static_cast<float>(y) * 0x1p-60F;
    const double d = static_cast<double>(static_cast<int64_t>(x)) * 0x1p-40;
    *out++ = x * y + (x >> 7) - (y << 13);
    *out++ = x / (y >> 30 | 1) + x % 1000003 + static_cast<int64_t>(x) / 77;
    *out++ = b > 0 ? a / b + a % b : u / 13 + u % (v | 1);
    *out++ = int64_t{a} * b ^ uint64_t { u } * v;
    *out++ = (a >> (v & 31)) ^ (u << (v & 31) | u >> (-v & 31));
    *out++ = static_cast<int8_t>(x >> 8) * static_cast<int16_t>(y) + static_cast<uint8_t>(y >> 40);
    *out++ = (a < b ? a : b) ^ (u > v ? u : v) ^ (x < y ? ~x : y & 0xff00ff00ff);
    *out++ = static_cast<int64_t>(std::fma(f, g, -f / 3) * 0x1p30F);
    *out++ = static_cast<uint64_t>(std::sqrt(g) * 0x1p40F);
    *out++ = static_cast<int64_t>(std::fma(d, double{g}, 1 / (d + 0.5)) * 0x1p33);
    *out++ = static_cast<uint64_t>(std::sqrt(std::abs(d)) * 0x1p50);
    *out++ = static_cast<int32_t>(std::floor(f) + std::ceil(g) * std::rint(f / 64));
    *out++ = static_cast<int64_t>(static_cast<float>(d) * 0x1p20F) + (f >= g) + 2 * (d != f);
    uint32_t table[11], steps = 0;
    for (uint32_t &entry : table) entry = steps = steps * 69069 + u;
    for (unsigned i = 0; i < (v & 15); i++) table[(u >> i) % 11] ^= table[i % 11] >> 3;
    *out++ = table[v % 11];
    steps = 0;
    for (uint32_t n = u % 97 + 1; n != 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
    *out++ = steps;
    *out = (u & v) | (~u & static_cast<uint32_t>(x >> 32));
}
