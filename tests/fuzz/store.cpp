// However the input is cut into pieces, the store must give the same replies.
#include <string>
#include <vector>

#include "rendezvous/services/tcpstore/key_store.hpp"
#include "tests/fuzz/input.hpp"

using namespace idistrun::services;

namespace {

std::string replies_to(std::string_view input, std::size_t piece_size) {
  RequestParser parser;
  KeyStore keys(1 << 20);
  std::vector<StoreReply> replies;
  std::string all;
  ClientId turn = 0;
  try {
    for (std::size_t at = 0; at < input.size(); at += piece_size) {
      parser.feed(input.substr(at, piece_size));
      while (auto request = parser.next()) keys.apply(turn++ % 3, std::move(*request), replies);
    }
  } catch (const BadRequest& bad) {
    all = bad.what();
  }
  for (const StoreReply& reply : replies) all += std::to_string(reply.client) + reply.bytes;
  return all;
}

}  // namespace

void try_input(std::string_view input) { require(replies_to(input, 1) == replies_to(input, input.size())); }
