// LibTorch's own classes for the rules that it has too, and how their fields map to ours.
#ifndef OPTIM8_TORCH_BUILTIN_HPP
#define OPTIM8_TORCH_BUILTIN_HPP

#include <optim8/optim8.h>

#include <torch/optim.h>

namespace optim8::optim::detail {

namespace lib = torch::optim;

template <class TheOptimizer, class TheOptions, class TheState> struct Classes {
    static constexpr bool exists = !std::is_void_v<TheOptimizer>;
    using Optimizer = TheOptimizer;
    using Options = TheOptions;
    using State = TheState;
};

template <o8_rule> struct Builtin : Classes<void, lib::OptimizerOptions, void> {};
template <> struct Builtin<O8_ADAM> : Classes<lib::Adam, lib::AdamOptions, lib::AdamParamState> {};
template <>
struct Builtin<O8_ADAMW> : Classes<lib::AdamW, lib::AdamWOptions, lib::AdamWParamState> {};
template <> struct Builtin<O8_SGD> : Classes<lib::SGD, lib::SGDOptions, lib::SGDParamState> {};
template <>
struct Builtin<O8_RMSPROP> : Classes<lib::RMSprop, lib::RMSpropOptions, lib::RMSpropParamState> {};
template <>
struct Builtin<O8_ADAGRAD> : Classes<lib::Adagrad, lib::AdagradOptions, lib::AdagradParamState> {};

// Calls pair(theirs, ours) for each of LibTorch's options.
template <o8_rule Rule, class Theirs, class Pair>
void pair_options([[maybe_unused]] Theirs &theirs, [[maybe_unused]] Pair pair) {
    if constexpr (Builtin<Rule>::exists) {
        pair(theirs.lr(), &o8_options::lr);
        pair(theirs.weight_decay(), &o8_options::weight_decay);
        if constexpr (Rule != O8_SGD) pair(theirs.eps(), &o8_options::eps);
    }
    if constexpr (Rule == O8_ADAM || Rule == O8_ADAMW) {
        pair(std::get<0>(theirs.betas()), &o8_options::beta1);
        pair(std::get<1>(theirs.betas()), &o8_options::beta2);
        pair(theirs.amsgrad(), &o8_options::amsgrad);
    } else if constexpr (Rule == O8_SGD) {
        pair(theirs.momentum(), &o8_options::momentum);
        pair(theirs.dampening(), &o8_options::dampening);
        pair(theirs.nesterov(), &o8_options::nesterov);
    } else if constexpr (Rule == O8_RMSPROP) {
        pair(theirs.alpha(), &o8_options::alpha);
        pair(theirs.momentum(), &o8_options::momentum);
        pair(theirs.centered(), &o8_options::centered);
    } else if constexpr (Rule == O8_ADAGRAD) {
        pair(theirs.lr_decay(), &o8_options::lr_decay);
        pair(theirs.initial_accumulator_value(), &o8_options::initial_accumulator);
    }
}

// Calls visit(name, tensor) for each array of LibTorch's state.
template <o8_rule Rule, class State, class Visit> void each_array(State &state, Visit visit) {
    if constexpr (Rule == O8_ADAM || Rule == O8_ADAMW) {
        visit("exp_avg", state.exp_avg());
        visit("exp_avg_sq", state.exp_avg_sq());
        visit("max_exp_avg_sq", state.max_exp_avg_sq());
    } else if constexpr (Rule == O8_RMSPROP) {
        visit("square_avg", state.square_avg());
        visit("grad_avg", state.grad_avg());
        visit("momentum_buffer", state.momentum_buffer());
    } else if constexpr (Rule == O8_SGD) {
        visit("momentum_buffer", state.momentum_buffer());
    } else {
        visit("sum", state.sum());
    }
}

} // namespace optim8::optim::detail

#endif
