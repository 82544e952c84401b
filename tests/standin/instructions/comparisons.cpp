#include "instructions/floats.hpp"
#include "instructions/instructions.hpp"

namespace standin {

namespace {

// A comparison is the set of outcomes for which it holds.
enum Outcomes : uint32_t { less = 1, equal = 2, greater = 4, unordered = 8 };

uint32_t take_comparison(Statement &s, const Type &type) {
    struct Comparison {
        std::string_view name, or_unordered, if_unsigned;
        uint32_t outcomes;
    };
    static constexpr Comparison comparisons[] = {
        {"eq", "equ", "eq", equal},   {"ne", "neu", "ne", less | greater},
        {"lt", "ltu", "lo", less},    {"le", "leu", "ls", less | equal},
        {"gt", "gtu", "hi", greater}, {"ge", "geu", "hs", greater | equal}};
    const bool is_float = type.kind == Type::floating;
    for (const Comparison &c : comparisons) {
        if (s.take(c.name) || (type.kind == Type::unsigned_integer && s.take(c.if_unsigned)))
            return c.outcomes;
        if (is_float && s.take(c.or_unordered)) return c.outcomes | unordered;
    }
    if (is_float && s.take("num")) return less | equal | greater;
    if (is_float && s.take("nan")) return unordered;
    refuse_ptx("unknown comparison");
}

template <class T, bool flushes> void compare(Statement &s, Slot result, uint32_t outcomes) {
    s.builder.emit(
        lanewise([](T a, T b, uint32_t wanted) {
            a = flushed<flushes>(a), b = flushed<flushes>(b);
            return (wanted & (a < b ? less : a == b ? equal : a > b ? greater : unordered)) != 0;
        }),
        {result, s.source<T>(1), s.source<T>(2), s.builder.constant(outcomes, 32)});
}

void set_predicate(Statement &s) {
    const Type type = s.take_type();
    const uint32_t outcomes = take_comparison(s, type);
    const std::string_view logic = s.take_any({"and", "or", "xor"});
    s.expect_operands(logic.empty() ? 3 : 4);
    const auto [direct, inverse] = s.destinations();
    if (inverse.kind != Scalar::sink) refuse_ptx("unknown with two destinations");

    const Slot target = s.target<bool>(direct);
    const Slot result = logic.empty() ? target : s.builder.new_slot(1);
    if (type.kind == Type::floating)
        with_float_and_ftz(s, type, [&](auto zero, auto ftz) {
            compare<decltype(zero), decltype(ftz)::value>(s, result, outcomes);
        });
    else
        with_integer(type, [&](auto zero) { compare<decltype(zero), false>(s, result, outcomes); });
    if (logic.empty()) return;
    s.builder.emit(logic == "and"  ? lanewise([](bool a, bool b) { return a && b; })
                   : logic == "or" ? lanewise([](bool a, bool b) { return a || b; })
                                   : lanewise([](bool a, bool b) { return a != b; }),
                   {target, result, s.source<bool>(3)});
}

void test_class(Statement &s) {
    with_float(s.take_type(), [&](auto zero) {
        using T = decltype(zero);
        if (s.take("finite")) return compute(s, [](T a) { return std::isfinite(a); });
        if (s.take("infinite")) return compute(s, [](T a) { return std::isinf(a); });
        if (!s.take("notanumber")) refuse_ptx("unknown class");
        compute(s, [](T a) { return std::isnan(a); });
    });
}

} // namespace

bool decode_comparison(Statement &s) {
    return decode_among(s, {{"setp", set_predicate}, {"testp", test_class}});
}

} // namespace standin
