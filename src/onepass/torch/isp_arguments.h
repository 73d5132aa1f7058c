// The arguments that the camera model's operators have in common.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "onepass/isp/apply.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

struct CameraTables {
  const at::Tensor &exposure, &vignetting, &color, &crf;
};

// `beside` is the argument whose device they must share.
void check_tables(const char* op, const CameraTables& tables, const at::Tensor& beside,
                  const char* beside_name);

// The tensor, where there is one, replaces the number.
struct IndexArgument {
  const char* op;
  const std::optional<at::Tensor>& tensor;
  const c10::SymInt& number;
  const char* name;
  const char* counted;

  void check(const at::Tensor& rgb) const;
  // Indices on the host are checked against `rows`; those on a GPU are never read back.
  isp::RowChoice read(Call& call, int64_t rows, const at::Tensor& rgb) const;
};

}  // namespace onepass::ops
