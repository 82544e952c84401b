// What kernels have done that is slow on a GPU. standin.h explains the counts.
#pragma once

#include "standin.h"

namespace standin {

inline o8_standin_work work{};

} // namespace standin
