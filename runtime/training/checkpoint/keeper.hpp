// One state's connection to the agent, whose side of it launcher/state/keeper.hpp describes.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>

#include "runtime/base/descriptor.hpp"

namespace idist::detail {

struct Mapping {
  std::shared_ptr<char> data;
  std::size_t size = 0;

  std::span<char> bytes() const { return {data.get(), size}; }
};

// Its calls throw CommunicationError if another rank is lost, and otherwise CheckpointError.
class Keeper {
 public:
  static constexpr int shared_part = -1;

  struct Facts {
    std::string status;  // as the agent's side gives it
    bool from_disk = false;
    std::int64_t step = 0;
    int world_size = 0;  // of that commit
    int rank = 0;
    int ranks = 0;
    int local_rank = 0;
    int local_ranks = 0;
  };

  // Null if nothing could ever read a commit: the job cannot restart, or has another launcher.
  static std::unique_ptr<Keeper> connect(const std::string& key);
  Keeper(Descriptor socket, std::string key) : socket_(std::move(socket)), key_(std::move(key)) {}

  const Facts& facts() const { return facts_; }
  void ask_for_facts();
  Mapping read(int part);
  // Where to write the next commit's shared part, or this rank's own.
  std::span<char> reserve(bool is_shared, std::size_t size);
  // Waits for all ranks. The commit has not counted if their fingerprints differ, and then this returns false.
  bool commit(std::int64_t step, std::size_t own_size, std::size_t shared_size, std::uint32_t fingerprint);
  // In place of a commit, so that no rank waits for this one.
  void refuse(std::int64_t step, const std::string& reason);

 private:
  nlohmann::json ask(const nlohmann::json& request);
  Mapping map_attached(std::size_t size, int flags);

  Descriptor socket_, attached_;
  std::string key_;
  Facts facts_;
  std::map<std::int64_t, Mapping> buffers_;  // by the agent's numbers
  std::int64_t next_own_ = 0, next_shared_ = 0;
};

}  // namespace idist::detail
