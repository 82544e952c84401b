#pragma once

#include <cuda.h>

#include <cstdint>
#include <sstream>
#include <stdexcept>

namespace standin {

// Ends a driver call or a kernel with `code`. The message, if there is one, goes to stderr.
class Error : public std::runtime_error {
  public:
    template <class... Parts>
    explicit Error(CUresult result, const Parts &...parts)
        : std::runtime_error(join(parts...)), code(result) {}

    CUresult code;

  private:
    template <class... Parts> static std::string join(const Parts &...parts) {
        std::ostringstream text;
        ((text << parts), ...);
        return text.str();
    }
};

template <class... Parts> [[noreturn, gnu::cold]] void fail(CUresult code, Parts... parts) {
    throw Error(code, parts...);
}

template <class... Parts> [[noreturn]] void refuse_ptx(Parts... parts) {
    fail(CUDA_ERROR_INVALID_PTX, parts...);
}

inline void require(bool condition, CUresult code = CUDA_ERROR_INVALID_VALUE) {
    if (!condition) fail(code);
}

struct Hex {
    uint64_t value;
};

inline std::ostream &operator<<(std::ostream &out, Hex hex) {
    return out << "0x" << std::hex << hex.value << std::dec;
}

} // namespace standin
