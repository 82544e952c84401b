#include "allocations.hpp"

#include "sanitizer.hpp"

#include <emulation.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace emulation {

// An Access may outlive the memory, which another thread can free at any time.
struct Block {
    uintptr_t key;
    size_t bytes;
    int device;
    unsigned accesses = 0;
    bool freed = false;
    std::vector<std::pair<size_t, size_t>> guards{}; // offset and bytes
};

namespace {

constexpr size_t alignment = 256;
constexpr size_t largest_allocation = size_t{1} << 36;
// As a float or a bf16 about 3e38, as a half a NaN, as a count absurd.
constexpr int garbage = 0x7F;

std::mutex mutex; // guards the table and every Block

std::map<uintptr_t, std::shared_ptr<Block>> &table() {
    static std::map<uintptr_t, std::shared_ptr<Block>> instance;
    return instance;
}

// Keys are complemented addresses, which the leak checker does not take for references.
uintptr_t key_of(const void *pointer) { return ~reinterpret_cast<uintptr_t>(pointer); }

// NOLINTNEXTLINE(performance-no-int-to-ptr): undoes key_of
char *begin_of(const Block &block) { return reinterpret_cast<char *>(~block.key); }

std::shared_ptr<Block> block_at(const void *pointer) {
    const auto found = table().lower_bound(key_of(pointer));
    const bool inside =
        found != table().end() && found->first - key_of(pointer) < found->second->bytes;
    return inside ? found->second : nullptr;
}

} // namespace

void *allocate(size_t bytes, int device) {
    void *begin = nullptr;
    if (bytes > largest_allocation || posix_memalign(&begin, alignment, bytes)) return nullptr;
    std::memset(begin, garbage, bytes);
    ASAN_POISON_MEMORY_REGION(begin, bytes);
    const std::lock_guard lock(mutex);
    table()[key_of(begin)] = std::make_shared<Block>(Block{key_of(begin), bytes, device});
    return begin;
}

void deallocate(void *begin) {
    const std::lock_guard lock(mutex);
    table().at(key_of(begin))->freed = true;
    table().erase(key_of(begin));
    std::free(begin);
}

std::optional<Allocation> allocation_at(const void *pointer) {
    const std::lock_guard lock(mutex);
    const auto block = block_at(pointer);
    if (!block) return std::nullopt;
    return Allocation{begin_of(*block), block->bytes, block->device};
}

Access Access::to_device(int device) {
    const std::lock_guard lock(mutex);
    Blocks blocks;
    for (const auto &[key, block] : table())
        if (block->device == device) blocks.push_back(block);
    return {std::move(blocks), true};
}

Access Access::to_allocations_at(std::initializer_list<const void *> pointers) {
    const std::lock_guard lock(mutex);
    Blocks blocks;
    for (const void *pointer : pointers)
        if (auto block = block_at(pointer)) blocks.push_back(std::move(block));
    return {std::move(blocks), false};
}

// The caller holds the lock.
Access::Access(Blocks blocks, bool keep_guards) : blocks_(std::move(blocks)) {
    for (const auto &block : blocks_) {
        if (block->accesses++ > 0) continue;
        ASAN_UNPOISON_MEMORY_REGION(begin_of(*block), block->bytes);
        if (!keep_guards) continue;
        for (const auto &[offset, bytes] : block->guards)
            ASAN_POISON_MEMORY_REGION(begin_of(*block) + offset, bytes);
    }
}

Access::~Access() {
    const std::lock_guard lock(mutex);
    for (const auto &block : blocks_)
        if (--block->accesses == 0 && !block->freed)
            ASAN_POISON_MEMORY_REGION(begin_of(*block), block->bytes);
}

} // namespace emulation

void o8_emulation_guard(const void *begin, size_t bytes) {
    using namespace emulation;
    const std::lock_guard lock(mutex);
    const auto block = block_at(begin);
    if (!block || block != block_at(static_cast<const char *>(begin) + bytes - 1)) {
        std::fputs("CUDA emulation: a guard must lie within one allocation\n", stderr);
        std::abort();
    }
    block->guards.emplace_back(block->key - key_of(begin), bytes);
}
