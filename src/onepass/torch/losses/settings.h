// The arguments that all the losses share, and their checks.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>

#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/numbers.h"
#include "onepass/torch/fields.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {

// These end the arguments of every loss.
struct LossSettings {
  ONEPASS_FIELDS((int64_t, ignore_index), (std::string, reduction), (double, label_smoothing),
                 (double, z_loss), (std::optional<double>, softcap), (double, logit_scale),
                 (double, temperature), (bool, logprobs),
                 // Entropies beside log-probabilities, or statistics beside a loss.
                 (bool, detailed),
                 // The `numbers` tensor gets a gradient.
                 (bool, learns_numbers),
                 // The name of the process group whose ranks share the classes, if they are shared.
                 (std::string, group), (int64_t, first_class),
                 // Of all shards, or 0 for the ranks to find out.
                 (int64_t, classes));

  static LossSettings of(const TokenLossOptions& options);
  static LossSettings of(const LogprobOptions& options);

  [[nodiscard]] bool is_sharded() const { return !group.empty(); }
  [[nodiscard]] bool lacks_layout() const { return is_sharded() && classes == 0; }
  // From ShardExchange::layout.
  [[nodiscard]] LossSettings with_layout(const at::Tensor& layout) const;
  [[nodiscard]] bool has_entropies() const { return detailed && logprobs; }
  [[nodiscard]] bool has_statistics() const { return detailed && !logprobs; }
};

// The results that take gradients. The entropies are empty unless the settings have them.
struct LossAndEntropies {
  ONEPASS_FIELDS((Tensor, loss), (Tensor, entropies));
};

// Their gradients, as a backward operator takes them.
struct LossUpstream {
  ONEPASS_FIELDS((Tensor, grad_loss), (OptionalTensor, grad_entropy));

  // Autograd may have left either undefined. With neither, so is `grad_loss`.
  static LossUpstream of(const LossAndEntropies& given, const LossSettings& settings);
};

// What forward leaves for backward: a RowSummary for each token, and the Normalizers.
struct LossSummaries {
  ONEPASS_FIELDS((Tensor, summaries), (Tensor, normalizers));
};

// A loss's targets, class weights and numbers, checked against the rest.
//
// `numbers` holds GivenNumbers, which replace the settings' own. That is how they get a gradient,
// are read on a GPU without a wait, and change under torch.compile, which takes a float as a
// constant.
class LossArguments {
 public:
  // `input` has a vector for each target. This rank has `own_classes` of the classes.
  LossArguments(const char* op, const LossSettings& settings, const at::Tensor& input,
                const c10::SymInt& own_classes, const at::Tensor& target,
                const OptionalTensor& weight, const OptionalTensor& numbers, int64_t shift = 0);

  [[nodiscard]] const c10::SymDimVector& token_shape() const { return token_shape_; }
  [[nodiscard]] const c10::SymInt& tokens() const { return tokens_; }
  [[nodiscard]] int64_t shift() const { return shift_; }
  [[nodiscard]] int64_t class_weight_count() const { return weight_ ? weight_->numel() : 0; }
  [[nodiscard]] c10::SymIntArrayRef loss_shape() const;
  [[nodiscard]] c10::SymDimVector summaries_shape() const;

  [[nodiscard]] losses::Labels read_labels(Call& call) const;
  void check_class_weights(const c10::SymInt& classes) const;
  // Raises for a target or a number on the CPU that is out of range.
  void check_host_values(const losses::Labels& labels) const;

  void check_for_backward(const LossSettings& settings, const LossUpstream& upstream,
                          const LossSummaries& found) const;
  [[nodiscard]] losses::GradientInputs read_for_backward(Call& call, const LossUpstream& upstream,
                                                         const LossSummaries& found) const;

 private:
  const char* op_;
  at::Tensor target_;
  OptionalTensor weight_, numbers_;
  int64_t shift_;
  bool is_sharded_;
  losses::CrossEntropyOptions options_;
  c10::SymInt classes_, tokens_;
  c10::SymDimVector token_shape_;
};

inline constexpr int64_t kGivenNumbers = sizeof(losses::GivenNumbers) / sizeof(float);
inline constexpr int64_t kNormalizerFloats = sizeof(losses::Normalizers) / sizeof(float);

}  // namespace onepass::ops
