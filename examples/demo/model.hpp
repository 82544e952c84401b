// A feed-forward language model: it embeds the last few bytes, and passes them through two ReLU
// layers to a distribution over the next byte.
#pragma once

#include "parameter.hpp"

#include <string_view>

class Model {
  public:
    static constexpr int vocabulary = 256, context = 8, embedding_width = 32, hidden_width = 512;

    // Each example is `context` bytes and then the byte to predict.
    using Batch = std::vector<std::string_view>;

    Model(o8_dtype dtype, std::mt19937_64 &random);

    // The mean cross-entropy, in nats a byte.
    double forward(const Batch &batch);

    // Sets the gradients of loss_scale times the loss. Call once, after forward(batch).
    void backward(const Batch &batch, float loss_scale);

    // Continues `text`, which has at least `context` bytes.
    std::string generate(std::string text, int length, std::mt19937_64 &random);

    std::vector<Parameter *> parameters();

  private:
    struct Layer {
        Parameter weight, bias; // [outputs, inputs] and [1, outputs]
        std::vector<float> input, input_grad;
    };

    Parameter embedding;
    std::vector<Layer> layers;
    std::vector<float> output; // logits, then probabilities, then the logits' gradient
};
