// Arithmetic in single and double precision.
#include "instructions/floats.hpp"

#include "instructions/instructions.hpp"

#include <functional>

namespace standin {

namespace {

template <class Operation, bool flushes, class... T> auto apply(T... arguments) {
    return canonical(flushed<flushes>(Operation{}(flushed<flushes>(arguments)...)));
}

template <class Operation, unsigned arity> void plain(Statement &s) {
    const Type type = s.take_type();
    with_float_and_ftz(s, type, [&](auto zero, auto ftz) {
        using T = decltype(zero);
        using Flushes = decltype(ftz);
        if constexpr (arity == 1)
            compute(s, [](T a) { return apply<Operation, Flushes::value>(a); });
        else if constexpr (arity == 2)
            compute(s, [](T a, T b) { return apply<Operation, Flushes::value>(a, b); });
        else
            compute(s, [](T a, T b, T c) { return apply<Operation, Flushes::value>(a, b, c); });
    });
    if (type.bits == 32) saturate_if_asked(s);
}

template <class Operation, unsigned arity> void rounded(Statement &s) {
    with_rounding(s, [&] { plain<Operation, arity>(s); });
}

struct Fused {
    template <class T> T operator()(T a, T b, T c) const { return std::fma(a, b, c); }
};
struct Root {
    template <class T> T operator()(T a) const { return std::sqrt(a); }
};
struct Reciprocal {
    template <class T> T operator()(T a) const { return 1 / a; }
};
struct ReciprocalRoot {
    template <class T> T operator()(T a) const { return static_cast<T>(1 / std::sqrt(double{a})); }
};
struct Magnitude {
    template <class T> T operator()(T a) const { return std::abs(a); }
};

// -0 counts as less than +0.
template <bool greatest, bool spreads_nan> struct Extreme {
    template <class T> T operator()(T a, T b) const {
        const Word<T> x = to_word(a), y = to_word(b);
        const T tie = from_word<T>(greatest ? x & y : x | y);
        const T ordered = a == b ? tie : (a > b) == greatest ? a : b;
        return std::isnan(a)   ? (spreads_nan ? a : b)
               : std::isnan(b) ? (spreads_nan ? b : a)
                               : ordered;
    }
};

template <bool greatest> void extreme(Statement &s) {
    if (s.take("NaN")) return plain<Extreme<greatest, true>, 2>(s);
    plain<Extreme<greatest, false>, 2>(s);
}

// Without a rounding mode it could be fused, but only with a sum that has none, which is refused.
void multiply(Statement &s) {
    if (!s.has_any({"rn", "rz", "rm", "rp"})) return plain<std::multiplies<>, 2>(s);
    rounded<std::multiplies<>, 2>(s);
}

// The hardware's approximations are off by an ulp or two, in ways that are not published. These
// are correctly rounded, so code that uses them needs a test on a GPU as well.
template <class Operation> void approximate(Statement &s) {
    if (s.last_type().name != "f32" || !s.take("approx")) refuse_ptx("expected .approx and .f32");
    plain<Operation, 1>(s);
}

void reciprocal(Statement &s) {
    return s.has_any({"approx"}) ? approximate<Reciprocal>(s) : rounded<Reciprocal, 1>(s);
}

void copy_sign(Statement &s) {
    with_float(s.take_type(), [&](auto zero) {
        using T = decltype(zero);
        compute(s, [](T sign, T magnitude) { return std::copysign(magnitude, sign); });
    });
}

} // namespace

bool decode_float(Statement &s) {
    return s.has_any({"f32", "f64"}) && decode_among(s, {{"add", rounded<std::plus<>, 2>},
                                                         {"sub", rounded<std::minus<>, 2>},
                                                         {"mul", multiply},
                                                         {"fma", rounded<Fused, 3>},
                                                         {"mad", rounded<Fused, 3>},
                                                         {"div", rounded<std::divides<>, 2>},
                                                         {"sqrt", rounded<Root, 1>},
                                                         {"rcp", reciprocal},
                                                         {"rsqrt", approximate<ReciprocalRoot>},
                                                         {"min", extreme<false>},
                                                         {"max", extreme<true>},
                                                         {"neg", plain<std::negate<>, 1>},
                                                         {"abs", plain<Magnitude, 1>},
                                                         {"copysign", copy_sign}});
}

} // namespace standin
