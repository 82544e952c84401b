// How the C++ headers fail.
#ifndef OPTIM8_ERROR_HPP
#define OPTIM8_ERROR_HPP

#include <optim8/optim8.h>

#include <stdexcept>
#include <string>

namespace optim8 {

class Error : public std::runtime_error {
  public:
    Error(o8_status status, const std::string &message)
        : std::runtime_error(message), status_(status) {}
    o8_status status() const noexcept { return status_; }

  private:
    o8_status status_;
};

// For any call of the C API.
inline void check(o8_status status) {
    if (status != O8_OK) throw Error(status, o8_last_error());
}

} // namespace optim8

#endif
