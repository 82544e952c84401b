// What instructions on floats share: .ftz, .sat, the rounding modes, and NaN.
#pragma once

#include "instructions/lanewise.hpp"

#include <cfenv>
#include <cmath>
#include <limits>

namespace standin {

// A GPU has one NaN for all results in single precision, and keeps payloads only in double.
template <class T> T canonical(T a) {
    if constexpr (std::is_same_v<T, float>) return std::isnan(a) ? bit_cast<float>(0x7fffffff) : a;
    return a;
}

template <bool flushes, class T> T flushed(T a) {
    if constexpr (flushes)
        return std::abs(a) < std::numeric_limits<T>::min() ? std::copysign(T{}, a) : a;
    return a;
}

// Calls `use` with a zero of the type, and with whether subnormals count as zero.
template <class Use> void with_float_and_ftz(Statement &s, const Type &type, Use use) {
    if (type.name == "f32" && s.take("ftz")) return use(float{}, std::true_type{});
    with_float(type, [&](auto zero) { use(zero, std::false_type{}); });
}

// Calls `emit`, and has the instructions that it emits round as the modifier says.
template <class Emit> void with_rounding(Statement &s, Emit emit) {
    const std::string_view mode = s.take_any({"rn", "rz", "rm", "rp"});
    if (mode.empty())
        refuse_ptx("a rounding mode is missing, so the result is up to the compiler or the GPU");
    const auto set_mode = [&](int rounding) {
        if (mode == "rn") return;
        s.builder
            .emit([](Warp &,
                     const Instruction &i) { std::fesetround(static_cast<int>(i.immediate)); },
                  {})
            .immediate = rounding;
    };
    set_mode(mode == "rz" ? FE_TOWARDZERO : mode == "rm" ? FE_DOWNWARD : FE_UPWARD);
    emit();
    set_mode(FE_TONEAREST);
}

inline void saturate_if_asked(Statement &s) {
    if (!s.take("sat")) return;
    const Slot slot = s.target<float>(0);
    s.builder.emit(lanewise([](float a) { return a > 0 ? (a < 1 ? a : 1.0F) : 0.0F; }),
                   {slot, slot});
}

} // namespace standin
