// From a function of one lane's values to an instruction. Its signature gives the operands' types.
#pragma once

#include "ptx/statement.hpp"

#include <tuple>
#include <utility>

namespace standin {

template <class Method> struct Lanewise;

template <class F, class Result, class... Sources>
struct Lanewise<Result (F::*)(Sources...) const> {
    using Indices = std::index_sequence_for<Sources...>;

    template <size_t... i> static Handler handler(F function, std::index_sequence<i...> /*each*/) {
        static_assert(std::is_empty_v<F>, "all instructions of this kind share the function");
        static const F shared = function;
        return [](Warp &warp, const Instruction &instruction) {
            const std::tuple sources{warp.lanes<Sources>(instruction.slots[i + 1])...};
            warp.assign<Result>(instruction.slots[0], [&](unsigned lane) {
                return shared(from_word<Sources>(std::get<i>(sources)[lane])...);
            });
        };
    }

    template <size_t... i>
    static void emit(Statement &s, F function, std::index_sequence<i...> indices) {
        s.expect_operands(1 + sizeof...(i));
        s.builder.emit(handler(function, indices),
                       {s.target<Result>(0), s.source<Sources>(i + 1)...});
    }
};

// Its slots are the result and then the arguments.
template <class F> Handler lanewise(F function) {
    using Signature = Lanewise<decltype(&F::operator())>;
    return Signature::handler(function, typename Signature::Indices{});
}

// Emits `operand 0 = function(operand 1, ...)`.
template <class F> void compute(Statement &s, F function) {
    using Signature = Lanewise<decltype(&F::operator())>;
    Signature::emit(s, function, typename Signature::Indices{});
}

[[noreturn]] inline void refuse_type(const Type &type) {
    refuse_ptx("unknown with the type .", type.name);
}

// These call `use` with a zero of the C++ type. Untyped bits count as unsigned.
template <class Use> void with_unsigned(const Type &type, Use use) {
    if (type.bits == 16) return use(uint16_t{});
    if (type.bits == 32) return use(uint32_t{});
    if (type.bits == 64) return use(uint64_t{});
    refuse_type(type);
}

template <class Use> void with_integer(const Type &type, Use use) {
    if (type.kind == Type::untyped || type.kind == Type::unsigned_integer)
        return with_unsigned(type, use);
    if (type.kind != Type::signed_integer) refuse_type(type);
    with_unsigned(type, [&](auto zero) { use(std::make_signed_t<decltype(zero)>{}); });
}

template <class Use> void with_integer_or_byte(const Type &type, Use use) {
    if (type.bits != 8) return with_integer(type, use);
    if (type.kind == Type::signed_integer) return use(int8_t{});
    use(uint8_t{});
}

template <class Use> void with_float(const Type &type, Use use) {
    if (type.kind != Type::floating) refuse_type(type);
    if (type.bits == 32) return use(float{});
    use(double{});
}

inline void expect_type(Statement &s, std::string_view name) {
    const Type type = s.take_type();
    if (type.name != name) refuse_type(type);
}

} // namespace standin
