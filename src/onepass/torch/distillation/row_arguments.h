// The arguments that the losses on whole rows share, and their checks.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>

#include "onepass/distillation/divergence_program.h"
#include "onepass/torch/fields.h"
#include "onepass/torch/losses/head_arguments.h"
#include "onepass/torch/losses/head_logits.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

// A head, and what is done to its logits.
struct Head {
  ONEPASS_FIELDS((Tensor, input), (Tensor, linear_weight), (OptionalTensor, linear_bias),
                 (std::optional<double>, softcap), (double, logit_scale));

  [[nodiscard]] c10::SymIntArrayRef token_shape() const {
    return input.sym_sizes().slice(0, input.dim() - 1);
  }
  [[nodiscard]] Wanted wanted() const;
  [[nodiscard]] LinearLayer layer(at::ScalarType precision, int64_t classes) const;
  [[nodiscard]] losses::Levels levels(double temperature) const;
};

struct HeadArgumentNames : HeadNames {
  const char *softcap, *logit_scale;
};
inline constexpr HeadArgumentNames kStudentNames{
    {"input", "linear_weight", "linear_bias"}, "softcap", "logit_scale"};
inline constexpr HeadArgumentNames kTeacherNames{
    {"teacher_input", "teacher_weight", "teacher_bias"}, "teacher_softcap", "teacher_logit_scale"};

void check_head(const char* op, const HeadArgumentNames& names, const Head& head);
void check_needs_no_gradient(const char* op, const HeadNames& names, const Head& head);
void check_temperature(const char* op, double temperature);

// Raises unless the number is right, and finite as a float32.
void check_number(const char* op, const char* name, double value, bool is_right,
                  const char* wanted);

SymInt product_of(c10::SymIntArrayRef sizes);

// A token is dropped if its mask is 0 or its target is ignored.
struct KeptTokens {
  ONEPASS_FIELDS((OptionalTensor, target), (OptionalTensor, mask), (int64_t, ignore_index));

  void check(const char* op, c10::SymIntArrayRef token_shape, at::Device device) const;
  [[nodiscard]] bool may_drop() const { return target.has_value() || mask.has_value(); }
  // The result of count_rows, if any token can be dropped.
  [[nodiscard]] OptionalTensor count(const Tensor& input) const;
  [[nodiscard]] losses::Labels read(Call& call, int64_t tokens, int64_t classes) const;
  // Raises for a target on the CPU that is out of range.
  void check_host_values(const char* op, const losses::Labels& labels) const;
};

struct DivergenceSettings {
  ONEPASS_FIELDS((double, beta), (double, temperature), (std::string, reduction),
                 (OptionalTensor, normalizer));

  void check(const char* op, at::Device device) const;
  [[nodiscard]] bool is_per_token() const { return reduction == "none"; }
  [[nodiscard]] losses::DivergenceOptions options() const;
  void complete(Call& call, losses::Labels& labels) const;
};

// The floats of a row's sums, as a tensor holds them.
template <typename Sums>
inline constexpr int64_t kFloatsOf = sizeof(Sums) / sizeof(float);

// What a divergence's forward leaves for its backward. The first two have room for every token.
struct DivergenceFindings {
  ONEPASS_FIELDS((Tensor, softmaxes), (Tensor, sums), (Tensor, on_tokens));

  // Filled with zeros.
  static DivergenceFindings make(const Call& call, const SymInt& tokens);
  void check(const char* op, const SymInt& tokens, at::Device device) const;
  [[nodiscard]] losses::DivergenceProgram program(Call& call, const losses::RowTile& tile,
                                                  const losses::DivergenceOptions& options) const;
};

// A result that starts as zeros, or is empty if it is not wanted.
Result zeros(const Call& call, c10::SymIntArrayRef sizes, at::ScalarType dtype = at::kFloat,
             bool is_wanted = true);

}  // namespace onepass::ops
