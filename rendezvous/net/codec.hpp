// Messages as JSON. Decoding throws ProtocolError unless every field is present and within its range.
#pragma once

#include <string>
#include <string_view>

#include "rendezvous/membership/messages.hpp"

namespace idistrun::net {

std::string encode(const membership::ToCoordinator& message);
std::string encode(const membership::ToMember& message);

membership::ToCoordinator decode_to_coordinator(std::string_view payload);
membership::ToMember decode_to_member(std::string_view payload);

}  // namespace idistrun::net
