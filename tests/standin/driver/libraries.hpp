#pragma once

#include <cstddef>

namespace standin {

// See standin.h.
const char *idle_kernel(size_t index);
void restart_kernel_count();

} // namespace standin
