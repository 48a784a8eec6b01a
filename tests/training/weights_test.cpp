// Weights from Python, whose files tests/training/write_weights.py makes.
#include <fstream>
#include <random>

#include "tests/training/net.hpp"

namespace {

using namespace net;
namespace fs = std::filesystem;

Tensor expected_output() { return idist::read_weights("example.pt").at("output"); }
Tensor output_of(Net& net) { return net.forward(idist::read_weights("example.pt").at("input").to(device())); }

TEST_CASE("a model loads from each of the forms in which Python saves it", "[weights]") {
  for (const char* path : {"state.pt", "protocol5.pt", "legacy.bin", "no_crc.pt", "module.pt", "unaligned.safetensors",
                           "sharded", "sharded/model.safetensors.index.json", "sharded_bin"}) {
    INFO(path);
    Net net(1);
    CHECK(idist::load_weights(net, path).loaded.size() == 6);
    CHECK(distance(output_of(net), expected_output()) < rounding);
  }
  auto model = idist::auto_model(Net(1));
  idist::load_weights(model, "nested.pt", {.prefix = "model.module."});
  CHECK(distance(output_of(*model), expected_output()) < rounding);
}

TEST_CASE("all dtypes and strides arrive, and go back to Python as safetensors", "[weights]") {
  idist::Weights weights = idist::read_weights("assorted.pt");
  CHECK_FALSE(weights.extract("sparse").mapped().defined());
  CHECK(weights.at("transposed").cpu().equal(torch::arange(12).view({3, 4}).t().slice(0, 1)));
  if (get_rank() == 0) idist::save_weights(weights, "out/assorted.safetensors");
  CHECK_THROWS_WITH(idist::save_weights({{"a", torch::eye(2).to_sparse()}}, "sparse.safetensors"),
                    ContainsSubstring("cannot hold 'a'"));
}

TEST_CASE("a part of a model loads under other names, with a list of what did not match", "[weights]") {
  struct Tuned : nn::Module {
    nn::Linear encoder = register_module("encoder", nn::Linear(5, 8)), tied = register_module("tied", encoder);
    nn::Linear head = register_module("head", nn::Linear(8, 10)),
               extra = register_module("extra", nn::Linear(nn::LinearOptions(1, 1).bias(false)));
  } tuned;
  const Tensor before = tuned.encoder->weight.clone();
  const auto rename = [](const std::string& name) {
    return name.starts_with("body.") ? "encoder" + name.substr(4) : name;
  };
  CHECK_THROWS_WITH(
      idist::load_weights(tuned, "state.pt", {.rename = rename}),
      ContainsSubstring("missing: 'extra.weight'") && ContainsSubstring("(Float[3, 8] for Float[10, 8])"));
  CHECK(tuned.encoder->weight.equal(before));
  CHECK_THROWS_WITH(idist::load_weights(tuned, "nested.pt", {.strict = false}),
                    ContainsSubstring("their names are 'model.module."));

  const idist::WeightReport report = idist::load_weights(tuned, "state.pt", {.strict = false, .rename = rename});
  using Names = std::vector<std::string>;
  CHECK(report.loaded == Names{"encoder.weight", "encoder.bias"});
  CHECK(report.missing == Names{"extra.weight"});
  CHECK(report.unexpected == Names{"branch.bias", "branch.weight"});
  CHECK(report.mismatched == Names{"head.weight", "head.bias"});
  CHECK(tuned.tied->weight.equal(idist::read_weights("state.pt").at("body.weight")));
}

TEST_CASE("a whole file is never called damaged, nor renamed", "[weights]") {
  const auto problem_with = [](const char* path) -> std::string {
    try {
      idist::read_weights(path);
    } catch (const idist::CheckpointError& error) {
      return error.what();
    }
    return "none";
  };
  CHECK_THAT(problem_with("deflated.pt"), ContainsSubstring("has been compressed") && !ContainsSubstring("damaged"));
  CHECK_THAT(problem_with("pointer.safetensors"), ContainsSubstring("git lfs pull"));
  CHECK_THAT(problem_with("sharded/config.json"), ContainsSubstring("no weight_map"));
  CHECK_THAT(problem_with("huge.safetensors"), ContainsSubstring("the limit is 100000000"));
  CHECK_THAT(problem_with("absent.pt"), ContainsSubstring("No such file"));

  Net net(1);
  idist::Checkpoint checkpoint({.directory = "foreign"});
  CHECK_THROWS_WITH(checkpoint.track("model", net).resume(), ContainsSubstring("is whole, but no Checkpoint wrote it"));
  CHECK(fs::exists("foreign/checkpoint_5.pt"));
  Net loaded(2);
  idist::load_weights(loaded, idist::Checkpoint({.directory = "ours"}).track("model", net).save(1),
                      {.prefix = "model."});
  CHECK(distance(loaded.parameters(), net.parameters()) == 0);
}

TEST_CASE("a file that is cut or garbled gives an error or weights, and never a crash", "[weights]") {
  std::mt19937 random(get_rank());
  const fs::path path = "garbled_" + std::to_string(get_rank());
  for (const char* name : {"state.pt", "no_crc.pt", "legacy.bin", "unaligned.safetensors"}) {
    INFO(name);
    std::ifstream file(name, std::ios::binary);
    const std::string whole(std::istreambuf_iterator<char>(file), {});
    const auto load = [&](const std::string& bytes) {
      fs::remove(path);
      std::ofstream(path, std::ios::binary) << bytes;
      Net net(1);
      idist::load_weights(net, path);
      return distance(output_of(net), expected_output());
    };
    for (int trial = 0; trial < 60; ++trial) {
      CHECK_THROWS_WITH(load(whole.substr(0, 40 + (random() % (whole.size() - 40)))),
                        ContainsSubstring("damaged or cut short"));
      std::string garbled = whole;
      garbled[random() % whole.size()] = static_cast<char>(random());
      try {
        const double error = load(garbled);
        // Only this format has checksums.
        CHECK((error < rounding || name != std::string_view("state.pt")));
      } catch (const idist::CheckpointError& error) {
        CHECK_THAT(error.what(), ContainsSubstring(path.string()));
      }
    }
  }
}

}  // namespace
