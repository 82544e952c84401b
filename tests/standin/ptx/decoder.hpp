#pragma once

#include "machine/memory.hpp"
#include "ptx/module.hpp"

namespace standin {

// A module in one context: its variables in memory and its kernels decoded, each at first use.
class LoadedModule {
  public:
    LoadedModule(std::shared_ptr<const Module> its_module, Memory &memory, const void *context)
        : module(std::move(its_module)), memory_(memory), context_(context) {}

    const std::shared_ptr<const Module> module;

    Program &program_of(const Function &kernel);
    uint64_t address_of(const Declaration &variable);

  private:
    Memory &memory_;
    const void *context_;
    std::map<std::string_view, uint64_t> addresses_;
    std::map<std::string_view, Program> programs_;
};

} // namespace standin
