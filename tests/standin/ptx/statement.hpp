// One PTX instruction, as the functions in instructions/ see it. They take the modifiers that they
// honour, and one that is left over fails the kernel.
#pragma once

#include "error.hpp"
#include "machine/warp.hpp"
#include "ptx/builder.hpp"
#include "ptx/types.hpp"

namespace standin {

// A register, a number, or `_`. The address of a variable is a number.
struct Scalar {
    enum Kind { in_register, integer, single, real, sink } kind = sink;
    Slot slot = 0;
    unsigned bits = 0;
    uint64_t value = 0; // the bits of a float if `single`, and of a double if `real`
    bool negated = false;
};

struct Operand {
    enum Kind { scalar, vector, pair, address } kind = scalar; // a, {a, b}, a|b, [a + offset]
    std::vector<Scalar> parts;
    int64_t offset = 0;
};

template <class T> constexpr unsigned bits_of = std::is_same_v<T, bool> ? 1 : sizeof(T) * 8;

class Statement {
  public:
    Statement(Builder &into, std::string_view opcode, std::vector<Operand> its_operands);

    Builder &builder;
    std::string_view name;
    const std::vector<Operand> operands;

    bool has_any(std::initializer_list<std::string_view> modifiers) const;
    bool take(std::string_view modifier);
    // Returns the one that it took, or nothing.
    std::string_view take_any(std::initializer_list<std::string_view> modifiers);
    Type take_type();
    Type last_type() const;

    void expect_operands(size_t count) const;
    const Scalar &scalar(size_t index) const;

    template <class T> Slot source(const Scalar &operand) {
        return source(operand, bits_of<T>, std::is_floating_point_v<T>);
    }
    template <class T> Slot target(const Scalar &operand) {
        return target(operand, bits_of<T>, std::is_signed_v<T> && std::is_integral_v<T>);
    }
    template <class T> Slot source(size_t index) { return source<T>(scalar(index)); }
    template <class T> Slot target(size_t index) { return target<T>(scalar(index)); }

    // Of a destination `d` or `d|p`. The second is a sink if there is none.
    std::pair<Scalar, Scalar> destinations() const;

    // The base of an address, in 64 bits.
    Slot base_of(const Operand &address);

    void finish();

  private:
    Slot source(const Scalar &operand, unsigned bits, bool is_float);
    Slot target(const Scalar &operand, unsigned bits, bool is_signed);

    struct Widening {
        Slot to, from;
        bool is_signed;
    };
    std::vector<std::string_view> modifiers_;
    std::vector<Widening> widenings_;
};

} // namespace standin
