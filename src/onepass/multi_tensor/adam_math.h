// Adam's update, as in torch. `V` is float on a GPU and Lanes on a CPU.
#pragma once

#include <cmath>
#include <cstdint>

#include "onepass/core/scalar_math.h"
#include "onepass/multi_tensor/kernels.h"
#include "onepass/multi_tensor/tensor_table.h"

namespace onepass::multi_tensor {

using AdamTable = TensorTable<5>;

template <typename Body>
void for_each_adam_table(const AdamLists& lists, const Body& body) {
  for_each_table(body, lists.parameters, lists.gradients, lists.means, lists.mean_squares,
                 lists.steps);
}

ONEPASS_INLINE float& steps_of(const AdamTable& table, int64_t tensor) {
  return *static_cast<float*>(table.data.back()[tensor]);
}

struct AdamChunk {
  FlatView<void> parameter, gradient, mean, mean_square;

  ONEPASS_INLINE AdamChunk(const AdamTable& table, Segment chunk)
      : parameter(table.part(0, chunk)),
        gradient(table.part(1, chunk)),
        mean(table.part(2, chunk)),
        mean_square(table.part(3, chunk)) {}
};

// In float32 a beta of 0.999 is too near 1 to give its complement or its powers well.
struct Decay {
  float complement, logarithm;

  explicit Decay(double beta)
      : complement(static_cast<float>(1 - beta)), logarithm(static_cast<float>(std::log(beta))) {}

  [[nodiscard]] ONEPASS_INLINE float bias_correction(float steps) const {
    return -expm1f(steps * logarithm);
  }

  template <typename V>
  ONEPASS_INLINE V operator()(const V& average, const V& value) const {
    return average + (value - average) * complement;
  }
};

struct AdamRule {
  Factor rate;
  Decay of_mean, of_square;
  float epsilon;

  explicit AdamRule(const AdamSettings& settings)
      : rate(settings.rate),
        of_mean(settings.beta1),
        of_square(settings.beta2),
        epsilon(static_cast<float>(settings.epsilon)) {}
};

template <typename V>
struct AdamValues {
  V parameter, mean, mean_square;
};

// For one tensor, whose `steps` count this one.
class AdamUpdate {
 public:
  ONEPASS_INLINE AdamUpdate(const AdamRule& rule, float steps)
      : rule_(rule),
        step_size_(rule.rate.value() / rule.of_mean.bias_correction(steps)),
        unbias_root_(1 / sqrtf(rule.of_square.bias_correction(steps))) {}

  template <typename V>
  ONEPASS_INLINE AdamValues<V> operator()(const AdamValues<V>& old, const V& gradient) const {
    const V mean = rule_.of_mean(old.mean, gradient);
    const V mean_square = rule_.of_square(old.mean_square, gradient * gradient);
    const V size = square_root(mean_square) * unbias_root_ + rule_.epsilon;
    return {old.parameter - step_size_ * (mean / size), mean, mean_square};
  }

 private:
  AdamRule rule_;
  float step_size_, unbias_root_;
};

}  // namespace onepass::multi_tensor
