// A stack and a place to resume: Boost.Context's switch, with AddressSanitizer told of each one.
#pragma once

#include "sanitizer.hpp"

#include <boost/context/detail/fcontext.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>

namespace emulation {

class Fiber {
  public:
    // Stands for the host thread's own stack until start() gives it another.
    Fiber() = default;
    Fiber(const Fiber &) = delete;
    Fiber &operator=(const Fiber &) = delete;

    ~Fiber() {
        if (!stack_.sp) return;
        // The frames that never returned would leave their red zones on the next mapping.
        ASAN_UNPOISON_MEMORY_REGION(bottom_, size_);
        allocator().deallocate(stack_);
    }

    // The first switch to this fiber calls `main`, which must not return. Fibers that take turns
    // should differ in `index`, which moves their hot frames to different cache sets.
    void start(void (*main)(), unsigned index) {
        main_ = main;
        stack_ = allocator().allocate();
        size_ = stack_.size;
        char *top = static_cast<char *>(stack_.sp);
        bottom_ = top - size_;
        const size_t stagger = size_t{index} * 5 * 64;
        context_ = boost::context::detail::make_fcontext(top - stagger, size_ - stagger, enter);
    }

    // Call on the running fiber. Returns when another one switches back to it.
    void switch_to(Fiber &next) {
        next_ = &next;
#if O8_EMULATION_ASAN
        __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
#endif
        resumed(boost::context::detail::jump_fcontext(next.context_, this));
    }

  private:
    using Transfer = boost::context::detail::transfer_t;

    static boost::context::protected_fixedsize_stack allocator() { return {size_t{1} << 20}; }

    static void enter(Transfer transfer) {
        Fiber &self = *static_cast<Fiber *>(transfer.data)->next_;
        self.resumed(transfer);
        self.main_();
    }

    void resumed(Transfer transfer) {
        Fiber &previous = *static_cast<Fiber *>(transfer.data);
        previous.context_ = transfer.fctx;
#if O8_EMULATION_ASAN
        __sanitizer_finish_switch_fiber(fake_stack_, &previous.bottom_, &previous.size_);
#endif
    }

    boost::context::detail::fcontext_t context_ = nullptr;
    boost::context::stack_context stack_;
    Fiber *next_ = nullptr;
    void (*main_)() = nullptr;
    const void *bottom_ = nullptr;
    size_t size_ = 0;
    [[maybe_unused]] void *fake_stack_ = nullptr;
};

} // namespace emulation
