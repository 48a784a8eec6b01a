// The opcodes are those of Python's pickletools, for the protocols 2 to 5.
#include "runtime/training/weights/pickle.hpp"

namespace idist::detail {
namespace {

Damaged malformed() { return Damaged("its pickle is malformed"); }

std::string_view take_line(ByteReader& reader) {
  const std::string_view line = reader.take(reader.rest().find('\n'));
  reader.take(1);
  return line;
}

// Only sizes matter here, so one that needs more than 64 bits may come out wrong.
std::int64_t take_signed(ByteReader& reader, std::size_t size) {
  const std::uint64_t bits = reader.number(size);
  const std::size_t unused = size == 0 || size >= 8 ? 0 : 64 - 8 * size;
  return static_cast<std::int64_t>(bits << unused) >> unused;
}

void add_entries(Pickled& target, const std::vector<const Pickled*>& keys_and_values) {
  if (keys_and_values.size() % 2 != 0) throw malformed();
  for (std::size_t index = 0; index < keys_and_values.size(); index += 2) {
    target.entries.emplace_back(keys_and_values[index], keys_and_values[index + 1]);
  }
}

}  // namespace

Pickle::Pickle(ByteReader& reader) {
  for (char opcode = 0; (opcode = reader.take(1).front()) != '.';) {
    execute(opcode, reader);
    if (std::max({values_.size(), stack_.size(), marks_.size(), memo_.size()}) <= most_values) continue;
    throw CheckpointError(c10::str("it holds more than ", most_values, " Python objects; save the state_dict alone"));
  }
  top();
}

Pickled& Pickle::push(Pickled::Kind kind) {
  return *stack_.emplace_back(kind == Pickled::Other ? &values_.front() : &values_.emplace_back(Pickled{kind}));
}

void Pickle::push_name(std::string_view module, std::string_view name) {
  constexpr std::size_t longest = 256;
  push(Pickled::Name).text =
      names_.emplace_back(std::string(module.substr(0, longest)).append(" ").append(name.substr(0, longest)));
}

Pickled& Pickle::top() const {
  if (stack_.empty()) throw malformed();
  return *stack_.back();
}

std::vector<const Pickled*> Pickle::pop(std::size_t count) {
  if (count > stack_.size()) throw malformed();
  std::vector<const Pickled*> popped(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
  stack_.resize(stack_.size() - count);
  return popped;
}

std::vector<const Pickled*> Pickle::pop_to_mark() {
  if (marks_.empty()) throw malformed();
  const std::size_t mark = marks_.back();
  marks_.pop_back();
  return pop(stack_.size() - mark);
}

void Pickle::execute(char opcode, ByteReader& reader) {
  const auto push_items = [&](Pickled::Kind kind, std::vector<const Pickled*> items) {
    push(kind).items = std::move(items);
  };
  const auto push_text = [&](std::size_t length_bytes) {
    push(Pickled::Text).text = reader.take(reader.number(length_bytes));
  };
  const auto push_other = [&](std::uint64_t skipped) { reader.take(skipped), push(Pickled::Other); };
  const auto append = [&](const std::vector<const Pickled*>& items) {
    if (top().kind == Pickled::Container) top().items.insert(top().items.end(), items.begin(), items.end());
  };
  const auto recall = [&](std::uint64_t key) {
    stack_.push_back(memo_.contains(key) ? memo_[key] : throw malformed());
  };
  // clang-format off
  switch (opcode) {
    case '\x80': reader.take(1); break;  // PROTO
    case '\x95': reader.take(8); break;  // FRAME
    case '(': marks_.push_back(stack_.size()); break;
    case '0': pop(1); break;
    case '1': pop_to_mark(); break;
    case 'q': memo_[reader.number(1)] = &top(); break;
    case 'r': memo_[reader.number(4)] = &top(); break;
    case '\x94': memo_.emplace(memo_.size(), &top()); break;
    case 'h': recall(reader.number(1)); break;
    case 'j': recall(reader.number(4)); break;

    case 'N': case '\x88': case '\x89': push_other(0); break;  // None, True, False
    case 'G': push_other(8); break;                            // a float
    case 'C': push_other(reader.number(1)); break;             // bytes
    case 'B': case '\x8b': push_other(reader.number(4)); break;
    case '\x8e': case '\x96': push_other(reader.number(8)); break;
    case 'K': push(Pickled::Integer).integer = static_cast<std::int64_t>(reader.number(1)); break;
    case 'M': push(Pickled::Integer).integer = static_cast<std::int64_t>(reader.number(2)); break;
    case 'J': push(Pickled::Integer).integer = take_signed(reader, 4); break;
    case '\x8a': push(Pickled::Integer).integer = take_signed(reader, reader.number(1)); break;
    case 'U': case '\x8c': push_text(1); break;
    case 'T': case 'X': push_text(4); break;
    case '\x8d': push_text(8); break;

    case ')': case ']': case '}': case '\x8f': push(Pickled::Container); break;
    case '\x85': case '\x86': case '\x87': push_items(Pickled::Container, pop(opcode - '\x84')); break;
    case 't': case '\x91': push_items(Pickled::Container, pop_to_mark()); break;
    case 'a': append(pop(1)); break;
    case 'e': case '\x90': append(pop_to_mark()); break;
    case 's': case 'u': {
      const auto entries = opcode == 's' ? pop(2) : pop_to_mark();
      add_entries(top(), entries);
      break;
    }

    case 'c': {
      const std::string_view module = take_line(reader);
      push_name(module, take_line(reader));
      break;
    }
    case '\x93': {
      const auto words = pop(2);
      push_name(words[0]->text, words[1]->text);
      break;
    }
    case 'R': case '\x81': push_items(Pickled::Call, pop(2)); break;
    case '\x92': push_items(Pickled::Call, pop(3)); break;
    case 'o': push_items(Pickled::Container, pop_to_mark()); break;  // an object of Python 2
    case 'Q': push_items(Pickled::Persistent, pop(1)); break;
    case 'b': {
      const Pickled* state = pop(1).front();
      top().state = state;
      break;
    }
    default: throw malformed();
  }
  // clang-format on
}

}  // namespace idist::detail
