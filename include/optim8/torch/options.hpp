// A parameter group's options. Where LibTorch has the rule, they derive from its class and keep its
// fields there, so a trainer's static_cast<torch::optim::AdamWOptions &> goes on working.
#ifndef OPTIM8_TORCH_OPTIONS_HPP
#define OPTIM8_TORCH_OPTIONS_HPP

#include <optim8/options.hpp>
#include <optim8/torch/builtin.hpp>
#include <optim8/torch/device.hpp>

#include <map>
#include <set>

namespace optim8::optim {
namespace detail {

using Values = std::map<std::string, o8_value>;

// What o8_options_get or o8_config_get finds under each name of the library's table.
template <class Struct, class Get> Values values_of(const Struct &from, Get get) {
    Values values;
    for (size_t i = 0; const o8_option *option = o8_option_at(i); i++)
        if (o8_value value; get(&from, option->name, &value) == O8_OK) values[option->name] = value;
    return values;
}

template <class Struct, class Get> auto differences(const Struct &a, const Struct &b, Get get) {
    std::set<std::string> names;
    const auto others = values_of(b, get);
    for (const auto &[name, value] : values_of(a, get))
        if (value.real != others.at(name).real) names.insert(name);
    return names;
}

template <o8_rule Rule> class TorchStorage : public Builtin<Rule>::Options {
  public:
    using Theirs = typename Builtin<Rule>::Options;

    TorchStorage() : Theirs(any_of_theirs()) { assign(o8_default_options(Rule)); }

    template <class T,
              std::enable_if_t<Builtin<Rule>::exists && std::is_same_v<T, Theirs>, int> = 0>
    TorchStorage(const T &theirs) : Theirs(theirs) {}

    // `base`, with the options that LibTorch's class has.
    static o8_options overlay(const Theirs &theirs, o8_options base) {
        pair_options<Rule>(theirs, [&](auto value, auto field) { base.*field = value; });
        return base;
    }

    o8_options raw() const { return overlay(*this, own_); }

    void assign(const o8_options &options) {
        own_ = options;
        pair_options<Rule, Theirs>(*this, [&](auto &value, auto field) { value = options.*field; });
    }

    // `defaults`, with the options that were set here. Setting one through LibTorch's class leaves
    // no trace, so there it counts as set if it is not that class's default.
    o8_options over(o8_options defaults) const {
        const o8_options options = raw();
        const auto changed = differences(options, o8_default_options(Rule), o8_options_get);
        for (const auto &[name, value] : values_of(options, o8_options_get))
            if (was_set_.count(name) || changed.count(name))
                check(o8_options_set(&defaults, name.c_str(), value));
        if (was_set_.count("lr_pointer") || own_.lr_pointer) defaults.lr_pointer = own_.lr_pointer;
        return defaults;
    }

    double get_lr() const override { return raw().lr; }
    void set_lr(double lr) override {
        TORCH_CHECK(!own_.lr_pointer, "optim8: lr has no effect on a group that has an lr_pointer");
        edit("lr", [&](o8_options &to) { to.lr = lr; });
    }

  protected:
    template <class Change> void edit(const std::string &name, Change change) {
        o8_options options = raw();
        change(options);
        assign(options);
        was_set_.insert(name);
    }

  private:
    static Theirs any_of_theirs() {
        if constexpr (Builtin<Rule>::exists)
            return Theirs(0);
        else
            return Theirs();
    }

    o8_options own_ = o8_default_options(Rule);
    std::set<std::string> was_set_;
};

} // namespace detail

// Made from nothing, from a learning rate, or from LibTorch's options for the rule.
template <o8_rule Rule>
struct Options : optim8::detail::Fields<Rule, Options<Rule>, detail::TorchStorage<Rule>> {
    using Fields = optim8::detail::Fields<Rule, Options, detail::TorchStorage<Rule>>;
    using Fields::Fields;

    std::unique_ptr<torch::optim::OptimizerOptions> clone() const override {
        return std::make_unique<Options>(*this);
    }
};

} // namespace optim8::optim

#endif
