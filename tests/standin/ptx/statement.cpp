#include "ptx/statement.hpp"

#include "instructions/lanewise.hpp"

#include <algorithm>

namespace standin {

Statement::Statement(Builder &into, std::string_view opcode, std::vector<Operand> its_operands)
    : builder(into), name(opcode.substr(0, opcode.find('.'))), operands(std::move(its_operands)) {
    for (opcode.remove_prefix(name.size()); !opcode.empty();) {
        modifiers_.push_back(opcode.substr(1, opcode.find('.', 1) - 1));
        opcode.remove_prefix(modifiers_.back().size() + 1);
    }
}

bool Statement::has_any(std::initializer_list<std::string_view> modifiers) const {
    return std::find_first_of(modifiers_.begin(), modifiers_.end(), modifiers.begin(),
                              modifiers.end()) != modifiers_.end();
}

bool Statement::take(std::string_view modifier) {
    const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
    if (found == modifiers_.end()) return false;
    modifiers_.erase(found);
    return true;
}

std::string_view Statement::take_any(std::initializer_list<std::string_view> modifiers) {
    for (const std::string_view modifier : modifiers)
        if (take(modifier)) return modifier;
    return {};
}

Type Statement::take_type() {
    for (const std::string_view modifier : modifiers_)
        if (const auto type = type_named(modifier)) {
            take(modifier);
            return *type;
        }
    refuse_ptx("a type is missing or unknown");
}

Type Statement::last_type() const {
    const auto type = modifiers_.empty() ? std::nullopt : type_named(modifiers_.back());
    if (!type) refuse_ptx("a type is missing or unknown");
    return *type;
}

void Statement::expect_operands(size_t count) const {
    if (operands.size() != count) refuse_ptx("expected ", count, " operands");
}

const Scalar &Statement::scalar(size_t index) const {
    if (index >= operands.size() || operands[index].kind != Operand::scalar)
        refuse_ptx("operand ", index + 1, " must be a register or a number");
    return operands[index].parts[0];
}

std::pair<Scalar, Scalar> Statement::destinations() const {
    if (operands.empty() || operands[0].kind != Operand::pair) return {scalar(0), {}};
    return {operands[0].parts[0], operands[0].parts[1]};
}

Slot Statement::source(const Scalar &operand, unsigned bits, bool is_float) {
    uint64_t value = operand.value;
    switch (operand.kind) {
    case Scalar::sink: refuse_ptx("`_` has no value");
    case Scalar::integer:
        if (is_float && value != 0) refuse_ptx("an integer where a float belongs");
        return builder.constant(bits == 1 ? to_word(value != 0) : value, bits);
    case Scalar::single:
        if (bits == 64) value = to_word<double>(from_word<float>(value));
        return builder.constant(value, bits);
    case Scalar::real:
        if (bits != 64) value = to_word(static_cast<float>(from_word<double>(value)));
        return builder.constant(value, bits);
    case Scalar::in_register: break;
    }
    if (operand.bits < bits || (operand.bits == 1) != (bits == 1))
        refuse_ptx("a register of ", operand.bits, " bits where ", bits, " belong");
    if (!operand.negated && (operand.bits == 64) == (bits == 64)) return operand.slot;
    const Slot slot = builder.new_slot(bits);
    builder.emit(operand.negated ? lanewise([](bool a) { return !a; })
                                 : lanewise([](uint64_t a) { return static_cast<uint32_t>(a); }),
                 {slot, operand.slot});
    return slot;
}

Slot Statement::target(const Scalar &operand, unsigned bits, bool is_signed) {
    if (operand.kind == Scalar::sink) return builder.new_slot(bits);
    if (operand.kind != Scalar::in_register || operand.negated || operand.bits < bits ||
        (operand.bits == 1) != (bits == 1))
        refuse_ptx("the destination must be a register of ", bits, " bits");
    if ((operand.bits == 64) == (bits == 64)) return operand.slot;
    widenings_.push_back({operand.slot, builder.new_slot(bits), is_signed});
    return widenings_.back().from;
}

Slot Statement::base_of(const Operand &address) {
    if (address.kind != Operand::address) refuse_ptx("expected an address");
    const Scalar &base = address.parts[0];
    if (base.kind != Scalar::in_register || base.bits == 64) return source<uint64_t>(base);
    const Slot wide = builder.new_slot(64);
    builder.emit(lanewise([](uint32_t a) { return uint64_t{a}; }), {wide, source<uint32_t>(base)});
    return wide;
}

void Statement::finish() {
    if (!modifiers_.empty()) refuse_ptx("unknown modifier .", modifiers_[0]);
    for (const Widening &widening : widenings_)
        builder.emit(widening.is_signed ? lanewise([](int32_t a) { return int64_t{a}; })
                                        : lanewise([](uint32_t a) { return uint64_t{a}; }),
                     {widening.to, widening.from});
}

} // namespace standin
