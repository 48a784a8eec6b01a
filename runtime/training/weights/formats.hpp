// The formats in which weights come. Their readers throw Damaged, or CheckpointError for a file of no use, with a text
// that leaves out the file's name.
#pragma once

#include <idist/training/weights.hpp>

#include "runtime/training/weights/mapped_file.hpp"
#include "runtime/training/weights/whole_file.hpp"

namespace idist::detail {

// These look only at the first bytes.
bool is_torch_file(std::string_view bytes);
bool is_safetensors(std::string_view bytes);

Weights read_torch_file(const MappedFile& file);
Weights read_safetensors(const MappedFile& file);
void write_safetensors(const Weights& weights, const ByteSink& sink);

// Whether it is one of these formats, with no damage that the format can show.
bool is_whole_weights_file(const MappedFile& file);

// A tensor in `storage`, which is a part of the file. Offset and strides count elements, and no strides mean row by
// row. Throws Damaged if it reaches beyond that part.
at::Tensor tensor_in(const MappedFile& file, std::string_view storage, at::ScalarType dtype,
                     const std::vector<std::int64_t>& sizes, std::vector<std::int64_t> strides = {},
                     std::int64_t offset = 0);

}  // namespace idist::detail
