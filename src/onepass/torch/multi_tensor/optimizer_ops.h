// The operators behind onepass.optim, for its binding. They are not part of the public C++ API.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace onepass::ops {

// The 2-norm or the max norm of all the elements, in float32 and with no gradient.
at::Tensor total_norm(at::TensorList tensors, bool is_max);

struct AdamTensors {
  std::vector<at::Tensor> params, grads, steps, exp_avgs, exp_avg_sqs;
  std::vector<at::Tensor> max_exp_avg_sqs;  // none without AMSGrad
  std::vector<at::Tensor> master_weights;   // or none; with them, the moments are float32
};

struct AdamOptions {
  double lr;
  std::optional<at::Tensor> device_lr;  // multiplies lr
  double beta1, beta2, eps, weight_decay;
  bool decoupled_weight_decay, maximize;
  std::optional<int64_t> rounding_seed;  // turns stochastic rounding on
  std::optional<at::Tensor> grad_norm;   // which the next two need
  std::optional<double> max_grad_norm;
  bool skip_nonfinite;
  std::optional<at::Tensor> grad_scale, found_inf;  // a GradScaler's
  std::optional<at::Tensor> skipped_steps;          // an int64 count, which a skipped step advances
};

// Raises for tensors that adam_ would refuse, other than for overlapping.
void check_adam(const AdamTensors& tensors, bool rounds_at_random);

void adam_(const AdamTensors& tensors, const AdamOptions& options);

}  // namespace onepass::ops
