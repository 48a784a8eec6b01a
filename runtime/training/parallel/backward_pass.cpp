#include "runtime/training/parallel/backward_pass.hpp"

#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <idist/context.hpp>

#include "runtime/training/parallel/reducer.hpp"

namespace idist::detail {

void after_node(torch::autograd::Node& node, std::function<void()> callback) {
  using torch::autograd::variable_list;
  // LibTorch's LambdaPostHook would bring in the headers of its compiler.
  struct Hook final : torch::autograd::FunctionPostHook {
    variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
      function();
      return outputs;
    }
    std::function<void()> function;
  };
  auto hook = std::make_unique<Hook>();
  hook->function = std::move(callback);
  node.add_post_hook(std::move(hook));
}

bool BackwardPass::enter(Reducer& reducer) {
  if (running_.expired()) {
    reducers_.clear();
    tasks_.clear();
  }
  wait_for_end();
  if (std::ranges::count(reducers_, &reducer) > 0) return false;
  reducers_.push_back(&reducer);
  return true;
}

void BackwardPass::leave(Reducer& reducer) { std::erase(reducers_, &reducer); }

void BackwardPass::send_ready() {
  for (Reducer* reducer : reducers_) {
    if (!reducer->send_ready()) return;
  }
}

void BackwardPass::wait_for_end() {
  if (!tasks_.insert(torch::autograd::get_current_graph_task_id()).second) return;
  std::shared_ptr<int> running = running_.lock();
  if (!running) running_ = running = std::make_shared<int>();
  torch::autograd::Engine::get_default_engine().queue_callback(
      [self = shared_from_this(), running] { self->on_end(running); });
}

void BackwardPass::on_end(const std::shared_ptr<int>& running) {
  const std::lock_guard lock(mutex);
  // A pass within another ends while the node that started it still runs.
  if (const auto outer = torch::autograd::get_current_node()) {
    return after_node(*outer, [self = shared_from_this(), kept = running]() mutable {
      const std::lock_guard held(self->mutex);
      if (kept) self->wait_for_end();
      kept.reset();
    });
  }
  tasks_.clear();
  mark_step();
  const std::vector<Reducer*> reducers = std::exchange(reducers_, {});
  for (Reducer* reducer : reducers) {
    if (reducer->may_overlap_others()) reducer->send_rest();
  }
  for (Reducer* reducer : reducers) reducer->finish();
}

}  // namespace idist::detail
