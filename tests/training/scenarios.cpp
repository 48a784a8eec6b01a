#include "tests/training/scenarios.hpp"

#include <sys/resource.h>

#include <csignal>
#include <iostream>

#include "tests/training/gpt2.hpp"
#include "tests/training/net.hpp"

namespace {

using namespace net;
using Words = std::vector<std::string>;

void say(const std::string& line) { std::cout << line + "\n" << std::flush; }

template <class Model>
void train(Model& model, int steps) {
  auto optimizer = sgd(*model);
  take_steps(optimizer, steps, [&](int step) { return loss_of(model->forward(share(step))); });
}

// Makes a model or a loader before Parallel::run, which may spawn.
void too_early(const Words& words) {
  const idist::Parallel parallel({.nproc_per_node = words.at(2) == "spawn" ? std::optional(2) : std::nullopt});
  if (words.at(1) == "model") {
    auto model = idist::auto_model(Net(0));
    parallel.run([&](int) { train(model, 1); });
  } else {
    auto loader = idist::auto_dataloader(Rows(8));
    parallel.run([&](int) { loader.begin(); });
  }
}

// The given rank changes its model after the last step.
void edit_at_end(const Words& words) {
  idist::initialize();
  const auto model = std::make_unique<idist::AutoModel<Net>>(idist::auto_model(Net(0)));
  train(*model, 3);
  if (get_rank() == std::stoi(words.at(1))) {
    if (words.at(2) != "converted") (*model)->head->bias.detach().add_(1);
    if (words.at(2) == "converted") (*model)->to(torch::kHalf);
    (*model)->to(torch::kFloat);
  }
  if (words.at(2) == "alive") std::exit(0);
}

// Each rank scales by a factor that is 1 but for rounding, as one on another kind of processor might.
void round_otherwise(const Words& /*words*/) {
  idist::Parallel().run([](int) {
    torch::set_num_threads(1 + get_rank());
    auto model = idist::auto_model(Net(0));
    model->head->weight.detach().mul_(1 + (2e-7 * get_rank()));
    train(model, 4);
    idist::Checkpoint({.directory = "rounded"}).track("model", model).save(1);
    say(c10::str("same ", same_on_all_ranks(model->parameters())));
  });
}

void save_on_one_rank(const Words& words) {
  idist::Parallel({.backend = words.at(1)}).run([](int) {
    auto model = idist::auto_model(Net(0));
    train(model, 3);
    if (get_rank() == 0) idist::Checkpoint({}).track("model", model).save(1);
    train(model, 1);
  });
}

void fail_in_background(const Words& words) {
  idist::Parallel({.backend = words.at(1)}).run([](int) {
    Tensor own = torch::full({5}, get_rank());
    std::filesystem::create_directories("checkpoint_1.pt/in_the_way");
    idist::Checkpoint({}).track("own", own, {.per_rank = true}).save_async(1);
    idist::barrier();
  });
}

// Returns from main with a save under way. Its handler stands for the destructors of LibTorch's static objects too.
void exit_while_saving(const Words& /*words*/) {
  idist::initialize();
  auto model = idist::auto_model(Net(0));
  train(model, 2);
  Tensor large = torch::zeros({1 << 23});
  idist::Checkpoint({}).track("model", model).track("large", large).save_async(1);
  std::atexit([] {
    const bool is_saved = std::filesystem::exists("checkpoint_1.pt");
    say(c10::str("saved ", is_saved, ", ranks ", idist::get_world_size()));
  });
}

void save_with_no_job(const Words& /*words*/) {
  Tensor large = torch::zeros({1 << 23});
  idist::Checkpoint({}).track("large", large).save_async(1);
}

// The idle rank gets the signal, and only the busy one asks.
void stop_in_join(const Words& words) {
  idist::Parallel().run([&](int) {
    idist::stop_requested();
    auto model = idist::auto_model(Net(0));
    idist::Checkpoint checkpoint({});
    model.join([&] {
      if (get_rank() == 0) return void(std::raise(SIGUSR1));
      while (!idist::stop_requested()) train(model, 1);
      say(checkpoint.save(1));
      if (words.at(1) == "exit") std::exit(75);
    });
    say(c10::str("stopped ", idist::stop_requested()));
  });
}

void group_backends(const Words& words) {
  idist::Parallel({.backend = words.at(1)}).run([](int) {
    for (const char* backend : {"gloo", "shm"}) {
      const idist::Group group = idist::new_group({0, 2}, {.backend = backend});
      if (group.is_member()) say(c10::str(idist::backend(group), " ", idist::all_reduce(get_rank() + 1, group)));
    }
    idist::barrier();  // The first rank to throw ends the job.
    idist::new_group({0, 1}, {.backend = "pigeon"});
  });
}

// Trains 96 MiB with AdamW, resuming and saving, and prints the most memory that this rank has held.
void memory(const Words& words) {
  idist::Parallel().run([&](int) {
    nn::Sequential layers;
    for (int layer = 0; layer < 24; ++layer) layers->push_back(nn::Linear(1024, 1024));
    auto model = idist::auto_model(layers);
    auto optimizer = idist::auto_optim(torch::optim::AdamW(model->parameters()), {.shard = words.at(1) == "shard"});
    idist::Checkpoint checkpoint({.directory = "memory", .keep = 1});
    const std::int64_t step = checkpoint.track("model", model).track("optimizer", optimizer).resume().value_or(0);
    const auto take = [&] {
      take_steps(optimizer, 2, [&](int /*step*/) { return loss_of(model(torch::randn({8, 1024}))); });
    };
    take();
    idist::barrier();
    const auto start = std::chrono::steady_clock::now();
    if (words.at(2) == "save") checkpoint.save(step + 1);
    if (words.at(2) == "save_async") checkpoint.save_async(step + 1);
    const std::chrono::duration<double, std::milli> stall = std::chrono::steady_clock::now() - start;
    take();
    checkpoint.wait();
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    say(nlohmann::json{
        {"rank", get_rank()}, {"resumed", step}, {"peak_mib", usage.ru_maxrss / 1024}, {"stall_ms", stall.count()}}
            .dump());
  });
}

// Takes the weights of distilgpt2, trains on tokens.safetensors, and writes tuned/model.safetensors.
void fine_tune(const Words& words) {
  idist::Parallel().run([&](int) {
    const auto net = std::make_shared<gpt2::Model>(6);
    // The first files of this model also hold the attention's masks.
    const auto rename = [](const std::string& name) { return name.ends_with(".attn.bias") ? "" : name; };
    idist::load_weights(net, words.at(1), {.prefix = "transformer.", .rename = rename});
    auto model = idist::auto_model(net);
    auto optimizer = idist::auto_optim(torch::optim::AdamW(model->parameters(), 1e-4), {.shard = true});
    idist::WarmupCosine schedule(optimizer, {.warmup_steps = 2, .total_steps = 5});
    idist::Mean loss;
    for (auto& rows : idist::auto_dataloader(
             torch::data::datasets::TensorDataset(idist::read_weights("tokens.safetensors").at("tokens")),
             {.batch_size = 3})) {
      optimizer.zero_grad();
      const Tensor own =
          torch::cross_entropy_loss(model(rows.data).slice(1, 0, -1).flatten(0, 1), rows.data.slice(1, 1).flatten());
      own.backward();
      optimizer.step();
      schedule.step();
      loss.update(own, static_cast<double>(rows.data.size(0)));
      const double mean = loss.compute();
      if (get_rank() == 0) say(c10::str("loss ", mean));
      loss.reset();
    }
    if (get_rank() == 0) idist::save_weights(model, "tuned/model.safetensors");
  });
}

}  // namespace

int run_scenario(const Words& words) try {
  const std::map<std::string, void (*)(const Words&)> scenarios{{"too_early", too_early},
                                                                {"edit_at_end", edit_at_end},
                                                                {"round_otherwise", round_otherwise},
                                                                {"save_on_one_rank", save_on_one_rank},
                                                                {"fail_in_background", fail_in_background},
                                                                {"exit_while_saving", exit_while_saving},
                                                                {"save_with_no_job", save_with_no_job},
                                                                {"stop_in_join", stop_in_join},
                                                                {"group_backends", group_backends},
                                                                {"memory", memory},
                                                                {"fine_tune", fine_tune}};
  scenarios.at(words.front())(words);
  return 0;
} catch (const std::exception& error) {
  std::cerr << c10::str("caught ", error.what(), "\n");
  return 1;
}
