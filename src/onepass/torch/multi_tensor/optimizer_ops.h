// The operators behind onepass.optim, for its binding. They are not part of the public C++ API.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "onepass/torch/fields.h"

namespace onepass::ops {

// The 2-norm or the max norm of all the elements, in float32 and with no gradient.
Tensor total_norm(TensorList tensors, bool is_max);

// The operator borrows the lists that its binding owns.
template <typename List>
struct AdamLists {
  ONEPASS_FIELDS((Written<List>, params), (List, grads), (Written<List>, steps),
                 (Written<List>, exp_avgs), (Written<List>, exp_avg_sqs),
                 (Written<List>, max_exp_avg_sqs),  // none without AMSGrad
                 (Written<List>, master_weights),   // or none; with them, the moments are float32
                 (Written<List>, low_bytes),  // or none; they give bfloat16 parameters 24 bits
                 // Or none. With them, the moments are 8-bit codes.
                 (Written<List>, exp_avg_scales), (Written<List>, exp_avg_sq_scales),
                 (Written<List>, max_exp_avg_sq_scales));
};
using AdamTensors = AdamLists<std::vector<Tensor>>;

// `device_lr` multiplies `lr`.
struct AdamOptions {
  ONEPASS_FIELDS((double, lr), (OptionalTensor, device_lr), (double, beta1), (double, beta2),
                 (double, eps), (double, weight_decay, 0), (bool, decoupled_weight_decay, false),
                 (bool, maximize, false),
                 // Codes and low bytes are rounded at random even without this.
                 (bool, rounds_at_random, false), (int64_t, seed, 0),
                 // Clipping and skipping need the norm.
                 (OptionalTensor, grad_norm, std::nullopt),
                 (std::optional<double>, max_grad_norm, std::nullopt),
                 (bool, skip_nonfinite, false),
                 // A GradScaler's.
                 (OptionalTensor, grad_scale, std::nullopt),
                 (OptionalTensor, found_inf, std::nullopt),
                 // An int64 count, which a skipped step advances.
                 (Written<OptionalTensor>, skipped_steps, std::nullopt));
};

// Raises for tensors that adam_ would refuse, other than for overlapping.
void check_adam(const AdamTensors& tensors, bool rounds_at_random);

void adam_(const AdamTensors& tensors, const AdamOptions& options);

}  // namespace onepass::ops
