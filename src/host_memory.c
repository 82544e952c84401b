/* A program can have CUDA memory only if it has loaded the driver itself, so only that driver is
 * asked. One that has not been started answers with an error, and stays as it is. */
#include "src/host_memory.h"
#include "src/error.h"
#include "system/system.h"

#include <stdatomic.h>

/* From the driver's ABI, since a build for the CPU has no cuda.h. */
enum { ATTRIBUTE_MEMORY_TYPE = 2, ATTRIBUTE_IS_MANAGED = 8, MEMORY_TYPE_DEVICE = 2 };
typedef int (*get_attributes_fn)(unsigned count, int *attributes, void **answers,
                                 unsigned long long address);

static get_attributes_fn loaded_driver(void) {
    static _Atomic(get_attributes_fn) found;
    void *driver = found ? NULL : o8_loaded_driver();
    if (driver) found = (get_attributes_fn)o8_find_symbol(driver, "cuPointerGetAttributes");
    return found;
}

o8_status o8_check_host_memory(const char *field, const void *address) {
    get_attributes_fn get_attributes = address ? loaded_driver() : NULL;
    unsigned type = 0, is_managed = 0;
    int asked[] = {ATTRIBUTE_MEMORY_TYPE, ATTRIBUTE_IS_MANAGED};
    void *answers[] = {&type, &is_managed};
    if (!get_attributes || get_attributes(2, asked, answers, (uintptr_t)address) != 0 ||
        type != MEMORY_TYPE_DEVICE || is_managed)
        return O8_OK;
    return O8_REFUSE("%s is memory of a CUDA device, and the device in use is the CPU", field);
}
