// A SavedState in the format of Python's torch.save.
#pragma once

#include <functional>

#include "runtime/training/checkpoint/saved_state.hpp"
#include "runtime/training/weights/mapped_file.hpp"
#include "runtime/training/weights/whole_file.hpp"

namespace idist::detail {

// The one top-level key that is not a tracked object's.
inline constexpr const char* header_key = "idist";

// The dense tensors of `saved` are placeholders, so that their values need be in memory only one at a time.
class ArchiveWriter {
 public:
  explicit ArchiveWriter(const SavedState& saved);

  // The tensors, in the order in which write() asks for them.
  const std::vector<at::Tensor>& records() const { return records_; }
  // `values_of` returns a tensor on the CPU whose storage starts with the record's bytes.
  void write(const ByteSink& sink, const std::function<at::Tensor(const at::Tensor& record)>& values_of) const;

 private:
  std::string pickle_;
  std::vector<at::Tensor> records_;
};

// The tensors point into the file. Throws CheckpointError for a version that this library does not know.
SavedState read_archive(const MappedFile& file);

}  // namespace idist::detail
