#include "src/struct_size.h"

o8_status o8_check_struct_size(const char *name, size_t size, size_t least, size_t most,
                               const char *maker) {
    if (size < least) return O8_REFUSE("%s.struct_size is %zu: start from %s()", name, size, maker);
    if (size <= most) return O8_OK;
    return O8_REFUSE("%s.struct_size is %zu, over the %zu of optim8 %s: start from %s(), and link "
                     "a library that is no older than its header",
                     name, size, most, o8_version(), maker);
}

void o8_init_struct(void *target, size_t struct_size, const void *defaults, size_t bytes) {
    if (!target || struct_size < sizeof struct_size) return;
    memset(target, 0, struct_size);
    memcpy(target, defaults, struct_size < bytes ? struct_size : bytes);
    memcpy(target, &struct_size, sizeof struct_size);
}

o8_status o8_check_struct_sizes(o8_struct_sizes sizes) {
    const char *maker = "o8_own_struct_sizes";
    O8_TRY(o8_check_struct_size("options", sizes.options, O8_LEAST_OPTIONS, sizeof(o8_options),
                                maker));
    O8_TRY(o8_check_struct_size("config", sizes.config, O8_LEAST_CONFIG, sizeof(o8_config), maker));
    O8_TRY(o8_check_struct_size("tensor", sizes.tensor, O8_LEAST_TENSOR, sizeof(o8_tensor), maker));
    return o8_check_struct_size("state", sizes.state, sizeof(o8_state), sizeof(o8_state), maker);
}
