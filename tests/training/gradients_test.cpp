// The model wrappers and optimizers, each against one process that sees the joined batch.
#include <ATen/record_function.h>

#include <idist/training.hpp>

#include "tests/training/net.hpp"

namespace {

using namespace net;

nn::Sequential normed() {
  torch::manual_seed(1);
  return on_device(nn::Sequential(nn::Linear(5, 4), nn::BatchNorm1d(4), nn::Tanh(), nn::Linear(4, 3)));
}

TEST_CASE("four ranks with batch 8, seeded differently, end like one with batch 32", "[ddp][horovod]") {
  Net alone(0);
  auto reference = sgd(alone);
  take_steps(reference, 5, [&](int step) { return loss_of(alone.forward(batch(step))); });

  const auto distance_with = [&](const idist::DdpOptions& options) {
    auto model = idist::auto_model(Net(get_rank()), {.ddp = options});
    CHECK(model->head->weight.device() == device());
    CHECK((model.parallelism() == idist::Parallelism::Horovod) == (idist::backend() == "horovod"));
    auto optimizer = idist::auto_optim(sgd(*model), {.compression = options.compression});
    take_steps(optimizer, 5, [&](int step) { return loss_of(model(share(step))); });
    CHECK(same_on_all_ranks(model->parameters()));
    return distance(model->parameters(), alone.parameters());
  };
  CHECK(distance_with({}) < rounding);
  CHECK(distance_with({.gradient_as_bucket_view = true, .bucket_bytes = 64}) < rounding);
  const double fp16 = distance_with({.compression = idist::Compression::Fp16});
  const double bf16 = distance_with({.gradient_as_bucket_view = true, .compression = idist::Compression::Bf16});
  CHECK(rounding < fp16);
  CHECK(fp16 < bf16);
  CHECK(bf16 < 0.01);
}

TEST_CASE("float16 gradients whose sum would overflow have a finite average", "[ddp]") {
  nn::Linear layer(nn::LinearOptions(1, 1).bias(false));
  layer->to(device(), torch::kHalf);
  idist::DistributedDataParallel model(layer.ptr());
  const float large = 8192.0F * static_cast<float>(get_rank() + 4);
  model(torch::full({1, 1}, large, torch::kHalf).to(device())).sum().backward();
  CHECK(model->weight.grad().item<float>() == 8192 * 5.5F);
}

TEST_CASE("no_sync accumulates on each rank until the next averaged pass", "[ddp]") {
  Net alone(0);
  auto model = idist::auto_model(std::make_shared<Net>(0));
  for (int step = 0; step < 3; ++step) loss_of(alone.forward(batch(step))).backward();
  for (int step = 0; step < 2; ++step) {
    const auto local = model.no_sync();
    loss_of(model(share(step))).backward();
  }
  CHECK(same_on_all_ranks(gradients(*model)) == (get_rank() == 0));
  loss_of(model(share(2))).backward();
  CHECK(distance(gradients(*model), gradients(alone)) < rounding);
}

TEST_CASE("a parameter that only some ranks use counts as zero on the others", "[ddp][horovod]") {
  const auto uses_branch = [](int step, int rank) { return step != 1 && rank == 3 - step; };
  Net alone(0);
  auto reference = sgd(alone);
  take_steps(reference, 3, [&](int step) {
    Tensor sum = torch::zeros({});
    for (int rank = 0; rank < 4; ++rank) sum = sum + loss_of(alone.forward(share(step, rank), uses_branch(step, rank)));
    return sum / 4;
  });
  auto model = idist::auto_model(Net(0), {.ddp = {.find_unused_parameters = true, .bucket_bytes = 64}});
  auto optimizer = idist::auto_optim(sgd(*model));
  take_steps(optimizer, 3, [&](int step) { return loss_of(model(share(step), uses_branch(step, get_rank()))); });
  CHECK(distance(model->parameters(), alone.parameters()) < rounding);
}

TEST_CASE("an output that the loss ignores leaves its parameters without a gradient", "[ddp]") {
  struct Outputs {
    auto tensors() { return std::tie(hidden, scores); }
    Tensor hidden, scores;
  };
  struct TwoOutputs : Net {
    using Net::Net;
    Outputs forward(const Tensor& input) { return {body(input), Net::forward(input)}; }
  };
  auto model = idist::auto_model(TwoOutputs(0), {.ddp = {.find_unused_parameters = true}});
  for (int step = 0; step < 2; ++step) loss_of(model(share(step)).hidden).backward();
  CHECK(same_on_all_ranks({model->body->weight.grad()}));
  CHECK_FALSE(model->head->weight.grad().defined());
}

TEST_CASE("a rank whose loss reaches no parameter still makes the calls of the others", "[ddp]") {
  struct WithInput : nn::Module {
    std::pair<Tensor, Tensor> forward(const Tensor& input) { return {input * 2, body->forward(input)}; }
    nn::Sequential body = register_module("body", normed());
  };
  auto model = idist::auto_model(WithInput(), {.sync_bn = true, .ddp = {.find_unused_parameters = true}});
  const auto [doubled, scores] = model(share(0).requires_grad_());
  loss_of(get_rank() == 2 ? doubled : scores).backward();

  nn::Sequential alone = normed();
  const std::vector<Tensor> parts = alone->forward(batch(0)).chunk(4);
  ((loss_of(parts[0]) + loss_of(parts[1]) + loss_of(parts[3])) / 4).backward();
  CHECK(distance(gradients(*model), gradients(*alone)) < rounding);
}

TEST_CASE("a gradient from a backward pass within the backward pass is averaged too", "[ddp]") {
  // As under activation checkpointing, the head is in no graph until the outer pass has begun.
  struct Recomputing : Net {
    using Net::Net;
    Tensor forward(const Tensor& input) {
      const Tensor hidden = branch(body(input).tanh());
      hidden.register_hook([this, kept = hidden.detach().requires_grad_()](const Tensor&) {
        const torch::AutoGradMode with_gradients(true);
        loss_of(head(kept)).backward();
        return kept.grad();
      });
      return hidden;
    }
  };
  Net alone(0);
  loss_of(alone.forward(batch(0))).backward();
  auto model = idist::auto_model(Recomputing(0));
  model(share(0)).sum().backward();
  CHECK(distance(gradients(*model), gradients(alone)) < rounding);
}

TEST_CASE("gradients keep their parameters' strides, and are left alone once the wrapper is gone", "[ddp]") {
  const auto convolution = [] {
    torch::manual_seed(0);
    nn::Conv2d layer(2, 3, 2);
    layer->weight.set_data(layer->weight.contiguous(at::MemoryFormat::ChannelsLast));
    return on_device(layer);
  };
  const auto images = [](const Tensor& rows) { return rows.repeat({1, 4}).view({-1, 2, 2, 5}); };
  nn::Conv2d alone = convolution(), layer = convolution();
  loss_of(alone(images(batch(0)))).backward();
  Tensor late;
  {
    const idist::DistributedDataParallel model(layer, {.gradient_as_bucket_view = true});
    loss_of(model(images(share(0)))).backward();
    late = loss_of(model(images(share(1))));
  }
  CHECK(distance(gradients(*layer), gradients(*alone)) < rounding);
  CHECK(layer->weight.grad().strides() == layer->weight.strides());
  late.backward();
  CHECK(same_on_all_ranks(gradients(*layer)) == (get_rank() == 0));
}

TEST_CASE("ranks that built different models get an error that names the parameter", "[ddp][horovod]") {
  const bool odd = get_rank() == 2;
  CHECK_THROWS_WITH(
      idist::auto_model(nn::Sequential(nn::Linear(2, 2), nn::Linear(2, odd ? 4 : 3))),
      ContainsSubstring(
          "rank 2 has parameter '1.weight' Float[4, 2] where rank 0 has parameter '1.weight' Float[3, 2]"));
  CHECK_THROWS_WITH(idist::auto_model(nn::Linear(nn::LinearOptions(2, 2).bias(!odd))),
                    ContainsSubstring("rank 2 has nothing where rank 0 has parameter 'bias'"));
  nn::Linear frozen(2, 2);
  frozen->bias.set_requires_grad(!odd);
  CHECK_THROWS_AS(idist::auto_model(frozen), idist::MismatchError);
}

TEST_CASE("sparse, tied, frozen and float64 parameters train together", "[ddp][horovod][eager]") {
  struct Mixed : nn::Module {
    Mixed() {
      torch::manual_seed(0);
      table = register_module("table", nn::Embedding(nn::EmbeddingOptions(40, 3).sparse(true)));
      scale = register_parameter("scale", torch::rand({3}, torch::kDouble));
      register_parameter("tied", scale);
      shift = register_parameter("shift", torch::rand({3}), false);
      nn::Module::to(device());
    }
    Tensor forward(const Tensor& input) { return (table((input.abs() * 5).to(torch::kLong)) * scale) + shift; }
    nn::Embedding table = nullptr;
    Tensor scale, shift;
  };
  Mixed alone;
  torch::optim::SGD reference({alone.table->weight, alone.scale}, 0.1);
  take_steps(reference, 3, [&](int step) { return loss_of(alone.forward(batch(step))); });
  auto model = idist::auto_model(Mixed());
  auto optimizer = idist::auto_optim(torch::optim::SGD({model->table->weight, model->scale}, 0.1));
  take_steps(optimizer, 3, [&](int step) { return loss_of(model(share(step))); });
  CHECK(model->table->weight.grad().is_sparse());
  CHECK(distance(model->parameters(), alone.parameters()) < rounding);

  if (idist::backend() == "horovod") return;
  model.join([&] { take_steps(optimizer, get_rank(), [&](int step) { return loss_of(model(share(step))); }); });
  CHECK(same_on_all_ranks(model->parameters()));
}

TEST_CASE("buffers follow rank 0, and a rank may sit out an evaluation", "[ddp]") {
  for (const bool broadcast : {true, false}) {
    auto model = idist::auto_model(normed(), {.ddp = {.broadcast_buffers = broadcast}});
    nn::Sequential first = normed();
    first->forward(share(0, 0));
    loss_of(model(share(0))).backward();
    CHECK((distance(model->buffers(), first->buffers()) == 0) == (broadcast || get_rank() == 0));

    const torch::NoGradGuard no_grad;
    model->eval();
    for (int step = 0; step < get_rank(); ++step) model(share(step));
    model.sync_buffers();
    CHECK(distance(model->buffers(), first->buffers()) == 0);
  }
}

TEST_CASE("under join, ranks with 0, 5, 3 and 0 batches finish with equal parameters", "[ddp]") {
  const std::vector<int> batches{0, 5, 3, 0};
  for (const bool variant : {false, true}) {
    nn::Sequential alone = normed();
    auto reference = sgd(*alone);
    take_steps(reference, 5, [&](int step) {
      const Tensor sum = loss_of(alone->forward(share(step, 1))) +
                         (step < 3 ? loss_of(alone->forward(share(step, 2))) : torch::zeros({}));
      const int busy = step < 3 ? 2 : 1;
      return sum / (variant ? busy : 4);
    });

    auto model = idist::auto_model(normed(), {.ddp = {.find_unused_parameters = variant, .bucket_bytes = 32}});
    auto optimizer = idist::auto_optim(sgd(*model));
    const auto loop = [&](int steps) {
      take_steps(optimizer, steps, [&](int step) { return loss_of(model(share(step))); });
    };
    model.join([&] { loop(batches[get_rank()]); }, {.divide_by_initial_world_size = !variant});
    CHECK(same_on_all_ranks(model->parameters()));
    CHECK(same_on_all_ranks(model->buffers()));
    CHECK(model->buffers().back().item<int>() == 5);
    CHECK(distance(model->parameters(), alone->parameters()) < rounding);

    loop(3);
    CHECK(same_on_all_ranks(model->parameters()));
  }
}

TEST_CASE("a group trains apart from the other ranks", "[ddp]") {
  const idist::Group group = idist::new_group({1, 3});
  auto model = idist::auto_model(Net(get_rank()), {.ddp = {.group = group}});
  loss_of(model(share(0))).backward();
  Net alone(group.is_member() ? 1 : get_rank());
  loss_of(alone.forward(group.is_member() ? torch::cat({share(0, 1), share(0, 3)}) : share(0))).backward();
  CHECK(distance(gradients(*model), gradients(alone)) < rounding);
}

TEST_CASE("SyncBatchNorm matches one process on the joined batch", "[ddp]") {
  const std::vector<std::int64_t> rows{3, 0, 5, 1};
  const std::vector<nn::BatchNormOptions> variants{nn::BatchNormOptions(2),
                                                   nn::BatchNormOptions(2).momentum(std::nullopt),
                                                   nn::BatchNormOptions(2).affine(false).track_running_stats(false)};
  for (const auto& options : variants) {
    nn::BatchNorm2d alone(options);
    idist::SyncBatchNorm layer(options);
    alone->to(torch::kDouble);
    layer->to(device(), torch::kDouble);
    torch::manual_seed(0);
    if (options.affine()) layer->weight.data().copy_(alone->weight.data().normal_());
    for (int step = 0; step < 2; ++step) {
      const Tensor joined = (torch::randn({9, 2, 3, 2}, torch::kDouble) + 100).requires_grad_();
      const Tensor pull = torch::randn_like(joined);
      const auto mine = [&](const Tensor& all) { return all.split_with_sizes(rows)[get_rank()]; };
      const Tensor expected = alone(joined);
      (expected * pull).sum().backward();
      const Tensor input = mine(joined.detach()).clone().to(device()).requires_grad_();
      const Tensor output = layer(input);
      (output.cpu() * mine(pull)).sum().backward();
      CHECK(distance(output, mine(expected)) < 1e-10);
      CHECK(distance(input.grad(), mine(joined.grad())) < 1e-10);
    }
    for (const Tensor& gradient : gradients(*layer)) idist::all_reduce(gradient);
    CHECK(distance(gradients(*layer), gradients(*alone)) < 1e-10);
    CHECK(distance(layer->buffers(), alone->buffers()) < 1e-10);
  }
  CHECK_THROWS_WITH(idist::SyncBatchNorm(2)(torch::ones({get_rank() == 0 ? 1 : 0, 2})),
                    ContainsSubstring("more than one value"));
}

TEST_CASE("sync_bn converts the layers of a Sequential, and names one that it cannot", "[ddp][horovod]") {
  nn::Sequential alone = normed();
  // XLA's own batch norm keeps the biased variance.
  alone->to(torch::kCPU);
  auto reference = sgd(*alone);
  take_steps(reference, 3, [&](int step) { return loss_of(alone->forward(batch(step).cpu())); });
  auto model = idist::auto_model(normed(), {.sync_bn = true});
  auto optimizer = idist::auto_optim(sgd(*model));
  take_steps(optimizer, 3, [&](int step) { return loss_of(model(share(step))); });
  CHECK(model->named_parameters().keys() == alone->named_parameters().keys());
  CHECK(distance(model->parameters(), alone->parameters()) < rounding);
  CHECK(distance(model->buffers(), alone->buffers()) < rounding);
  CHECK_THROWS_WITH(model.join([] {}), ContainsSubstring("join()"));

  Net net(0);
  net.body->register_module("norm", nn::BatchNorm1d(8));
  CHECK_THROWS_WITH(idist::auto_model(net, {.sync_bn = true}), ContainsSubstring("the layer 'body.norm'"));
}

TEST_CASE("on horovod the optimizer's state is broadcast, and gradients can be clipped before the step", "[horovod]") {
  const auto net = std::make_shared<Net>(0);
  torch::optim::Adam adam(net->parameters(), 0.01 * (get_rank() + 1));
  take_steps(adam, get_rank() == 0 ? 2 : 0, [&](int step) { return loss_of(net->forward(share(step))); });
  auto model = idist::auto_model(net);
  auto optimizer = idist::auto_optim(std::move(adam), {.op = idist::Op::Sum});

  optimizer.zero_grad();
  loss_of(model(share(0))).backward();
  const Tensor sum = idist::all_reduce(model->head->bias.grad().clone());
  optimizer.synchronize();
  optimizer.step();
  CHECK(distance(model->head->bias.grad(), sum) < rounding);
  CHECK(same_on_all_ranks(model->parameters()));

  auto adasum = idist::auto_optim(sgd(*model), {.op = idist::Op::Adasum});
  adasum.step([&] {
    adasum.zero_grad();
    const Tensor loss = loss_of(model(share(1)));
    loss.backward();
    return loss;
  });
  CHECK(same_on_all_ranks(model->parameters()));
}

TEST_CASE("an overflow on one rank makes all skip the step and lower the scale", "[ddp][horovod]") {
  Net alone(0);
  auto reference = sgd(alone);
  take_steps(reference, 2, [&](int step) { return loss_of(alone.forward(batch(step + 1))); });

  auto model = idist::auto_model(Net(0));
  auto optimizer = idist::auto_optim(sgd(*model));
  idist::GradScaler scaler({.init_scale = 1024, .growth_interval = 2});
  std::vector<double> scales;
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    scaler.scale(loss_of(model(share(step))) * (step == 0 && get_rank() == 2 ? 1e38 : 1)).backward();
    if (step == 1) scaler.unscale(optimizer);
    CHECK(scaler.step(optimizer) == (step > 0));
    scaler.update();
    scales.push_back(scaler.get_scale());
  }
  CHECK(scales == std::vector<double>{512, 512, 1024});
  CHECK(distance(model->parameters(), alone.parameters()) < rounding);
}

TEST_CASE("a scaled step reads one number from the device, and unscaling reads none", "[ddp]") {
  static int reads = 0;
  const auto count = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (call.name() == std::string_view("aten::_local_scalar_dense")) ++reads;
    return nullptr;
  };
  const Tensor narrow = torch::ones({2}, device()).requires_grad_();
  const Tensor wide = torch::ones({2}, device()).to(torch::kDouble).requires_grad_();
  torch::optim::SGD optimizer({narrow, wide}, 0.1);
  idist::GradScaler scaler;
  scaler.scale((narrow * wide).sum()).backward();
  narrow.grad().div_(0);

  const at::CallbackHandle counting = at::addThreadLocalCallback(at::RecordFunctionCallback(count));
  scaler.unscale(optimizer);
  CHECK(reads == 0);
  CHECK_FALSE(scaler.step(optimizer));
  scaler.update();
  // XLA passes the call on to the CPU.
  CHECK(reads == (device().is_xla() ? 2 : 1));
  at::removeCallback(counting);
}

TEST_CASE("autocast nests, and sees a weight that changed since its last use", "[ddp]") {
  nn::Linear layer = on_device(nn::Linear(5, 1));
  const auto run = [&] {
    const idist::Autocast autocast;
    {
      const idist::Autocast off({.enabled = false});
      CHECK(layer(batch(0)).scalar_type() == torch::kFloat);
    }
    return layer(batch(0));
  };
  const Tensor before = run();
  layer->weight.data() += 1;
  CHECK(before.scalar_type() == (device().is_cuda() ? torch::kHalf : torch::kBFloat16));
  CHECK(distance(run(), before) > 1);
  CHECK(layer(batch(0)).scalar_type() == torch::kFloat);
}

void check_data_parallel(const std::vector<torch::Device>& devices) {
  Net alone(0);
  alone.to(devices.front());
  idist::DataParallel model(Net(0), devices);
  auto reference = sgd(alone), optimizer = sgd(*model);
  // Two passes before each backward one, of which the second has too few rows for every device.
  const auto loss = [&](auto&& forward, int step) {
    const Tensor input = batch(step).to(devices.front());
    return loss_of(forward(input, true)) + loss_of(forward(input.slice(0, 0, 2), false));
  };
  take_steps(reference, 3, [&](int step) {
    return loss([&](const Tensor& input, bool branch) { return alone.forward(input, branch); }, step);
  });
  take_steps(optimizer, 3, [&](int step) { return loss(model, step); });
  CHECK(distance(model->parameters(), alone.parameters()) < rounding);
}

TEST_CASE("data parallel on three devices matches one device", "[ddp]") {
  check_data_parallel({device(), device(), device()});
  struct Plain : nn::Module {
    static Tensor forward(const Tensor& input) { return input; }
  };
  CHECK_THROWS_WITH(idist::DataParallel(Plain(), {torch::kCPU, torch::kCPU}), ContainsSubstring("Cloneable"));
}

TEST_CASE("data parallel on the GPUs matches one", "[gpu]") { check_data_parallel(idist::detail::visible_gpus()); }

// tests/training/compare_with_pytorch.py repeats this with PyTorch's DistributedDataParallel.
TEST_CASE("20 steps are recorded for PyTorch to repeat", "[ddp]") {
  torch::manual_seed(get_rank());
  auto model = idist::auto_model(
      nn::Sequential(nn::Conv2d(1, 4, 3), nn::BatchNorm2d(4), nn::Tanh(), nn::Flatten(), nn::Linear(64, 3)));
  torch::optim::SGD optimizer(model->parameters(),
                              torch::optim::SGDOptions(0.05).momentum(0.9).nesterov(true).weight_decay(1e-4));
  torch::manual_seed(7);
  Tensor images = torch::randn({20, 4, 8, 1, 6, 6}), labels = torch::randint(3, {20, 4, 8}, torch::kLong);
  idist::Checkpoint record({.directory = "ddp"});
  record.track("model", model).track("images", images).track("labels", labels).save(0);
  take_steps(optimizer, 20, [&](int step) {
    return nn::functional::cross_entropy(model(images[step][get_rank()]), labels[step][get_rank()].to(device()));
  });
  record.save(20);
}

}  // namespace
