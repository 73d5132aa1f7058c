#include "onepass/torch/multi_tensor/tensor_list.h"

#include <ATen/MemoryOverlap.h>

namespace onepass::ops {
namespace {

struct Extent {
  MemoryRange range;
  int64_t position;
};

// The others may interleave, as columns do. Kernels see copies of them, with no race.
bool is_used_in_place(const at::Tensor& tensor) {
  return tensor.numel() > 0 && tensor.is_non_overlapping_and_dense();
}

}  // namespace

void check_no_overlap(const char* op, const char* name, at::TensorList written,
                      at::TensorList sources) {
  std::vector<Extent> extents;
  extents.reserve(written.size());
  for (int64_t index = 0; index < std::ssize(written); ++index) {
    const at::Tensor& tensor = written[index];
    if (is_used_in_place(tensor)) {
      extents.push_back({memory_of(tensor), index});
    } else if (tensor.numel() > 0) {
      TORCH_CHECK_VALUE(at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
                        Argument(op, name, tensor, index).label(), " has strides ",
                        tensor.strides(), ", so its elements share memory; clone it first");
    }
  }
  std::ranges::sort(extents, {}, [](const Extent& extent) { return extent.range.begin; });
  for (size_t next = 1; next < extents.size(); ++next) {
    const auto [first, second] = std::minmax(extents[next - 1].position, extents[next].position);
    TORCH_CHECK_VALUE(extents[next - 1].range.end <= extents[next].range.begin, "onepass.", op,
                      ": ", name, "[", first, "] and ", name, "[", second,
                      "] share memory; expected each element once");
  }
  for (int64_t index = 0; index < std::ssize(sources); ++index) {
    if (!is_used_in_place(sources[index])) {
      continue;
    }
    const MemoryRange read = memory_of(sources[index]);
    const auto met = std::ranges::upper_bound(
        extents, read.begin, {}, [](const Extent& extent) { return extent.range.end; });
    if (met != extents.end() && met->range.begin < read.end) {
      TORCH_CHECK_VALUE(
          met->position == index && met->range.begin == read.begin && met->range.end == read.end,
          "onepass.", op, ": ", name, "[", met->position, "] overlaps tensors[", index,
          "]; expected it to be its own source or apart from all of them");
    }
  }
}

}  // namespace onepass::ops
