// A c10d backend on libmpi, for tensors in host memory. LibTorch's own is missing from its usual builds.
#include <idist/error.hpp>

#include "runtime/backends/c10d_calls.hpp"
#include "runtime/backends/mpi/progress.hpp"
#include "runtime/backends/mpi/types.hpp"

namespace idist::detail::mpi {
namespace {

using c10d::OpType;

// For the collectives that are made of messages. Those between two ranks keep their order, so one tag serves all.
constexpr int collective_tag = max_mpi_tag + 1;
// MPI sets aside as much again for each reduction under way.
constexpr std::size_t max_reduction_bytes = std::size_t{1} << 28;

void require_dense(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || tensor.layout() != at::kStrided || !tensor.is_non_overlapping_and_dense()) {
    throw Error("the MPI process group takes dense CPU tensors without gaps; the idist:: calls take any");
  }
}

template <class T>
T& only(std::vector<T>& list) {
  if (list.size() != 1) throw Error("the MPI process group takes one tensor per rank; the idist:: calls take lists");
  return list.front();
}

char* address(const at::Tensor& tensor) {
  require_dense(tensor);
  return static_cast<char*>(tensor.data_ptr());
}

Op op_of(const c10d::ReduceOp& op) {
  const std::optional<Op> known = from_c10d(op);
  if (!known) throw Error("the MPI process group has no premultiplied sum");
  return *known;
}

class MpiBackend final : public c10d::Backend {
 public:
  MpiBackend(MPI_Comm communicator, int rank, int size, std::chrono::milliseconds timeout)
      : Backend(rank, size), communicator_(communicator), timeout_(timeout) {}
  ~MpiBackend() override {
    exclusively([this] { MPI_Comm_free(&communicator_); });
  }

  const std::string getBackendName() const override { return "mpi"; }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const at::Tensor& tensor = only(tensors);
    const int root = root_of(options, size_);
    return start(OpType::BROADCAST, tensors, {}, [&](Requests& requests) {
      const Bytes bytes(tensor.nbytes());
      check(MPI_Ibcast(address(tensor), bytes.count, bytes.type, root, communicator_, requests.add()));
    });
  }

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const at::Tensor& tensor = only(tensors);
    const auto post = [&](Requests& requests) { post_reduction(tensor, tensor, options.reduceOp, {}, requests); };
    return start(OpType::ALLREDUCE, tensors, {}, post, averaging(tensor, options.reduceOp));
  }

  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const at::Tensor& tensor = only(tensors);
    const int root = root_of(options, size_);
    const auto post = [&](Requests& requests) { post_reduction(tensor, tensor, options.reduceOp, root, requests); };
    return start(OpType::REDUCE, tensors, {}, post, root == rank_ ? averaging(tensor, options.reduceOp) : nullptr);
  }

  WorkPointer reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                             const c10d::ReduceScatterOptions& options) override {
    const at::Tensor& output = only(outputs);
    const Tensors& shares = one_each(only(inputs));
    require_same_size(output, shares[rank_]);
    const auto post = [&](Requests& requests) {
      for (int root = 0; root < size_; ++root) post_reduction(shares[root], output, options.reduceOp, root, requests);
    };
    return start(OpType::REDUCE_SCATTER, outputs, shares, post, averaging(output, options.reduceOp));
  }

  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    std::vector<Tensors> inputs(1, input.view({-1}).tensor_split(size_));
    return reduce_scatter(outputs, inputs, options);
  }

  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions&) override {
    if (output.nbytes() != input.nbytes() * size_) throw Error("all_gather needs an output with room for every rank");
    return start(OpType::_ALLGATHER_BASE, {output}, {input}, [&](Requests& requests) {
      const Bytes bytes(input.nbytes());
      const bool is_in_place = address(input) == address(output) + rank_ * input.nbytes();
      check(MPI_Iallgather(is_in_place ? MPI_IN_PLACE : address(input), bytes.count, bytes.type, address(output),
                           bytes.count, bytes.type, communicator_, requests.add()));
    });
  }

  WorkPointer allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions&) override {
    return exchange(OpType::ALLGATHER, one_each(only(outputs)), Tensors(size_, only(inputs)));
  }

  WorkPointer gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    Tensors to(size_);
    to[root_of(options, size_)] = only(inputs);
    return exchange(OpType::GATHER, root_of(options, size_) == rank_ ? one_each(only(outputs)) : Tensors(size_), to);
  }

  WorkPointer scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) override {
    Tensors from(size_);
    from[root_of(options, size_)] = only(outputs);
    return exchange(OpType::SCATTER, from, root_of(options, size_) == rank_ ? one_each(only(inputs)) : Tensors(size_));
  }

  WorkPointer alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions&) override {
    return exchange(OpType::ALLTOALL, one_each(outputs), one_each(inputs));
  }

  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_counts,
                            std::vector<std::int64_t>& input_counts, const c10d::AllToAllOptions&) override {
    const auto cut = [this](const at::Tensor& tensor, const std::vector<std::int64_t>& counts) {
      return counts.empty() ? tensor.tensor_split(size_) : tensor.split_with_sizes(counts);
    };
    return exchange(OpType::ALLTOALL_BASE, one_each(cut(output, output_counts)), one_each(cut(input, input_counts)),
                    {output});
  }

  WorkPointer barrier(const c10d::BarrierOptions&) override {
    return start(OpType::BARRIER, {}, {},
                 [&](Requests& requests) { check(MPI_Ibarrier(communicator_, requests.add())); });
  }

  WorkPointer send(Tensors& tensors, int peer, int tag) override {
    return start(OpType::SEND, tensors, {},
                 [&](Requests& requests) { post_send(only(tensors), peer, callers_tag(tag), requests); });
  }

  WorkPointer recv(Tensors& tensors, int peer, int tag) override {
    return start(OpType::RECV, tensors, {},
                 [&](Requests& requests) { post_recv(only(tensors), peer, callers_tag(tag), requests); });
  }

  WorkPointer recvAnysource(Tensors& tensors, int tag) override { return recv(tensors, MPI_ANY_SOURCE, tag); }

 private:
  static int callers_tag(int tag) {
    if (tag < 0 || tag > max_mpi_tag) throw Error("tags on MPI run from 0 to " + std::to_string(max_mpi_tag));
    return tag;
  }

  Tensors one_each(Tensors tensors) const {
    if (std::ssize(tensors) != size_) throw Error("this collective needs one tensor for each rank");
    for (const at::Tensor& tensor : tensors) require_dense(tensor);
    return tensors;
  }

  static void require_same_size(const at::Tensor& a, const at::Tensor& b) {
    if (a.nbytes() != b.nbytes()) throw Error("this rank's own share has another size than its room");
  }

  std::function<void()> averaging(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
    if (op_of(op) != Op::Average) return nullptr;
    if (c10::isIntegralType(tensor.scalar_type(), true)) throw Error("the MPI process group cannot average integers");
    return [tensor = tensor.detach(), size = size_] { tensor.div_(size); };
  }

  void post_send(const at::Tensor& tensor, int peer, int tag, Requests& requests) const {
    const Bytes bytes(tensor.nbytes());
    check(MPI_Isend(address(tensor), bytes.count, bytes.type, peer, tag, communicator_, requests.add()));
  }

  void post_recv(const at::Tensor& tensor, int peer, int tag, Requests& requests) const {
    const Bytes bytes(tensor.nbytes());
    check(MPI_Irecv(address(tensor), bytes.count, bytes.type, peer, tag, communicator_, requests.add()));
  }

  // With no root, every rank gets the result.
  void post_reduction(const at::Tensor& input, const at::Tensor& output, const c10d::ReduceOp& op,
                      std::optional<int> root, Requests& requests) const {
    const TypedOp how = typed_op(input.scalar_type(), op_of(op));
    const bool receives = root.value_or(rank_) == rank_;
    for (std::size_t offset = 0; offset < input.nbytes(); offset += max_reduction_bytes) {
      const auto count = static_cast<int>(std::min(max_reduction_bytes, input.nbytes() - offset) / how.element_bytes);
      void* into = receives ? address(output) + offset : nullptr;
      const void* from = address(input) + offset;
      if (from == into) from = MPI_IN_PLACE;
      check(root ? MPI_Ireduce(from, into, count, how.type, how.op, *root, communicator_, requests.add())
                 : MPI_Iallreduce(from, into, count, how.type, how.op, communicator_, requests.add()));
    }
  }

  // Receives from[i] from rank i and sends it to[i], wherever those are defined.
  WorkPointer exchange(OpType type, const Tensors& from, const Tensors& to, Tensors outputs = {}) {
    if (from[rank_].defined()) require_same_size(from[rank_], to[rank_]);
    if (outputs.empty()) std::ranges::copy_if(from, std::back_inserter(outputs), &at::Tensor::defined);
    return start(type, std::move(outputs), to, [&](Requests& requests) {
      for (int step = 1; step < size_; ++step) {
        const int after = (rank_ + step) % size_;
        const int before = (rank_ + size_ - step) % size_;
        if (from[before].defined()) post_recv(from[before], before, collective_tag, requests);
        if (to[after].defined()) post_send(to[after], after, collective_tag, requests);
      }
      if (from[rank_].defined() && from[rank_].nbytes() > 0) {
        std::memmove(address(from[rank_]), address(to[rank_]), from[rank_].nbytes());
      }
    });
  }

  WorkPointer start(OpType type, Tensors outputs, Tensors inputs, std::function<void(Requests&)> post,
                    std::function<void()> afterwards = nullptr) {
    auto work = c10::make_intrusive<FutureWork>(type, std::move(outputs));
    auto done = [work, inputs = std::move(inputs), afterwards = std::move(afterwards)](int source,
                                                                                       std::exception_ptr error) {
      try {
        if (afterwards && !error) afterwards();
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      work->complete(error, source);
    };
    submit({std::move(post), std::move(done), timeout_, c10d::isP2POp(type) ? nullptr : this});
    return work;
  }

  MPI_Comm communicator_;
  std::chrono::milliseconds timeout_;
};

BackendPointer make_backend(const std::vector<int>& ranks, std::chrono::milliseconds timeout) {
  MPI_Comm communicator = MPI_COMM_NULL;
  int rank = 0;
  exclusively([&] {
    MPI_Group world = MPI_GROUP_NULL;
    MPI_Group members = MPI_GROUP_NULL;
    check(MPI_Comm_group(MPI_COMM_WORLD, &world));
    check(MPI_Group_incl(world, static_cast<int>(ranks.size()), ranks.data(), &members));
    check(MPI_Comm_create_group(MPI_COMM_WORLD, members, /*tag=*/0, &communicator));
    check(MPI_Group_free(&members));
    check(MPI_Group_free(&world));
    check(MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(communicator, &rank));
  });
  if (communicator == MPI_COMM_NULL) throw Error("this program has called MPI_Finalize");
  return c10::make_intrusive<MpiBackend>(communicator, rank, static_cast<int>(ranks.size()), timeout);
}

}  // namespace
}  // namespace idist::detail::mpi

const idist::detail::MpiModule idist_mpi_module = {idist::detail::mpi::start, idist::detail::mpi::give_up,
                                                   idist::detail::mpi::make_backend};
