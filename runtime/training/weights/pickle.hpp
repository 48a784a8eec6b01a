// Reads a pickle into plain values, and calls nothing. LibTorch's reader stops at a state_dict, which is an OrderedDict
// with attributes, and at any class of the program that saved it.
#pragma once

#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/training/weights/mapped_file.hpp"

namespace idist::detail {

struct Pickled {
  enum Kind : std::uint8_t {
    Other,
    Integer,
    Text,
    Name,        // of a class or function, such as "torch FloatStorage"
    Container,   // A tuple or list has `items`, and a dictionary has `entries`.
    Call,        // `items` are what was called, and its arguments. The result may have `entries` and a `state`.
    Persistent,  // `items` is its identifier.
  };

  Kind kind = Other;
  std::int64_t integer = 0;
  std::string_view text;
  std::vector<const Pickled*> items;
  std::vector<std::pair<const Pickled*, const Pickled*>> entries;
  const Pickled* state = nullptr;
};

class Pickle {
 public:
  static constexpr std::size_t most_values = std::size_t{1} << 23;

  // Reads up to the pickle's end. The bytes must outlive this.
  explicit Pickle(ByteReader& reader);

  const Pickled& root() const { return *stack_.back(); }
  const std::deque<Pickled>& values() const { return values_; }

 private:
  void execute(char opcode, ByteReader& reader);
  Pickled& push(Pickled::Kind kind);
  void push_name(std::string_view module, std::string_view name);
  Pickled& top() const;
  std::vector<const Pickled*> pop(std::size_t count);
  std::vector<const Pickled*> pop_to_mark();

  std::deque<Pickled> values_{1};  // The first stands for all that are Other.
  std::deque<std::string> names_;
  std::vector<Pickled*> stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::uint64_t, Pickled*> memo_;
};

}  // namespace idist::detail
