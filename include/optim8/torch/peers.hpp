// LibTorch's own classes for the rules that it has too, and how their fields map to ours.
#ifndef OPTIM8_TORCH_PEERS_HPP
#define OPTIM8_TORCH_PEERS_HPP

#include <optim8/torch/state.hpp>

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

namespace optim8::optim::detail {

// fields() calls pair(theirs, ours) for each option, and arrays() calls visit(name, tensor).
template <o8_rule Rule> struct Peer {
    static constexpr bool exists = false;
    using Options = torch::optim::OptimizerOptions;
};

template <class TheOptimizer, class TheOptions, class TheState> struct PeerTypes {
    static constexpr bool exists = true;
    using Optimizer = TheOptimizer;
    using Options = TheOptions;
    using State = TheState;
};

struct AdamFamily {
    template <class Theirs, class Pair> static void fields(Theirs &theirs, Pair pair) {
        pair(std::get<0>(theirs.betas()), &o8_options::beta1);
        pair(std::get<1>(theirs.betas()), &o8_options::beta2);
        pair(theirs.eps(), &o8_options::eps);
        pair(theirs.amsgrad(), &o8_options::amsgrad);
    }
    template <class State, class Visit> static void arrays(State &state, Visit visit) {
        visit("exp_avg", state.exp_avg());
        visit("exp_avg_sq", state.exp_avg_sq());
        visit("max_exp_avg_sq", state.max_exp_avg_sq());
    }
};

template <>
struct Peer<O8_ADAM>
    : PeerTypes<torch::optim::Adam, torch::optim::AdamOptions, torch::optim::AdamParamState>,
      AdamFamily {};

template <>
struct Peer<O8_ADAMW>
    : PeerTypes<torch::optim::AdamW, torch::optim::AdamWOptions, torch::optim::AdamWParamState>,
      AdamFamily {};

template <>
struct Peer<O8_RMSPROP> : PeerTypes<torch::optim::RMSprop, torch::optim::RMSpropOptions,
                                    torch::optim::RMSpropParamState> {
    template <class Theirs, class Pair> static void fields(Theirs &theirs, Pair pair) {
        pair(theirs.alpha(), &o8_options::alpha);
        pair(theirs.eps(), &o8_options::eps);
        pair(theirs.momentum(), &o8_options::momentum);
        pair(theirs.centered(), &o8_options::centered);
    }
    template <class State, class Visit> static void arrays(State &state, Visit visit) {
        visit("square_avg", state.square_avg());
        visit("grad_avg", state.grad_avg());
        visit("momentum_buffer", state.momentum_buffer());
    }
};

template <>
struct Peer<O8_SGD>
    : PeerTypes<torch::optim::SGD, torch::optim::SGDOptions, torch::optim::SGDParamState> {
    template <class Theirs, class Pair> static void fields(Theirs &theirs, Pair pair) {
        pair(theirs.momentum(), &o8_options::momentum);
        pair(theirs.dampening(), &o8_options::dampening);
        pair(theirs.nesterov(), &o8_options::nesterov);
    }
    template <class State, class Visit> static void arrays(State &state, Visit visit) {
        visit("momentum_buffer", state.momentum_buffer());
    }
};

template <>
struct Peer<O8_ADAGRAD> : PeerTypes<torch::optim::Adagrad, torch::optim::AdagradOptions,
                                    torch::optim::AdagradParamState> {
    template <class Theirs, class Pair> static void fields(Theirs &theirs, Pair pair) {
        pair(theirs.lr_decay(), &o8_options::lr_decay);
        pair(theirs.initial_accumulator_value(), &o8_options::initial_accumulator);
        pair(theirs.eps(), &o8_options::eps);
    }
    template <class State, class Visit> static void arrays(State &state, Visit visit) {
        visit("sum", state.sum());
    }
};

template <o8_rule Rule, class Theirs, class Pair> void each_peer_field(Theirs &theirs, Pair pair) {
    if constexpr (Peer<Rule>::exists) {
        pair(theirs.lr(), &o8_options::lr);
        pair(theirs.weight_decay(), &o8_options::weight_decay);
        Peer<Rule>::fields(theirs, pair);
    }
}

template <o8_rule Rule>
void import_state(const typename Peer<Rule>::State &theirs, ParamState &ours, Place place) {
    Moments moments;
    Peer<Rule>::arrays(theirs, [&](const char *name, const at::Tensor &array) {
        if (!array.defined()) return;
        TORCH_CHECK(array.sizes() == at::IntArrayRef(ours.layout().sizes), "optim8: ", place,
                    " has shape ", ours.layout().sizes, ", but its ", name, " has ", array.sizes());
        moments[name] = array;
    });
    if (moments.count("grad_avg")) { // we keep the centered variance itself
        const at::Tensor mean = moments["grad_avg"].to(at::kDouble);
        moments["variance"] = (moments["square_avg"] - mean * mean).clamp_min(0);
    }
    if constexpr (Rule == O8_SGD)
        ours.assign(moments, 1); // it keeps no count, and only the first step differs
    else
        ours.assign(moments, theirs.step());
}

template <o8_rule Rule>
std::unique_ptr<typename Peer<Rule>::State> export_state(const ParamState &ours,
                                                         const at::Tensor &weight) {
    Moments moments = ours.moments();
    const int64_t steps = ours.step();
    if (moments.empty() || steps == 0) return nullptr;
    if (moments.count("variance"))
        moments["square_avg"] = moments["variance"] + moments["grad_avg"].square();
    auto theirs = std::make_unique<typename Peer<Rule>::State>();
    Peer<Rule>::arrays(*theirs, [&](const char *name, at::Tensor &array) {
        if (moments.count(name)) array = at::empty_like(weight).copy_(moments[name]);
    });
    if constexpr (Rule != O8_SGD) theirs->step(steps);
    return theirs;
}

} // namespace optim8::optim::detail

#endif
