#pragma once

#include <string>

namespace standin {

// The newest PTX that a device of this architecture can run, or nothing. `image` is a fatbin, or
// PTX that ends with a zero byte.
std::string ptx_in(const void *image, unsigned architecture);

} // namespace standin
