// The arguments that all the losses share, and their checks.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/numbers.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

// A schema has no structs. So these end every loss's arguments, and its kernel takes them as a
// pack and makes a LossSettings of it.
#define ONEPASS_LOSS_SCHEMA                                                                \
  "int ignore_index, str reduction, float label_smoothing, float z_loss, float? softcap, " \
  "float logit_scale, float temperature, bool logprobs, bool detailed, "                   \
  "bool learns_numbers, str group, int first_class, int classes"
#define ONEPASS_LOSS_TYPES                                                                       \
  int64_t, std::string, double, double, std::optional<double>, double, double, bool, bool, bool, \
      std::string, int64_t, int64_t

namespace onepass::ops {

struct LossSettings {
  using Tuple = std::tuple<ONEPASS_LOSS_TYPES>;

  int64_t ignore_index = -100;
  std::string reduction = "mean";
  double label_smoothing = 0;
  double z_loss = 0;
  std::optional<double> softcap = std::nullopt;
  double logit_scale = 1;
  double temperature = 1;
  bool logprobs = false;
  bool detailed = false;        // entropies beside log-probabilities, or statistics beside a loss
  bool learns_numbers = false;  // the `numbers` tensor gets a gradient
  // The name of the process group whose ranks share the classes, if they are shared.
  std::string group = {};  // NOLINT(readability-redundant-member-init): or GCC warns
  int64_t first_class = 0;
  int64_t classes = 0;  // of all shards, or 0 for the ranks to find out

  static LossSettings of(const TokenLossOptions& options);
  static LossSettings of(const LogprobOptions& options);
  static LossSettings from(const c10::IValue& saved);  // of as_tuple()

  [[nodiscard]] Tuple as_tuple() const {
    return {ignore_index, reduction, label_smoothing, z_loss, softcap,     logit_scale, temperature,
            logprobs,     detailed,  learns_numbers,  group,  first_class, classes};
  }
  // Calls `function(leading..., each setting...)`.
  template <typename Function, typename... Leading>
  auto pass_to(const Function& function, const Leading&... leading) const {  // NOLINT: may be void
    return std::apply([&](const auto&... settings) { return function(leading..., settings...); },
                      as_tuple());
  }

  [[nodiscard]] bool is_sharded() const { return !group.empty(); }
  [[nodiscard]] bool lacks_layout() const { return is_sharded() && classes == 0; }
  // From ShardExchange::layout.
  [[nodiscard]] LossSettings with_layout(const at::Tensor& layout) const;
  [[nodiscard]] bool has_entropies() const { return detailed && logprobs; }
  [[nodiscard]] bool has_statistics() const { return detailed && !logprobs; }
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
  [[nodiscard]] losses::Upstream read_upstream(Call& call, const at::Tensor& grad_loss,
                                               const OptionalTensor& grad_entropy) const;
  void check_for_backward(const LossSettings& settings, const at::Tensor& grad_loss,
                          const OptionalTensor& grad_entropy) const;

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

// Both upstream gradients of a loss, when autograd has left either undefined.
struct UpstreamTensors {
  at::Tensor loss;
  OptionalTensor entropy;

  UpstreamTensors(at::Tensor grad_loss, const at::Tensor& grad_entropy,
                  const LossSettings& settings);
};

}  // namespace onepass::ops
