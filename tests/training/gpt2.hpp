// GPT-2 under the names that Hugging Face gives its weights.
#pragma once

#include <torch/torch.h>

namespace gpt2 {

namespace nn = torch::nn;
using torch::Tensor;

constexpr std::int64_t width = 768, heads = 12;

// A Linear whose weight is transposed.
struct Conv1D : nn::Module {
  Conv1D(std::int64_t inputs, std::int64_t outputs)
      : weight(register_parameter("weight", torch::zeros({inputs, outputs}))),
        bias(register_parameter("bias", torch::zeros({outputs}))) {}
  Tensor forward(const Tensor& input) const { return input.matmul(weight) + bias; }
  Tensor weight, bias;
};

struct Block : nn::Module {
  Tensor forward(Tensor hidden) {
    const auto parts = c_attn->forward(ln_1(hidden)).unflatten(2, {3, heads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const Tensor attended =
        torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, /*is_causal=*/true);
    hidden = hidden + attn_proj->forward(attended.transpose(1, 2).flatten(2));
    return hidden + mlp_proj->forward(torch::gelu(c_fc->forward(ln_2(hidden)), "tanh"));
  }
  nn::LayerNorm ln_1 = register_module("ln_1", nn::LayerNorm(std::vector{width})),
                ln_2 = register_module("ln_2", nn::LayerNorm(std::vector{width}));
  std::shared_ptr<nn::Module> attn = register_module("attn", std::make_shared<nn::Module>()),
                              mlp = register_module("mlp", std::make_shared<nn::Module>());
  std::shared_ptr<Conv1D> c_attn = attn->register_module("c_attn", std::make_shared<Conv1D>(width, 3 * width));
  std::shared_ptr<Conv1D> attn_proj = attn->register_module("c_proj", std::make_shared<Conv1D>(width, width));
  std::shared_ptr<Conv1D> c_fc = mlp->register_module("c_fc", std::make_shared<Conv1D>(width, 4 * width));
  std::shared_ptr<Conv1D> mlp_proj = mlp->register_module("c_proj", std::make_shared<Conv1D>(4 * width, width));
};

struct Model : nn::Module {
  explicit Model(int layers) {
    while (std::cmp_less(blocks->size(), layers)) blocks->push_back(std::make_shared<Block>());
  }
  Tensor forward(const Tensor& tokens) {
    Tensor hidden = wte(tokens) + wpe->weight.narrow(0, 0, tokens.size(1));
    for (const auto& block : *blocks) hidden = block->as<Block>()->forward(hidden);
    return ln_f(hidden).matmul(wte->weight.t());
  }
  nn::Embedding wte = register_module("wte", nn::Embedding(50257, width)),
                wpe = register_module("wpe", nn::Embedding(1024, width));
  nn::ModuleList blocks = register_module("h", nn::ModuleList());
  nn::LayerNorm ln_f = register_module("ln_f", nn::LayerNorm(std::vector{width}));
};

}  // namespace gpt2
