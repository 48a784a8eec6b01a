#include "runtime/backends/xla/stand_ins.hpp"

#include <ATen/core/VariableHooksInterface.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include <algorithm>
#include <span>
#include <vector>

#include "runtime/backends/xla/gradient_copy.hpp"

namespace idist::detail::xla {
namespace {

namespace autograd = torch::autograd;
using at::TensorBase;

// LibTorch keeps this key for tensors of other projects that stand for real ones. It comes before autocast and
// autograd.
constexpr c10::DispatchKey stand_in_key = c10::DispatchKey::DeferredInit;

struct Content final : c10::BackendMeta {
  explicit Content(const at::Tensor& data) : tensor(data.variable_data()) {}
  // For data() and the like, which share the elements and nothing of autograd's.
  c10::intrusive_ptr<BackendMeta> clone(const c10::intrusive_ptr<BackendMeta>& /*self*/) const override {
    return c10::make_intrusive<Content>(tensor);
  }

  at::Tensor tensor;
};

bool is_stand_in(const TensorBase& tensor) { return tensor.key_set().has(stand_in_key); }

at::Tensor content_of(const TensorBase& tensor) {
  if (!is_stand_in(tensor)) return at::Tensor(tensor);
  return static_cast<const Content*>(tensor.unsafeGetTensorImpl()->get_backend_meta())->tensor;
}

TensorBase stand_in_for(const at::Tensor& content) {
  TensorBase made = at::detail::make_tensor_base<c10::TensorImpl>(
      c10::Storage(content.storage()), c10::DispatchKeySet({c10::DispatchKey::XLA, stand_in_key}), content.dtype());
  made.unsafeGetTensorImpl()->set_sizes_contiguous(content.sizes());
  made.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<Content>(content));
  return made;
}

void copy_history(const at::Tensor& from, const at::Tensor& to) {
  autograd::impl::set_gradient_edge(to, {from.grad_fn(), static_cast<std::uint32_t>(from.output_nr())});
}

// One operation's stand-ins.
class Substitution {
 public:
  void replace_in(c10::IValue& argument) {
    if (argument.isTensor() && is_stand_in(argument.toTensor())) {
      argument = lend(argument.toTensor());
    } else if (argument.isTensorList() || argument.isOptionalTensorList()) {
      // The caller may still hold the list.
      c10::impl::GenericList list = argument.toList().copy();
      for (std::size_t index = 0; index < list.size(); ++index) {
        c10::IValue element = list.get(index);
        replace_in(element);
        list.set(index, std::move(element));
      }
      argument = std::move(list);
    }
  }

  // An operation such as to() may return its argument, and the gradient would miss the stand-in if that were kept.
  void restore_in(c10::IValue& result) const {
    if (!result.isTensor()) return;
    const auto is_result = [&](const Loan& loan) { return content_of(loan.stand_in).is_same(result.toTensor()); };
    const auto found = std::ranges::find_if(loans_, is_result);
    if (found != loans_.end()) result = found->stand_in;
  }

  // An operation in place may have changed a shape or a history.
  void follow_contents() const {
    for (const auto& [stand_in, _] : loans_) {
      const at::Tensor content = content_of(stand_in);
      if (content.sizes() != stand_in.sizes()) stand_in.unsafeGetTensorImpl()->set_sizes_contiguous(content.sizes());
      if (content.grad_fn() != stand_in.grad_fn()) copy_history(content, stand_in);
      if (content.requires_grad() != stand_in.requires_grad()) stand_in.set_requires_grad(content.requires_grad());
    }
  }

 private:
  struct Loan {
    at::Tensor stand_in;
    // Tensors refer to it only weakly.
    std::shared_ptr<autograd::Node> accumulator;
  };

  // To autograd the two are then one tensor, whose gradient goes to the stand-in.
  at::Tensor lend(const at::Tensor& stand_in) {
    at::Tensor content = content_of(stand_in);
    const bool is_leaf = !stand_in.grad_fn();
    const Loan& loan =
        loans_.emplace_back(Loan{stand_in, is_leaf ? autograd::impl::grad_accumulator(stand_in) : nullptr});
    if (content.requires_grad() != stand_in.requires_grad()) content.set_requires_grad(loan.accumulator != nullptr);
    if (!is_leaf && !content.grad_fn()) copy_history(stand_in, content);
    if (loan.accumulator) autograd::impl::set_grad_accumulator(content, loan.accumulator);
    if (!stand_in.is_inference() && !content.is_inference()) {
      autograd::impl::set_version_counter(content, autograd::impl::version_counter(stand_in));
    }
    return content;
  }

  std::vector<Loan> loans_;
};

void call_with_contents(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const auto last = [&](std::size_t count) { return std::span(*stack).last(count); };
  Substitution substitution;
  for (c10::IValue& argument : last(operation.schema().arguments().size())) substitution.replace_in(argument);
  operation.callBoxed(stack);
  for (c10::IValue& result : last(operation.schema().returns().size())) substitution.restore_in(result);
  substitution.follow_contents();
}

// LibTorch's own hooks, but for set_data(). Their class is final.
class MovingHooks final : public at::impl::VariableHooksInterface {
 public:
  void set_data(const TensorBase& self, const TensorBase& data) const override {
    replace_data(self, data);
    copy_gradients_of(self);
  }

  void replace_data(const TensorBase& self, const TensorBase& data) const {
    const bool is_plain = !self.is_xla() && self.layout() == at::kStrided;
    if (!is_stand_in(self) && !(is_plain && data.is_xla())) return own_.set_data(self, content_of(data));
    TORCH_CHECK(data.layout() == at::kStrided && !data.is_quantized(), "set_data() on XLA takes dense tensors");
    TORCH_CHECK(!self.requires_grad() || data.is_floating_point() || data.is_complex(),
                "a tensor that requires a gradient cannot be given data of type ", data.scalar_type());
    // The accumulator knows the device and the dtype of the gradients that it takes.
    if (self.requires_grad() && !self.options().type_equal(data.options())) {
      autograd::impl::set_grad_accumulator(at::Tensor(self), {});
    }
    const TensorBase source = data.is_xla() ? stand_in_for(content_of(data)) : data;
    self.unsafeGetTensorImpl()->shallow_copy_from(source.getIntrusivePtr());
  }

  TensorBase tensor_data(const TensorBase& self) const override { return own_.tensor_data(self); }
  TensorBase variable_data(const TensorBase& self) const override { return own_.variable_data(self); }
  TensorBase data(const TensorBase& self) const override { return own_.data(self); }
  const std::shared_ptr<autograd::Node>& grad_fn(const TensorBase& self) const override { return own_.grad_fn(self); }
  unsigned _register_hook(const TensorBase& self, std::function<TensorBase(const TensorBase&)> hook) const override {
    return own_._register_hook(self, std::move(hook));
  }
  void remove_hook(const TensorBase& self, unsigned position) const override { own_.remove_hook(self, position); }
  bool is_view(const TensorBase& self) const override { return own_.is_view(self); }
  const TensorBase& base(const TensorBase& self) const override { return own_.base(self); }
  const std::string& name(const TensorBase& self) const override { return own_.name(self); }
  bool is_leaf(const TensorBase& self) const override { return own_.is_leaf(self); }
  std::int64_t output_nr(const TensorBase& self) const override { return own_.output_nr(self); }
  std::int64_t _version(const TensorBase& self) const override { return own_._version(self); }
  void retain_grad(const TensorBase& self) const override { own_.retain_grad(self); }
  bool retains_grad(const TensorBase& self) const override { return own_.retains_grad(self); }
  void requires_grad_(const TensorBase& self, bool on) const override { own_.requires_grad_(self, on); }
  void _backward(const at::Tensor& self, at::TensorList inputs, const std::optional<at::Tensor>& gradient,
                 std::optional<bool> keeps_graph, bool makes_graph) const override {
    own_._backward(self, inputs, gradient, keeps_graph, makes_graph);
  }
  void basic_autograd_not_implemented_fallback(const c10::OperatorHandle& operation, c10::DispatchKeySet keys,
                                               torch::jit::Stack* stack) const override {
    own_.basic_autograd_not_implemented_fallback(operation, keys, stack);
  }

 private:
  const VariableHooksInterface& own_ = *at::impl::GetVariableHooks();
};

}  // namespace

// Neither is ever destroyed, since static objects may hold stand-ins.
void let_modules_move() {
  static auto& library = *new torch::Library(torch::Library::IMPL, "_", stand_in_key, __FILE__, __LINE__);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<call_with_contents>());
  at::impl::SetVariableHooks(new MovingHooks);
}

}  // namespace idist::detail::xla
