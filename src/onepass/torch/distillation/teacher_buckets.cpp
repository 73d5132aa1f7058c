// Completes a stored teacher's top classes to a distribution, for losses.linear_topk_divergence.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

#include <cmath>

#include "onepass/core/scalar_math.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace teacher_buckets_op {

constexpr const char* kName = "losses.linear_topk_divergence";

// Float32 log-probabilities cannot tell a smaller remainder from their own rounding. The student's
// own then stands in, up to this much, since 0 would make a reverse KL infinite.
constexpr double kLeastRemainder = 0x1p-20;
// More than bfloat16's rounding can add. Logits in place of log-probabilities give far more.
constexpr double kMostMass = 1.05;

struct Arguments {
  ONEPASS_FIELDS((Tensor, teacher_logprobs), (Tensor, teacher_indices),
                 (Tensor, student),  // its log-probabilities of the same classes, and of the rest
                 (OptionalTensor, mask), (bool, has_rest));
};

Tensor log_remainder(const Tensor& logprobs, const Tensor& of_student, const OptionalTensor& mask) {
  const Tensor mass = logprobs.to(at::kDouble).exp().sum(-1, true);
  Tensor is_too_much = mass > kMostMass;
  if (mask.has_value()) {
    is_too_much &= mask->unsqueeze(-1) != 0;
  }
  TORCH_CHECK_VALUE(!mass.is_cpu() || !is_too_much.any().item<bool>(), "onepass.", kName,
                    ": teacher_logprobs has probabilities that sum to ",
                    mass.masked_select(is_too_much).max().item<double>(),
                    ", expected log-probabilities, or else renormalize=True");
  const Tensor left = 1 - mass;
  return at::where(left < kLeastRemainder, of_student.clamp_max(std::log(kLeastRemainder)),
                   left.log().to(at::kFloat))
      .masked_fill_(is_too_much, kNaN);
}

Tensor kernel(const Arguments& args) {
  const auto& [given, indices, student, mask, has_rest] = args;
  Argument(kName, "teacher_logprobs", given)
      .is_float()
      .is_on(student.device(), "input")
      .has_shape(given.sym_sizes().equals(indices.sym_sizes()), indices.sym_sizes(),
                 " like teacher_indices");
  const Call call(student.device());
  Tensor buckets = call.result(student.sym_sizes(), at::kFloat).tensor();
  if (call.has_data()) {
    const Tensor logprobs = as_float32(given).masked_fill(indices.to(at::kLong) == -1, -kInfinity);
    const Tensor of_student = student.slice(-1, -1);
    at::cat_out(buckets,
                {logprobs, has_rest ? log_remainder(logprobs, of_student, mask) : of_student}, -1);
  }
  return buckets;
}

constexpr Operator<kernel> kBuckets("teacher_buckets");

Tensor autograd_kernel(const Arguments& args) {
  Argument(kName, "teacher_logprobs", args.teacher_logprobs).needs_no_gradient();
  return kBuckets.below_autograd(args);
}

TORCH_LIBRARY_FRAGMENT(onepass, library) { kBuckets.define<autograd_kernel>(library); }

}  // namespace teacher_buckets_op
}  // namespace
}  // namespace onepass::ops
