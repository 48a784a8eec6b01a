// The one place where reasons, results and waits become English.
#pragma once

#include <string>

#include "rendezvous/protocol/messages.hpp"

namespace idistrun::membership {

// Such as "it was silent for 60 s".
std::string describe(const Disconnect& disconnect);

// Such as "n2 has left". Empty for none.
std::string describe(const Reason& reason);

// Such as "2 of 4 nodes joined (n1, n2); missing: node ranks 2, 3".
std::string describe(const JoinStatus& status);

// The verdict. Empty after a success.
std::string describe(const Finish& finish);

}  // namespace idistrun::membership
