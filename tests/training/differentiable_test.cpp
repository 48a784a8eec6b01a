// The collectives that autograd follows, against one process.
#include <catch2/generators/catch_generators.hpp>

#include "tests/training/net.hpp"

namespace {

using namespace net;
namespace differentiable = idist::differentiable;

TEST_CASE("a contrastive loss over all ranks' samples trains as it does alone", "[ddp]") {
  const std::size_t batch_size = GENERATE(8, 11);
  const auto loss = [](const Tensor& mine, const Tensor& all) { return mine.matmul(all.t()).logsumexp(1).mean(); };
  Net alone(0);
  const Tensor all = alone.forward(batch(0).narrow(0, 0, static_cast<std::int64_t>(batch_size)));
  loss(all, all).backward();
  auto model = idist::auto_model(Net(0));
  for (auto& rows : idist::auto_dataloader(Rows(batch_size), {.batch_size = batch_size})) {
    const Tensor mine = model(rows.data);
    loss(mine, differentiable::all_gather(mine)).backward();
  }
  CHECK(distance(gradients(*model), gradients(alone)) < rounding);
}

TEST_CASE("reductions have the first and second derivatives of the sum of the ranks' losses", "[ddp]") {
  const auto loss = [](const Tensor& mean, const Tensor& part, int rank) {
    return (mean.sin().sum() * rank) + part.pow(3).sum();
  };
  const auto derivatives = [](const Tensor& total, const Tensor& input) {
    const Tensor first = torch::autograd::grad({total}, {input}, {}, true, /*create_graph=*/true)[0];
    return std::vector{first, torch::autograd::grad({first.square().sum()}, {input})[0]};
  };
  const Tensor all = batch(0).to(torch::kDouble).view({4, 8, 5}).requires_grad_();
  Tensor total = torch::zeros({}, all.options().requires_grad(false));
  for (int rank = 0; rank < 4; ++rank) total = total + loss(all.mean(0), all.sum(0).chunk(4)[rank], rank);
  const std::vector<Tensor> expected = derivatives(total, all);

  const Tensor mine = all.detach()[get_rank()].clone().requires_grad_();
  const Tensor own =
      loss(differentiable::all_reduce(mine, idist::Op::Average), differentiable::reduce_scatter(mine), get_rank());
  CHECK(distance(derivatives(own, mine), {expected[0][get_rank()], expected[1][get_rank()]}) < 1e-8);
  CHECK(mine.equal(all[get_rank()]));
  CHECK_THROWS_WITH(differentiable::all_reduce(mine, idist::Op::Max), ContainsSubstring("not max"));
}

TEST_CASE("layers that are split by columns and by rows have the gradients of whole ones", "[ddp]") {
  const auto leaf = [](const Tensor& values) { return values.detach().clone().requires_grad_(); };
  const Tensor input = leaf(batch(0)), up = leaf(batch(1).narrow(0, 0, 10).t()), down = leaf(batch(2).narrow(0, 0, 10));
  const Tensor hidden = input.matmul(up).tanh();
  (loss_of(hidden.matmul(down)) + hidden.cumsum(1).mean()).backward();

  const auto mine = [](const Tensor& whole, int axis) { return whole.tensor_split(4, axis)[get_rank()]; };
  const Tensor own_input = leaf(input), own_up = leaf(mine(up, 1)), own_down = leaf(mine(down, 0));
  const Tensor part = differentiable::copy_to_shards(own_input).matmul(own_up).tanh();
  (loss_of(differentiable::reduce_from_shards(part.matmul(own_down))) +
   differentiable::gather_from_shards(part).cumsum(1).mean())
      .backward();
  CHECK(distance({own_input.grad(), own_up.grad(), own_down.grad()},
                 {input.grad(), mine(up.grad(), 1), mine(down.grad(), 0)}) < rounding);
}

}  // namespace
