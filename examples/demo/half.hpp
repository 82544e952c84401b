// bf16 and fp16 as bit patterns, since C++17 has neither type.
#pragma once

#include <cstdint>
#include <cstring>

template <typename To, typename From> To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

constexpr uint32_t f16_rebias = (127 - 15) << 23;

inline float from_bf16(uint16_t bits) { return same_bits<float>(uint32_t(bits) << 16); }

// For finite values. Rounds to nearest.
inline uint16_t to_bf16(float value) { return (same_bits<uint32_t>(value) + 0x8000) >> 16; }

// For finite values, which the optimizer keeps fp16 weights to.
inline float from_f16(uint16_t bits) {
    const int32_t magnitude = bits & 0x7FFF;
    const uint32_t subnormal = same_bits<uint32_t>(float(magnitude) * 0x1p-24F);
    const uint32_t normal = (magnitude << 13) + f16_rebias;
    return same_bits<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000U) << 16);
}

// Rounds to nearest even. Too large a value, or NaN, becomes infinite: the loss scale looks for it.
inline uint16_t to_f16(float value) {
    const uint32_t bits = same_bits<uint32_t>(value), magnitude = bits & 0x7FFFFFFF;
    const float size = same_bits<float>(magnitude);
    // Floats just above 0.5 are as far apart as subnormal halves, so the addition rounds.
    const uint32_t subnormal = same_bits<uint32_t>(size + 0.5F) - same_bits<uint32_t>(0.5F);
    const uint32_t normal = (magnitude - f16_rebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    const uint32_t finite = size < 0x1p-14F ? subnormal : normal;
    return (size < 65520 ? finite : 0x7C00) | (bits >> 16 & 0x8000);
}
