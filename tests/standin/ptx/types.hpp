#pragma once

#include <optional>
#include <string_view>

namespace standin {

struct Type {
    enum Kind { predicate, untyped, unsigned_integer, signed_integer, floating, other };

    std::string_view name;
    Kind kind;
    unsigned bits;
};

// `name` has no dot.
inline std::optional<Type> type_named(std::string_view name) {
    static constexpr Type types[] = {
        {"b32", Type::untyped, 32},          {"s32", Type::signed_integer, 32},
        {"f32", Type::floating, 32},         {"u32", Type::unsigned_integer, 32},
        {"b64", Type::untyped, 64},          {"s64", Type::signed_integer, 64},
        {"f64", Type::floating, 64},         {"u64", Type::unsigned_integer, 64},
        {"b16", Type::untyped, 16},          {"s16", Type::signed_integer, 16},
        {"u16", Type::unsigned_integer, 16}, {"b8", Type::untyped, 8},
        {"s8", Type::signed_integer, 8},     {"u8", Type::unsigned_integer, 8},
        {"pred", Type::predicate, 1},        {"f16", Type::other, 16},
        {"bf16", Type::other, 16},           {"f16x2", Type::other, 32},
        {"bf16x2", Type::other, 32},         {"s16x2", Type::other, 32},
        {"u16x2", Type::other, 32}};
    for (const Type &type : types)
        if (type.name == name) return type;
    return std::nullopt;
}

} // namespace standin
