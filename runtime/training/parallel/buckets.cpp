#include "runtime/training/parallel/buckets.hpp"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <idist/error.hpp>
#include <idist/shared_memory.hpp>

#include "runtime/collectives/backend_queries.hpp"
#include "runtime/collectives/lazy_device.hpp"
#include "runtime/supervision/warning.hpp"

namespace idist::detail {
namespace {

// Whether `gradient` is laid out as `view` is, in memory that LibTorch gave it and that holds nothing else.
bool is_whole_storage(const at::Tensor& gradient, const at::Tensor& view) {
  const c10::Storage& storage = gradient.storage();
  return storage.resizable() && storage.nbytes() == view.nbytes() && gradient.storage_offset() == 0 &&
         gradient.strides() == view.strides() && gradient.dtype() == view.dtype() &&
         gradient.device() == view.device() && !gradient.is_conj() && !gradient.is_neg() && !gradient.requires_grad();
}

// The program may know the address of one that a pass has only added to.
bool is_new(const at::Tensor& gradient) { return gradient._version() == 0; }

// A lazy device's gradients travel through the host anyway.
c10::Device memory_for(const at::Tensor& parameter) {
  return is_lazy(parameter.device()) ? c10::kCPU : parameter.device();
}

}  // namespace

Bucket::Bucket(std::vector<at::Tensor> parameters, const DdpOptions& options, bool saves_memory)
    : options_(options),
      takes_gradients_(saves_memory || options.gradient_as_bucket_view),
      shares_memory_(!saves_memory && benefits_from_shared_memory(options.group)) {
  for (at::Tensor& parameter : parameters) members_.push_back({std::move(parameter)});
}

bool Bucket::fits(std::size_t member) const {
  const at::Tensor &parameter = members_[member].parameter, &view = members_[member].view;
  return view.dtype() == parameter.dtype() && view.device() == memory_for(parameter) &&
         view.sizes() == parameter.sizes() &&
         (view.strides() == parameter.strides() || !parameter.is_non_overlapping_and_dense());
}

void Bucket::allocate() {
  // Each part is aligned as a tensor of its own is, since kernels may add up in another order where it is not.
  const at::Tensor& first = members_.front().parameter;
  const c10::Device memory = memory_for(first);
  const std::int64_t unit = std::max<std::int64_t>(1, (memory.is_cpu() ? 64 : 512) / first.element_size());
  const auto room_of = [&](const at::Tensor& tensor) { return (tensor.numel() + unit - 1) / unit * unit; };
  std::int64_t elements = std::ssize(members_);
  for (const Member& member : members_) elements += room_of(member.parameter);
  flat_ = at::zeros({elements}, first.options().device(memory));
  std::int64_t offset = 0;
  for (Member& member : members_) {
    const at::Tensor& tensor = member.parameter;
    const at::Tensor part = flat_.narrow(0, std::exchange(offset, offset + room_of(tensor)), tensor.numel());
    // Autograd wants a gradient to have its parameter's strides. zero_grad() detaches it in place, which a view
    // forbids; variable_data() shares the memory without being one.
    member.view = (tensor.is_non_overlapping_and_dense() ? part.as_strided(tensor.sizes(), tensor.strides())
                                                         : part.view(tensor.sizes()))
                      .variable_data();
  }
  uses_ = flat_.slice(0, offset);
  if (!memory.is_cpu() || !shares_memory_) return;
  try {
    move_to_shared_memory(flat_);
  } catch (const Error& error) {
    static std::once_flag said;
    std::call_once(said, warn, std::string("gradients stay in ordinary memory, which is slower: ") + error.what());
  }
}

void Bucket::begin() {
  // Left by a pass that threw.
  if (exchange_) wait();
  if (!flat_.defined()) {
    allocate();
    loan_ = std::make_shared<at::Tensor>(flat_);
  }
  packed_ = 0;
  for (Member& member : members_) member.is_packed = false;
}

void Bucket::pack(std::size_t number, bool is_used) {
  if (packed_++ == 0 && loan_.use_count() > 1) {
    // The program keeps its gradients from step to step. They keep that memory, and get copies from now on.
    loan_.reset();
    allocate();
  }
  Member& member = members_[number];
  at::Tensor& gradient = member.parameter.mutable_grad();
  member.is_packed = true;
  member.is_used = is_used && gradient.defined();
  if (!gradient.defined() || gradient.is_sparse()) member.view.zero_();
  if (!gradient.defined()) return;
  if (gradient.is_sparse()) {
    member.view.add_(gradient);
  } else if (!gradient.is_alias_of(member.view)) {
    member.view.copy_(gradient);
  }
  if (!takes_gradients_) return;
  const bool is_unknown_to_program = member.is_used && !gradient.is_sparse() && is_new(gradient) &&
                                     gradient.use_count() == 1 && gradient.storage().use_count() == 1;
  member.taken = is_unknown_to_program ? at::Tensor() : gradient;
  gradient.reset();
}

void Bucket::send(double weight, double divisor) {
  uses_.fill_(1);
  for (std::int64_t member = 0; member < std::ssize(members_); ++member) {
    if (!members_[member].is_used) uses_[member].zero_();
  }
  if (weight != 1) flat_.mul_(weight);
  exchange_.emplace(flat_, divisor, Op::Sum, options_.compression, options_.group);
}

void Bucket::send_zeros(double divisor) {
  exchange_.emplace(at::zeros_like(flat_), divisor, Op::Sum, options_.compression, options_.group);
}

void Bucket::wait() { std::exchange(exchange_, std::nullopt).value().finish(); }

// Moving its storage into the bucket does what a copy would, for all who refer to it.
void Bucket::lend(const at::Tensor& gradient, const at::Tensor& view) const {
  using Loan = std::shared_ptr<at::Tensor>;
  const auto give_back = [](void* held) { delete static_cast<Loan*>(held); };
  gradient.storage().set_data_ptr_noswap({view.data_ptr(), new Loan(loan_), give_back, view.device()});
}

void Bucket::deliver(std::size_t number) {
  Member& member = members_[number];
  at::Tensor& gradient = member.parameter.mutable_grad();
  if (takes_gradients_) gradient = std::exchange(member.taken, {});
  // Only such a rank has to wait for its device.
  if (!member.is_used && !uses_[static_cast<std::int64_t>(number)].is_nonzero()) return;
  if (options_.gradient_as_bucket_view) {
    gradient = member.view;
    return;
  }
  const bool is_made_here = !gradient.defined() || gradient.is_sparse();
  if (is_made_here) gradient = at::empty_like(member.view, member.parameter.options());
  if (loan_ && (is_made_here || (member.is_used && is_new(gradient))) && is_whole_storage(gradient, member.view)) {
    lend(gradient, member.view);
  } else {
    gradient.copy_(member.view);
  }
}

}  // namespace idist::detail
