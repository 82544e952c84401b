#ifndef O8_SRC_ABI_0_1_H
#define O8_SRC_ABI_0_1_H

#include <optim8/optim8.h>

#define O8_SIZES_OF_0_1                                                                            \
    ((o8_struct_sizes){.options = 200, .config = 120, .tensor = 96, .state = 184})

#endif
