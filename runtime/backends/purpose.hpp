// The program's call on whose behalf the library communicates. Ranks compare it, and their messages name it.
#pragma once

#include <cstdint>

namespace idist::detail {

enum class Purpose : std::uint8_t { None, Wrapping, Backward, Step, Join, Save, Load, Metric, Gathering };

constexpr const char* name_of(Purpose purpose) {
  switch (purpose) {
    case Purpose::None:
      break;
    case Purpose::Wrapping:
      return "auto_model";
    case Purpose::Backward:
      return "the backward pass";
    case Purpose::Step:
      return "the optimizer's step";
    case Purpose::Join:
      return "join";
    case Purpose::Save:
      return "Checkpoint::save";
    case Purpose::Load:
      return "Checkpoint::resume, load or best";
    case Purpose::Metric:
      return "a metric's compute, count or state";
    case Purpose::Gathering:
      return "DataLoader::gather";
  }
  return "";
}

}  // namespace idist::detail
