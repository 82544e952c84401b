// cvt, between integers, floats and the two 16-bit formats.
#include "instructions/floats.hpp"
#include "instructions/instructions.hpp"

#include <algorithm>

namespace standin {

namespace {

template <int fraction> struct Half {
    static constexpr int bias = (1 << (14 - fraction)) - 1, dropped = 23 - fraction;
    static constexpr uint32_t infinity = 0x7fff >> fraction << fraction, nan = 0x7fff;
    enum Option : uint32_t { to_nearest = 1, stays_finite = 2, rectifies = 4 };

    static float widen(uint16_t half) {
        if constexpr (bias == 127) return from_word<float>(uint32_t{half} << 16);
        const uint32_t bits = half & 0x7fff;
        const float finite = bits >> fraction
                                 ? from_word<float>((bits << dropped) + ((127U - bias) << 23))
                                 : static_cast<float>(bits) * 0x1p-24F;
        const float magnitude = bits < infinity ? finite : bits == infinity ? INFINITY : NAN;
        return canonical(half >> 15 ? -magnitude : magnitude);
    }

    static uint32_t narrow(float value, uint32_t options) {
        const uint32_t bits = to_word(value) & 0x7fffffff, sign = to_word(value) >> 31 << 15;
        const int biased = std::max<int>(bits >> 23, 1), exponent = biased - 127 + bias;
        const uint32_t significand = bits - ((biased - 1) << 23);
        const int shift = std::min(dropped + std::max(1 - exponent, 0), 30);
        const uint32_t bump = (1U << (shift - 1)) - 1 + (significand >> shift & 1);
        const uint32_t rounded = ((significand + (options & to_nearest ? bump : 0)) >> shift) +
                                 (std::max(exponent - 1, 0) << fraction);
        const bool overflows =
            !(options & stays_finite) && (options & to_nearest || std::isinf(value));
        const uint32_t result = sign | std::min(rounded, overflows ? infinity : infinity - 1);
        return std::isnan(value) ? nan : sign && options & rectifies ? 0 : result;
    }
};

template <class Format> void narrow(Statement &s, const Type &to) {
    const std::string_view mode = s.take_any({"rn", "rz"});
    if (mode.empty()) refuse_ptx("expected .rn or .rz");
    uint32_t options = 0;
    if (mode == "rn") options |= Format::to_nearest;
    if (s.take("satfinite")) options |= Format::stays_finite;
    if (s.take("relu")) options |= Format::rectifies;
    const Slot how = s.builder.constant(options, 32);
    s.expect_operands(to.bits == 16 ? 2 : 3);
    if (to.bits == 16)
        s.builder.emit(lanewise([](float a, uint32_t o) { return Format::narrow(a, o); }),
                       {s.target<uint16_t>(0), s.source<float>(1), how});
    else
        s.builder.emit(lanewise([](float high, float low, uint32_t o) {
                           return Format::narrow(high, o) << 16 | Format::narrow(low, o);
                       }),
                       {s.target<uint32_t>(0), s.source<float>(1), s.source<float>(2), how});
}

void convert_half(Statement &s, const Type &to, const Type &from) {
    using F16 = Half<10>;
    using Bf16 = Half<7>;
    if (from.name == "f32" && (to.name == "f16" || to.name == "f16x2")) return narrow<F16>(s, to);
    if (from.name == "f32" && (to.name == "bf16" || to.name == "bf16x2"))
        return narrow<Bf16>(s, to);
    if (to.name != "f32") refuse_type(to);
    if (from.name == "f16") return compute(s, [](uint16_t a) { return F16::widen(a); });
    if (from.name != "bf16") refuse_type(from);
    compute(s, [](uint16_t a) { return Bf16::widen(a); });
}

template <class To, class From> To clamped(From a) {
    using Limits = std::numeric_limits<To>;
    if constexpr (std::is_floating_point_v<From>) {
        constexpr bool nan_is_zero = sizeof(From) == 4 && sizeof(To) < 8;
        constexpr auto least = static_cast<From>(Limits::min());
        constexpr From beyond = static_cast<From>((Limits::max() >> 1) + 1) * 2;
        const auto inside = static_cast<To>(a > least && a < beyond ? a : 0);
        if (std::isnan(a)) return nan_is_zero ? 0 : static_cast<To>(1ULL << (bits_of<To> - 1));
        return a <= least ? Limits::min() : a >= beyond ? Limits::max() : inside;
    } else {
        using Both = std::conditional_t<sizeof(From) < 8 && sizeof(To) < 8, int64_t, __int128_t>;
        return static_cast<To>(std::clamp<Both>(a, Limits::min(), Limits::max()));
    }
}

// Returns a slot with operand 1 rounded to a whole number.
template <class T, bool flushes> Slot round_to_whole(Statement &s) {
    const std::string_view mode = s.take_any({"rni", "rzi", "rmi", "rpi"});
    if (mode.empty()) refuse_ptx("a rounding mode is missing");
    s.expect_operands(2);
    const Slot whole = s.builder.new_slot(bits_of<T>);
    s.builder.emit(mode == "rni"   ? lanewise([](T a) { return std::rint(a); })
                   : mode == "rzi" ? lanewise([](T a) { return std::trunc(a); })
                   : mode == "rmi" ? lanewise([](T a) { return std::floor(flushed<flushes>(a)); })
                                   : lanewise([](T a) { return std::ceil(flushed<flushes>(a)); }),
                   {whole, s.source<T>(1)});
    return whole;
}

void float_to_integer(Statement &s, const Type &to, const Type &from) {
    s.take("sat"); // it always does
    with_float_and_ftz(s, from, [&](auto zero, auto ftz) {
        using From = decltype(zero);
        const Slot whole = round_to_whole<From, decltype(ftz)::value>(s);
        with_integer_or_byte(to, [&](auto integer) {
            using To = decltype(integer);
            s.builder.emit(lanewise([](From a) { return clamped<To>(a); }),
                           {s.target<To>(0), whole});
        });
    });
}

void float_to_float(Statement &s, const Type &to, const Type &from) {
    if (to.bits > from.bits) return compute(s, [](float a) { return double{a}; });
    if (to.bits < from.bits)
        return with_rounding(
            s, [&] { compute(s, [](double a) { return canonical(static_cast<float>(a)); }); });
    with_float_and_ftz(s, from, [&](auto zero, auto ftz) {
        using T = decltype(zero);
        using Flushes = decltype(ftz);
        const Handler settle = lanewise([](T a) { return canonical(flushed<Flushes::value>(a)); });
        s.expect_operands(2);
        s.builder.emit(settle, {s.target<T>(0), s.has_any({"rni", "rzi", "rmi", "rpi"})
                                                    ? round_to_whole<T, Flushes::value>(s)
                                                    : s.source<T>(1)});
    });
    if (to.bits == 32) saturate_if_asked(s);
}

template <class From> void from_integer(Statement &s, const Type &to) {
    if (to.kind == Type::floating)
        return with_float(to, [&](auto zero) {
            using To = decltype(zero);
            with_rounding(s, [&] { compute(s, [](From a) { return static_cast<To>(a); }); });
        });
    with_integer_or_byte(to, [&](auto zero) {
        using To = decltype(zero);
        if (s.take("sat")) return compute(s, [](From a) { return clamped<To>(a); });
        compute(s, [](From a) { return static_cast<To>(a); });
    });
}

template <class Part> uint32_t packed(int32_t high, int32_t low) {
    using Bits = std::make_unsigned_t<Part>;
    return uint32_t{static_cast<Bits>(clamped<Part>(high))} << bits_of<Part> |
           static_cast<Bits>(clamped<Part>(low));
}

void pack(Statement &s, const Type &to, const Type &from) {
    if (!s.take("sat") || from.name != "s32") refuse_ptx("expected .sat and .s32");
    with_integer_or_byte(to, [&](auto zero) {
        using Part = decltype(zero);
        if constexpr (sizeof(Part) == 1) {
            expect_type(s, "b32");
            compute(s,
                    [](int32_t a, int32_t b, uint32_t c) { return c << 16 | packed<Part>(a, b); });
        } else if constexpr (sizeof(Part) == 2) {
            compute(s, [](int32_t a, int32_t b) { return packed<Part>(a, b); });
        } else {
            refuse_type(to);
        }
    });
}

void convert(Statement &s) {
    const Type to = s.take_type(), from = s.take_type();
    if (s.take("pack")) return pack(s, to, from);
    if (to.kind == Type::other || from.kind == Type::other) return convert_half(s, to, from);
    if (from.kind != Type::floating)
        return with_integer_or_byte(from, [&](auto zero) { from_integer<decltype(zero)>(s, to); });
    return to.kind == Type::floating ? float_to_float(s, to, from) : float_to_integer(s, to, from);
}

} // namespace

bool decode_conversion(Statement &s) { return decode_among(s, {{"cvt", convert}}); }

} // namespace standin
