// Turns LibTorch's kinds of dataset into a DataSource. Not part of the API.
#pragma once

#include <torch/data/example.h>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <idist/training/detail/loader_core.hpp>
#include <idist/training/detail/tensors.hpp>
#include <memory>
#include <mutex>
#include <optional>
#include <ranges>
#include <type_traits>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace idist::detail {

template <class Dataset>
concept StreamDataset = std::integral<typename Dataset::BatchRequestType>;

at::Tensor stack_samples(const std::vector<at::Tensor>& samples);

template <class Batch>
Batch collate(Batch batch) {
  return batch;
}

template <class Target>
  requires std::same_as<Target, at::Tensor> || std::is_void_v<Target>
torch::data::Example<at::Tensor, Target> collate(std::vector<torch::data::Example<at::Tensor, Target>> examples) {
  const auto stacked = [&](auto member) {
    std::vector<at::Tensor> samples;
    samples.reserve(examples.size());
    for (auto& example : examples) samples.push_back(std::move(example.*member));
    return stack_samples(samples);
  };
  torch::data::Example<at::Tensor, Target> batch;
  batch.data = stacked(&decltype(batch)::data);
  if constexpr (!std::is_void_v<Target>) batch.target = stacked(&decltype(batch)::target);
  return batch;
}

struct DefaultCollate {
  template <class Samples>
  auto operator()(Samples samples) const {
    return collate(std::move(samples));
  }
};

// A stateful dataset returns an optional, which is empty at its end.
template <class Raw>
Raw unwrapped(Raw raw) {
  return raw;
}
template <class Raw>
Raw unwrapped(std::optional<Raw> raw) {
  return std::move(*raw);
}

template <class Dataset, class Collate>
using BatchOf = std::decay_t<
    std::invoke_result_t<const Collate&, decltype(unwrapped(std::declval<typename Dataset::BatchType>()))>>;

// `asked` is the answer for a batch that does not show its size.
template <class Batch>
std::size_t samples_in(Batch& batch, std::size_t asked) {
  if constexpr (requires { batch.has_value(); }) {
    return batch ? samples_in(*batch, asked) : 0;
  } else if constexpr (std::ranges::sized_range<Batch>) {
    return std::ranges::size(batch);
  } else {
    const auto tensors = tensors_in(batch);
    return tensors.empty() || tensors[0]->dim() == 0 ? asked : static_cast<std::size_t>(tensors[0]->size(0));
  }
}

template <class Raw, class Collate>
ErasedBatch erase(Raw raw, std::size_t samples, const Collate& collate) {
  if (samples == 0) return {};
  auto made = collate(unwrapped(std::move(raw)));
  auto batch = std::make_shared<decltype(made)>(std::move(made));
  return {batch, tensors_in(*batch), samples};
}

template <class Dataset>
std::shared_ptr<Dataset> copy_if_possible(const std::shared_ptr<Dataset>& dataset) {
  if constexpr (std::copy_constructible<Dataset>) {
    return std::make_shared<Dataset>(*dataset);
  } else {
    return dataset;
  }
}

template <StreamDataset Dataset, class Collate>
DataSource source_of(Dataset dataset, const Collate& collate) {
  DataSource source{.size = dataset.size()};
  source.open_stream = [collate, original = std::make_shared<Dataset>(std::move(dataset))]() -> DataSource::Read {
    const auto stream = Dataset::is_stateful ? original : copy_if_possible(original);
    if constexpr (Dataset::is_stateful) stream->reset();
    return [stream, collate](std::size_t samples) {
      auto raw = stream->get_batch(samples);
      const std::size_t got = samples_in(raw, samples);
      return erase(std::move(raw), got, collate);
    };
  };
  return source;
}

template <class Dataset, class Collate>
DataSource source_of(Dataset dataset, const Collate& collate) {
  DataSource source{.size = dataset.size()};
  source.open_map = [collate, original = std::make_shared<Dataset>(std::move(dataset)),
                     turn = std::make_shared<std::mutex>()](bool own_copy) -> DataSource::Fetch {
    auto mine = own_copy ? copy_if_possible(original) : original;
    return [mine, turn, collate, shared = mine == original](const std::vector<std::size_t>& indices) {
      const auto lock = shared ? std::unique_lock(*turn) : std::unique_lock<std::mutex>();
      return erase(mine->get_batch(indices), indices.size(), collate);
    };
  };
  return source;
}

}  // namespace idist::detail
#pragma GCC visibility pop
