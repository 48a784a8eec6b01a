// The collectives that move equal shares into the caller's tensor. No shapes need to be exchanged for them.
#include <ATen/EmptyTensor.h>

#include <idist/collectives.hpp>
#include <idist/error.hpp>

#include "runtime/backends/plain.hpp"
#include "runtime/collectives/buffers.hpp"
#include "runtime/collectives/communicator.hpp"

namespace idist {
namespace detail {
namespace {

// How many of a member's shares its input and its output have. None means that the tensor is not used.
struct ShareCounts {
  int input;
  int output;
};

class EqualShares {
 public:
  // `root` is a rank of the job.
  EqualShares(const char* name, Verb verb, const at::Tensor& output, const at::Tensor& input, const Group& group,
              int root = Call::none)
      : name_(name),
        group_(*Access::communicator(group)),
        call_{.verb = verb, .root = root},
        input_(input),
        output_(output) {
    if (verb == Verb::Gather || verb == Verb::Scatter)
      root_ = group_.position_of(root, verb == Verb::Gather ? "dst" : "src");
    const int all = group_.size();
    const int on_root = group_.rank() == root_ ? all : 0;
    if (verb == Verb::AllGatherInto) counts_ = {1, all};
    if (verb == Verb::Gather) counts_ = {1, on_root};
    if (verb == Verb::Scatter) counts_ = {on_root, 1};
    if (verb == Verb::AllToAll) counts_ = {all, all};
  }

  at::Tensor run() {
    const auto is_ready = [](const at::Tensor& tensor, int shares) { return shares == 0 || is_plain_on_cpu(tensor); };
    const bool has_both = counts_.input > 0 && counts_.output > 0;
    if (!group_.direct() || !is_ready(input_, counts_.input) || !is_ready(output_, counts_.output) ||
        (has_both && call_.verb != Verb::AllGatherInto && output_.is_alias_of(input_))) {
      return start().wait();
    }
    require_fit();
    call_.of(model().scalar_type(), {model().numel()});
    const std::size_t bytes = model().nbytes() / (call_.verb == Verb::AllToAll ? group_.size() : 1);
    if (call_.verb == Verb::AllGatherInto) {
      group_.run(call_, [&](HostCollectives& host) {
        host.all_gather(call_, input_.const_data_ptr(), output_.data_ptr(), bytes);
      });
    } else {
      const Shares outgoing = shares_of(input_, counts_.input, bytes);
      const Shares incoming = shares_of(output_, counts_.output, bytes);
      group_.run(call_, [&](HostCollectives& host) { host.exchange(call_, outgoing, incoming); });
    }
    return counts_.output > 0 ? overwritten(output_) : output_;
  }

  Work start() {
    if (counts_.input > 0) require_readable(input_, name_);
    if (!group_.is_member()) return completed(model());
    if (counts_.output > 0) require_writable(output_, name_);
    require_fit();
    if (group_.is_local()) return completed(write_back(output_, flat(input_, input_.device())));

    const Channel& channel = group_.channel_for(model());
    const at::Tensor buffer = counts_.output > 0 ? flat_output(output_, channel.memory) : at::Tensor();
    const at::Tensor received = buffer.defined() ? as_bytes(buffer) : buffer;
    at::Tensor sent = counts_.input > 0 ? as_bytes(flat(input_, channel.memory)) : at::Tensor();
    if (call_.verb != Verb::AllGatherInto && sent.defined() && buffer.defined() && sent.is_alias_of(buffer)) {
      sent = sent.clone();
    }
    const CallRecord record = group_.enter(call_.of(model().scalar_type(), {model().numel()}, channel.on_device()));
    const auto rows_of = [&](const at::Tensor& whole) {
      return whole.defined() ? whole.view({group_.size(), whole.numel() / group_.size()}).unbind() : Tensors();
    };
    Transfer transfer;
    if (call_.verb == Verb::AllGatherInto) transfer = channel.all_gather(call_, received, sent);
    if (call_.verb == Verb::Gather) transfer = channel.gather(call_, rows_of(received), sent, root_);
    if (call_.verb == Verb::Scatter) transfer = channel.scatter(call_, received, rows_of(sent), root_);
    if (call_.verb == Verb::AllToAll) transfer = channel.all_to_all(call_, received, sent);
    return group_.start(record, {transfer},
                        [output = output_, buffer] { return buffer.defined() ? write_back(output, buffer) : output; });
  }

 private:
  using Shares = c10::SmallVector<Share, 16>;

  // The tensor that every member has, by which they compare their calls.
  const at::Tensor& model() const { return call_.verb == Verb::Scatter ? output_ : input_; }

  void require_fit() const {
    if (call_.verb == Verb::AllToAll) require_shares(input_, group_.size(), name_);
    if (counts_.input == 0 || counts_.output == 0) return;
    if (output_.dtype() == input_.dtype() && output_.numel() * counts_.input == input_.numel() * counts_.output) return;
    const std::string times = c10::str(group_.size(), " times ");
    if (call_.verb == Verb::Scatter) {
      throw Error(c10::str(name_, " cannot cut ", describe(input_), " into ", times, describe(output_)));
    }
    throw Error(c10::str(name_, " cannot put ", counts_.input == 1 ? times : "", describe(input_), " into ",
                         describe(output_)));
  }

  // A single share is the root's.
  Shares shares_of(const at::Tensor& tensor, int count, std::size_t bytes) const {
    Shares shares(group_.size());
    for (int index = 0; index < count; ++index) {
      const auto* data = static_cast<const std::byte*>(tensor.const_data_ptr());
      shares[count == group_.size() ? index : root_] = share_at(data + index * bytes, bytes);
    }
    return shares;
  }

  const char* name_;
  Communicator& group_;
  Call call_;
  const at::Tensor& input_;
  const at::Tensor& output_;
  int root_ = 0;
  ShareCounts counts_{};
};

}  // namespace
}  // namespace detail

using namespace detail;

at::Tensor all_gather_into(const at::Tensor& output, const at::Tensor& tensor, const Group& group) {
  return EqualShares("all_gather_into", Verb::AllGatherInto, output, tensor, group).run();
}

Work all_gather_into_async(const at::Tensor& output, const at::Tensor& tensor, const Group& group) {
  return EqualShares("all_gather_into", Verb::AllGatherInto, output, tensor, group).start();
}

at::Tensor gather_into(const at::Tensor& output, const at::Tensor& tensor, int dst, const Group& group) {
  return EqualShares("gather_into", Verb::Gather, output, tensor, group, dst).run();
}

Work gather_into_async(const at::Tensor& output, const at::Tensor& tensor, int dst, const Group& group) {
  return EqualShares("gather_into", Verb::Gather, output, tensor, group, dst).start();
}

at::Tensor scatter_into(const at::Tensor& output, const at::Tensor& tensor, int src, const Group& group) {
  return EqualShares("scatter_into", Verb::Scatter, output, tensor, group, src).run();
}

Work scatter_into_async(const at::Tensor& output, const at::Tensor& tensor, int src, const Group& group) {
  return EqualShares("scatter_into", Verb::Scatter, output, tensor, group, src).start();
}

at::Tensor all_to_all_into(const at::Tensor& output, const at::Tensor& tensor, const Group& group) {
  return EqualShares("all_to_all_into", Verb::AllToAll, output, tensor, group).run();
}

Work all_to_all_into_async(const at::Tensor& output, const at::Tensor& tensor, const Group& group) {
  return EqualShares("all_to_all_into", Verb::AllToAll, output, tensor, group).start();
}

at::Tensor all_to_all(const at::Tensor& tensor, const Group& group) {
  if (!Access::communicator(group)->direct() || !is_plain_on_cpu(tensor)) return all_to_all_async(tensor, group).wait();
  const at::Tensor output = at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  return EqualShares("all_to_all", Verb::AllToAll, output, tensor, group).run();
}

Work all_to_all_async(const at::Tensor& tensor, const Group& group) {
  require_shares(tensor, 1, "all_to_all");
  if (!group.is_member()) return completed(tensor.detach().clone());
  return EqualShares("all_to_all", Verb::AllToAll, tensor.detach().new_empty(tensor.sizes()), tensor, group).start();
}

}  // namespace idist
