// PTX as tokens. A word keeps its dots, so `ld.global.f32` and `%tid.x` are one each.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace standin {

class Tokens {
  public:
    explicit Tokens(std::string_view text) : rest_(text) { next(); }

    // Empty at the end.
    std::string_view peek() const { return token_; }
    std::string_view next();
    bool accept(std::string_view token);
    void expect(std::string_view token);

    bool at_number() const;
    uint64_t integer(); // perhaps negative

    // From the token in hand up to `end`, which is not consumed.
    std::string_view ahead_to(char end) const;

    // Consumes everything from the `{` in hand to its `}`, or to the end of the line.
    std::string_view skip_block();
    void skip_line();

  private:
    void skip_space();

    std::string_view token_, rest_;
};

} // namespace standin
