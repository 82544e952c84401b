// Device memory. Each allocation is its own heap block of the exact size, so AddressSanitizer sees
// overruns and leaks, and stays poisoned except during an Access, so it sees the host touch it.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <optional>
#include <vector>

namespace emulation {

struct Allocation {
    char *begin;
    size_t bytes;
    int device;
};

// Returns garbage-filled memory, or null.
void *allocate(size_t bytes, int device);
void deallocate(void *begin);

std::optional<Allocation> allocation_at(const void *pointer);

struct Block;

class Access {
  public:
    // All but the guards.
    static Access to_device(int device);
    // Host pointers among them are passed over.
    static Access to_allocations_at(std::initializer_list<const void *> pointers);

    Access(const Access &) = delete;
    Access &operator=(const Access &) = delete;
    ~Access();

  private:
    using Blocks = std::vector<std::shared_ptr<Block>>;
    Access(Blocks blocks, bool keep_guards);
    Blocks blocks_;
};

} // namespace emulation
