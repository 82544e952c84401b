// Moves, logic, shifts and bit fields.
#include "instructions/instructions.hpp"
#include "instructions/lanewise.hpp"

#include <algorithm>
#include <functional>

namespace standin {

namespace {

template <class Use> void with_bits(const Type &type, Use use) {
    if (type.kind == Type::predicate) return use(bool{});
    with_unsigned(type, use);
}

template <class Whole, class Part> void pack(Statement &s, const std::vector<Scalar> &parts) {
    const Slot target = s.target<Whole>(0);
    if constexpr (sizeof(Whole) == 2 * sizeof(Part))
        s.builder.emit(
            lanewise([](Part a, Part b) -> Whole { return a | Whole{b} << bits_of<Part>; }),
            {target, s.source<Part>(parts[0]), s.source<Part>(parts[1])});
    else
        s.builder.emit(lanewise([](Part a, Part b, Part c, Part d) -> Whole {
                           constexpr unsigned n = bits_of<Part>;
                           return a | Whole{b} << n | Whole{c} << 2 * n | Whole{d} << 3 * n;
                       }),
                       {target, s.source<Part>(parts[0]), s.source<Part>(parts[1]),
                        s.source<Part>(parts[2]), s.source<Part>(parts[3])});
}

template <class Whole, class Part> void unpack(Statement &s, const std::vector<Scalar> &parts) {
    for (size_t i = 0; i < parts.size(); i++)
        if (parts[i].kind != Scalar::sink)
            s.builder.emit(
                lanewise([](Whole a, uint32_t shift) { return static_cast<Part>(a >> shift); }),
                {s.target<Part>(parts[i]), s.source<Whole>(1),
                 s.builder.constant(i * bits_of<Part>, 32)});
}

template <class Whole, class Part> void regroup(Statement &s) {
    if (s.operands[0].kind == Operand::vector) return unpack<Whole, Part>(s, s.operands[0].parts);
    pack<Whole, Part>(s, s.operands[1].parts);
}

void move(Statement &s) {
    const Type type = s.take_type();
    s.expect_operands(2);
    const size_t parts = std::max(s.operands[0].parts.size(), s.operands[1].parts.size());
    if (parts == 1)
        return with_bits(type, [&](auto zero) { compute(s, [](decltype(zero) a) { return a; }); });
    if (type.bits == 64 && parts == 2) return regroup<uint64_t, uint32_t>(s);
    if (type.bits == 64 && parts == 4) return regroup<uint64_t, uint16_t>(s);
    if (type.bits == 32 && parts == 2) return regroup<uint32_t, uint16_t>(s);
    if (type.bits == 32 && parts == 4) return regroup<uint32_t, uint8_t>(s);
    if (type.bits == 16 && parts == 2) return regroup<uint16_t, uint8_t>(s);
    refuse_type(type);
}

void select(Statement &s) {
    with_unsigned(s.take_type(), [&](auto zero) {
        using T = decltype(zero);
        compute(s, [](T a, T b, bool first) { return first ? a : b; });
    });
}

template <class Operation> void logic(Statement &s) {
    with_bits(s.take_type(), [&](auto zero) {
        using T = decltype(zero);
        compute(s, [](T a, T b) { return static_cast<T>(Operation{}(a, b)); });
    });
}

void invert(Statement &s) {
    if (s.take("pred")) return compute(s, [](bool a) { return !a; });
    with_unsigned(s.take_type(), [&](auto zero) {
        using T = decltype(zero);
        compute(s, [](T a) { return static_cast<T>(~a); });
    });
}

void look_up(Statement &s) {
    expect_type(s, "b32");
    compute(s, [](uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
        uint32_t result = 0;
        for (unsigned row = 0; row < 8; row++)
            result |=
                -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
        return result;
    });
}

// Counts beyond the width shift everything out.
template <class T> T shifted_left(T a, uint32_t count) {
    return count < bits_of<T> ? static_cast<T>(to_word(a) << count) : 0;
}

template <class T> T shifted_right(T a, uint32_t count) {
    if constexpr (std::is_signed_v<T>) count = std::min(count, bits_of<T> - 1);
    return count < bits_of<T> ? static_cast<T>(a >> count) : 0;
}

void shift(Statement &s) {
    with_integer(s.take_type(), [&](auto zero) {
        using T = decltype(zero);
        if (s.name == "shl") return compute(s, [](T a, uint32_t n) { return shifted_left(a, n); });
        compute(s, [](T a, uint32_t n) { return shifted_right(a, n); });
    });
}

uint64_t joined(uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; }

template <bool left, bool clamps> void funnel_as(Statement &s) {
    compute(s, [](uint32_t low, uint32_t high, uint32_t count) {
        count = clamps ? std::min(count, 32U) : count % 32;
        return static_cast<uint32_t>(joined(low, high) >> (left ? 32 - count : count));
    });
}

void funnel(Statement &s) {
    expect_type(s, "b32");
    const std::string_view side = s.take_any({"l", "r"}), mode = s.take_any({"clamp", "wrap"});
    if (side.empty() || mode.empty()) refuse_ptx("expected .l or .r, and .clamp or .wrap");
    if (side == "l") return mode == "clamp" ? funnel_as<true, true>(s) : funnel_as<true, false>(s);
    return mode == "clamp" ? funnel_as<false, true>(s) : funnel_as<false, false>(s);
}

void permute(Statement &s) {
    expect_type(s, "b32");
    compute(s, [](uint32_t a, uint32_t b, uint32_t selectors) {
        uint32_t result = 0;
        for (unsigned i = 0; i < 4; i++) {
            const uint32_t selector = selectors >> 4 * i;
            const uint32_t byte = (selector & 4 ? b : a) >> (selector & 3) * 8 & 0xff;
            result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
        }
        return result;
    });
}

template <class T> T low_bits(uint32_t count) {
    return static_cast<T>(~shifted_left(static_cast<T>(-1), count));
}

void extract_field(Statement &s) {
    with_integer(s.take_type(), [&](auto zero) {
        using T = decltype(zero);
        compute(s, [](T a, uint32_t position, uint32_t length) -> T {
            const T mask = low_bits<T>(length &= 0xff), rest = shifted_right(a, position & 0xff);
            const bool extends =
                std::is_signed_v<T> && length && shifted_right(rest, length - 1) & 1;
            return extends ? rest | ~mask : rest & mask;
        });
    });
}

void insert_field(Statement &s) {
    with_unsigned(s.take_type(), [&](auto zero) {
        using T = decltype(zero);
        compute(s, [](T field, T into, uint32_t position, uint32_t length) -> T {
            const T mask = shifted_left(low_bits<T>(length & 0xff), position & 0xff);
            return (into & ~mask) | (shifted_left(field, position & 0xff) & mask);
        });
    });
}

uint32_t width_of(uint64_t a) { return a ? 64 - __builtin_clzll(a) : 0; }

void count_bits(Statement &s) {
    const Type type = s.take_type();
    if (type.kind == Type::signed_integer) refuse_type(type);
    with_unsigned(type, [&](auto zero) {
        using T = decltype(zero);
        if (s.name == "popc")
            return compute(s, [](T a) -> uint32_t { return __builtin_popcountll(a); });
        if (s.name == "clz") return compute(s, [](T a) { return bits_of<T> - width_of(a); });
        if (!s.take("shiftamt")) return compute(s, [](T a) { return width_of(a) - 1; });
        compute(s, [](T a) { return a ? bits_of<T> - width_of(a) : UINT32_MAX; });
    });
}

void reverse(Statement &s) {
    with_unsigned(s.take_type(), [&](auto zero) {
        using T = decltype(zero);
        compute(s, [](T a) {
            T result = 0;
            for (unsigned i = 0; i < bits_of<T>; i++) result = result << 1 | (a >> i & 1);
            return result;
        });
    });
}

} // namespace

bool decode_bits(Statement &s) {
    return decode_among(s, {{"mov", move},
                            {"selp", select},
                            {"and", logic<std::bit_and<>>},
                            {"or", logic<std::bit_or<>>},
                            {"xor", logic<std::bit_xor<>>},
                            {"not", invert},
                            {"lop3", look_up},
                            {"shl", shift},
                            {"shr", shift},
                            {"shf", funnel},
                            {"prmt", permute},
                            {"bfe", extract_field},
                            {"bfi", insert_field},
                            {"popc", count_bits},
                            {"clz", count_bits},
                            {"bfind", count_bits},
                            {"brev", reverse}});
}

} // namespace standin
