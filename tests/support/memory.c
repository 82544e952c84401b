#include "memory.h"

#include "harness.h"

#include <stdlib.h>

/* Guards catch stray writes. Poisoning them lets AddressSanitizer catch stray reads too. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#endif

enum { ALIGNMENT = 64, GUARD_BYTES = 128, GUARD_VALUE = 0xa5 };

typedef struct cleanup {
    void (*release)(void *object);
    void *object;
    struct cleanup *next;
} cleanup;

typedef struct allocation {
    o8_device device;
    unsigned char *guards[2];
    size_t bytes;
} allocation;

static cleanup *cleanups;

void release_later(void (*release)(void *object), void *object) {
    cleanup *entry = malloc(sizeof *entry);
    REQUIRE(entry, "out of memory");
    *entry = (cleanup){release, object, cleanups};
    cleanups = entry;
}

void release_all(void) {
    while (cleanups) {
        cleanup entry = *cleanups;
        free(cleanups);
        cleanups = entry.next;
        entry.release(entry.object);
    }
}

void *host_alloc(size_t bytes) {
    void *memory = calloc(bytes ? bytes : 1, 1);
    REQUIRE(memory, "out of memory for %zu bytes", bytes);
    release_later(free, memory);
    return memory;
}

#ifdef O8_HAVE_CUDA
void require_cuda(const char *file, int line, cudaError_t error) {
    if (error != cudaSuccess) fail_at(file, line, "CUDA: %s", cudaGetErrorString(error));
}

/* Waits for a device and makes it current. Returns the one that was. */
static int switch_to(int index) {
    int previous = 0;
    REQUIRE_CUDA(cudaGetDevice(&previous));
    REQUIRE_CUDA(cudaDeviceSynchronize());
    REQUIRE_CUDA(cudaSetDevice(index));
    REQUIRE_CUDA(cudaDeviceSynchronize());
    return previous;
}

static void free_cuda(void *memory) { (void)cudaFree(memory); }
#endif

static void *allocate(o8_device device, size_t bytes) {
    if (device.kind == O8_CPU) return host_alloc(bytes);
    void *memory = NULL;
#ifdef O8_HAVE_CUDA
    int previous = switch_to(device.index);
    REQUIRE_CUDA(cudaMalloc(&memory, bytes));
    release_later(free_cuda, memory);
    REQUIRE_CUDA(cudaMemset(memory, 0, bytes));
    switch_to(previous);
#endif
    REQUIRE(memory, "this build has no CUDA");
    return memory;
}

static void copy(o8_device device, void *to, const void *from, size_t bytes, bool to_device) {
    if (bytes == 0) return;
    if (device.kind == O8_CPU) {
        memcpy(to, from, bytes);
        return;
    }
#ifdef O8_HAVE_CUDA
    int previous = switch_to(device.index);
    REQUIRE_CUDA(
        cudaMemcpy(to, from, bytes, to_device ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost));
    switch_to(previous);
#else
    (void)to_device;
#endif
}

void device_write(o8_device device, void *to, const void *from, size_t bytes) {
    copy(device, to, from, bytes, true);
}

void device_read(o8_device device, void *to, const void *from, size_t bytes) {
    copy(device, to, from, bytes, false);
}

void *device_fetch(o8_device device, const void *from, size_t bytes) {
    void *to = host_alloc(bytes);
    device_read(device, to, from, bytes);
    return to;
}

static void poison_guards(const allocation *a, bool poisoned) {
    for (int side = 0; side < 2; side++) {
#ifdef O8_CUDA_EMULATED
        if (a->device.kind == O8_CUDA && poisoned) o8_emulation_guard(a->guards[side], GUARD_BYTES);
#endif
        if (a->device.kind == O8_CUDA) continue;
        if (poisoned) ASAN_POISON_MEMORY_REGION(a->guards[side], GUARD_BYTES);
        if (!poisoned) ASAN_UNPOISON_MEMORY_REGION(a->guards[side], GUARD_BYTES);
    }
}

static void drop_guards(void *object) { poison_guards(object, false); }

void *device_alloc(o8_device device, size_t bytes, size_t offset) {
    unsigned char *base = allocate(device, ALIGNMENT + offset + bytes + 2 * (size_t)GUARD_BYTES);
    unsigned char *data = base + (-(uintptr_t)base % ALIGNMENT) + GUARD_BYTES + offset;
    allocation *a = host_alloc(sizeof *a);
    *a = (allocation){device, {data - GUARD_BYTES, data + bytes}, bytes};
    unsigned char guard[GUARD_BYTES];
    memset(guard, GUARD_VALUE, sizeof guard);
    for (int side = 0; side < 2; side++) device_write(device, a->guards[side], guard, sizeof guard);
    poison_guards(a, true);
    release_later(drop_guards, a);
    return data;
}

void require_intact_guards(void) {
    for (const cleanup *entry = cleanups; entry; entry = entry->next) {
        if (entry->release != drop_guards) continue;
        const allocation *a = entry->object;
        unsigned char guards[2][GUARD_BYTES] = {{0}};
        poison_guards(a, false);
        for (int side = 0; side < 2; side++) {
            device_read(a->device, guards[side], a->guards[side], GUARD_BYTES);
            for (int i = 0; i < GUARD_BYTES; i++)
                REQUIRE(guards[side][i] == GUARD_VALUE, "a write %s a buffer of %zu bytes",
                        side ? "after" : "before", a->bytes);
        }
    }
}
