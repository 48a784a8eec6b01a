#include "runtime/training/replicas/fingerprint.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/randn.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <cmath>
#include <idist/context.hpp>
#include <idist/values.hpp>

namespace idist::detail {
namespace {

// What is fetched from a device at once, and what then stays in a cache.
constexpr std::int64_t fetched_elements = 1 << 22, block_elements = 1 << 15;

void absorb(std::uint64_t& checksum, std::string_view bytes) {
  checksum = checksum * 0x9e3779b97f4a7c15 + std::hash<std::string_view>()(bytes);
}

const at::Tensor& direction() {
  static const auto& signs =
      *new at::Tensor(at::randn({block_elements}, at::detail::createCPUGenerator(0), at::kFloat).sign());
  return signs;
}

std::vector<at::Tensor> dense_parts(const at::Tensor& tensor) {
  if (tensor.is_quantized()) return {tensor.dequantize()};
  if (tensor.layout() == at::kStrided) return {tensor};
  const at::Tensor sparse = tensor.to_sparse().coalesce();
  return {sparse.indices(), sparse.values()};
}

}  // namespace

Fingerprint fingerprint(const at::Tensor& tensor, bool allows_rounding) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Fingerprint print;
  absorb(print.checksum, c10::str(tensor.scalar_type(), tensor.sizes()));
  double squares = 0;
  for (const at::Tensor& part : dense_parts(tensor.detach())) {
    const at::Tensor flat = part.reshape({-1});
    for (std::int64_t first = 0; first < flat.numel(); first += fetched_elements) {
      const at::Tensor fetched = flat.slice(0, first, first + fetched_elements).cpu().resolve_conj().resolve_neg();
      for (const at::Tensor& block : fetched.contiguous().split(block_elements)) {
        absorb(print.checksum, {static_cast<const char*>(block.const_data_ptr()), block.nbytes()});
        if (!allows_rounding || !(block.is_floating_point() || block.is_complex())) continue;
        const at::Tensor values = (block.is_complex() ? block.abs() : block).to(at::kFloat);
        print.projection += values.dot(direction().slice(0, 0, values.numel())).item<double>();
        squares += values.dot(values).item<double>();
      }
    }
  }
  // A million steps that each round otherwise stay below these.
  print.tolerance = std::sqrt(squares) * (tensor.element_size() < 4 ? 3e-2 : 3e-4);
  return print;
}

std::string arithmetic() {
  return c10::str(hostname(), " ", device().str(), " ", at::get_cpu_capability(), " ", at::get_num_threads());
}

bool agree(const Fingerprint& left, const Fingerprint& right, bool round_alike) {
  if (left.checksum == right.checksum) return true;
  return !round_alike && std::abs(left.projection - right.projection) < std::min(left.tolerance, right.tolerance);
}

std::vector<std::string> differing(const Fingerprints& mine, int reference, const Group& group, bool or_lacks) {
  const auto [theirs, their_arithmetic] = broadcast(std::pair(mine, arithmetic()), reference, group);
  const bool round_alike = their_arithmetic == arithmetic();
  std::vector<std::string> names;
  for (const auto& [name, print] : mine) {
    const auto found = theirs.find(name);
    if (found == theirs.end() ? or_lacks : !agree(print, found->second, round_alike)) names.push_back(name);
  }
  for (const auto& [name, _] : theirs) {
    if (or_lacks && !mine.contains(name)) names.push_back(name);
  }
  return names;
}

std::optional<std::pair<int, std::string>> first_finding(const std::string& mine, const Group& group) {
  const int position = all_reduce(mine.empty() ? group.size() : group.rank(), Op::Min, group);
  if (position == group.size()) return std::nullopt;
  const int rank = group.ranks()[position];
  return std::pair(rank, broadcast(mine, rank, group));
}

}  // namespace idist::detail
