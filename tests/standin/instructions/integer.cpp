// Integer arithmetic. It wraps, so it is done in unsigned types.
#include "instructions/instructions.hpp"
#include "instructions/lanewise.hpp"

#include <algorithm>

namespace standin {

namespace {

template <class T>
using Wide = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 2, int32_t,
                       std::conditional_t<sizeof(T) == 4, int64_t, __int128_t>>,
    std::conditional_t<sizeof(T) == 2, uint32_t,
                       std::conditional_t<sizeof(T) == 4, uint64_t, __uint128_t>>>;

template <class T> T sum(T a, T b) { return static_cast<T>(to_word(a) + to_word(b)); }
template <class T> T negated(T a) { return static_cast<T>(-to_word(a)); }

struct Add {
    template <class T> T operator()(T a, T b) const { return sum(a, b); }
};
struct Subtract {
    template <class T> T operator()(T a, T b) const { return sum(a, negated(b)); }
};
struct Least {
    template <class T> T operator()(T a, T b) const { return std::min(a, b); }
};
struct Greatest {
    template <class T> T operator()(T a, T b) const { return std::max(a, b); }
};

// PTX leaves the result for a zero divisor open.
struct Quotient {
    template <class T> T operator()(T a, T b) const {
        if (b == 0) return static_cast<T>(junk);
        return std::is_signed_v<T> && b == static_cast<T>(-1) ? negated(a) : a / b;
    }
};
struct Remainder {
    template <class T> T operator()(T a, T b) const {
        return static_cast<T>(to_word(a) - to_word(Quotient{}(a, b)) * to_word(b));
    }
};

template <class Operation> void binary(Statement &s) {
    with_integer(s.take_type(), [&](auto zero) {
        using T = decltype(zero);
        compute(s, [](T a, T b) { return Operation{}(a, b); });
    });
}

template <class Operation, class Half> uint32_t on_halves(uint32_t a, uint32_t b) {
    const auto half = [=](int shift) -> uint32_t {
        return static_cast<uint16_t>(
            Operation{}(static_cast<Half>(a >> shift), static_cast<Half>(b >> shift)));
    };
    return half(0) | half(16) << 16;
}

template <class Operation> void binary_or_paired(Statement &s) {
    if (s.take("u16x2"))
        return compute(s,
                       [](uint32_t a, uint32_t b) { return on_halves<Operation, uint16_t>(a, b); });
    if (s.take("s16x2"))
        return compute(s,
                       [](uint32_t a, uint32_t b) { return on_halves<Operation, int16_t>(a, b); });
    binary<Operation>(s);
}

template <class Operation> void extreme(Statement &s) {
    if (!s.take("relu")) return binary_or_paired<Operation>(s);
    if (s.take("s16x2"))
        return compute(s, [](uint32_t a, uint32_t b) {
            return on_halves<Greatest, int16_t>(on_halves<Operation, int16_t>(a, b), 0);
        });
    expect_type(s, "s32");
    compute(s, [](int32_t a, int32_t b) { return std::max(Operation{}(a, b), 0); });
}

template <class T> T low_product(T a, T b) { return static_cast<T>(to_word(a) * to_word(b)); }
template <class T> Wide<T> wide_product(T a, T b) { return Wide<T>{a} * Wide<T>{b}; }
template <class T> T high_product(T a, T b) {
    return static_cast<T>(wide_product(a, b) >> bits_of<T>);
}

template <class T, class Result, Result (*product)(T, T)> void multiply_as(Statement &s) {
    if (s.name == "mul") return compute(s, [](T a, T b) { return product(a, b); });
    compute(s, [](T a, T b, Result c) { return sum(product(a, b), c); });
}

void multiply(Statement &s) {
    with_integer(s.take_type(), [&](auto zero) {
        using T = decltype(zero);
        if (s.take("lo")) return multiply_as<T, T, low_product>(s);
        if (s.take("hi")) return multiply_as<T, T, high_product>(s);
        if constexpr (sizeof(T) < 8)
            if (s.take("wide")) return multiply_as<T, Wide<T>, wide_product>(s);
        refuse_ptx("expected .lo, .hi or .wide");
    });
}

void change_sign(Statement &s) {
    with_integer(s.take_type(), [&](auto zero) {
        using T = std::make_signed_t<decltype(zero)>;
        if (s.name == "neg") return compute(s, [](T a) { return negated(a); });
        compute(s, [](T a) { return a < 0 ? negated(a) : a; });
    });
}

// The dot product of a's parts with b's bytes from `first` on.
template <class Part, class Byte, unsigned first> void dot_as(Statement &s) {
    compute(s, [](uint32_t a, uint32_t b, uint32_t c) {
        for (unsigned i = 0; i < 4 / sizeof(Part); i++)
            c +=
                static_cast<Part>(a >> i * bits_of<Part>) * static_cast<Byte>(b >> (first + i) * 8);
        return c;
    });
}

template <class Part, unsigned first> void dot(Statement &s) {
    const auto take_sign = [&] {
        const Type type = s.take_type();
        if (type.name != "s32" && type.name != "u32") refuse_type(type);
        return type.name == "s32";
    };
    using SignedPart = std::make_signed_t<Part>;
    const bool signed_a = take_sign(), signed_b = take_sign();
    if (signed_a)
        return signed_b ? dot_as<SignedPart, int8_t, first>(s)
                        : dot_as<SignedPart, uint8_t, first>(s);
    return signed_b ? dot_as<Part, int8_t, first>(s) : dot_as<Part, uint8_t, first>(s);
}

void dot_of_halves(Statement &s) {
    if (s.take("lo")) return dot<uint16_t, 0>(s);
    if (!s.take("hi")) refuse_ptx("expected .lo or .hi");
    dot<uint16_t, 2>(s);
}

} // namespace

bool decode_integer(Statement &s) {
    return decode_among(s, {{"add", binary_or_paired<Add>},
                            {"sub", binary<Subtract>},
                            {"mul", multiply},
                            {"mad", multiply},
                            {"div", binary<Quotient>},
                            {"rem", binary<Remainder>},
                            {"min", extreme<Least>},
                            {"max", extreme<Greatest>},
                            {"neg", change_sign},
                            {"abs", change_sign},
                            {"dp4a", dot<uint8_t, 0>},
                            {"dp2a", dot_of_halves}});
}

} // namespace standin
