// The C++ entry points, with gradients and no Python.
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "onepass/isp/controller.h"
#include "onepass/torch/ops.h"

namespace onepass::ops {
namespace {

TEST(Libtorch, TheCameraHasGradients) {
  const at::Tensor rgb = at::full({4, 5, 3}, 0.25).requires_grad_();
  const at::Tensor exposure = at::full({2}, 1.0).requires_grad_();
  const auto apply = [&](const RowIndex& frame) {
    return isp_apply(rgb, exposure, at::zeros({1, 3, 5}), at::zeros({2, 8}), at::zeros({1, 3, 4}),
                     {.frame_idx = frame, .resolution = {{5, 4}}});
  };
  const at::Tensor out = apply(1);
  out.sum().backward();
  EXPECT_TRUE(out.allclose(rgb.mul(2)));
  EXPECT_TRUE(out.equal(apply(at::full({}, 1, at::kLong))));
  EXPECT_TRUE(rgb.grad().allclose(at::full({1}, 2.0)));
  EXPECT_EQ(exposure.grad()[0].item<float>(), 0);
  EXPECT_NEAR(exposure.grad()[1].item<float>(), 30 * std::log(2), 1e-3);
  EXPECT_THROW(apply(2), c10::IndexError);
}

TEST(Libtorch, ThePhotoIsInverted) {
  const at::Tensor photo = at::full({4, 5, 3}, 0.5).requires_grad_();
  const at::Tensor radiance = isp_invert(photo, at::full({1}, 1.0), at::zeros({1, 3, 5}),
                                         at::zeros({1, 8}), at::zeros({1, 3, 4}), {.frame_idx = 0});
  radiance.sum().backward();
  EXPECT_TRUE(radiance.allclose(photo.div(2)));
  EXPECT_TRUE(photo.grad().allclose(at::full({1}, 0.5)));
}

TEST(Libtorch, TheRegularizerHasGradients) {
  const at::Tensor exposure = at::full({2}, 1.0).requires_grad_();
  const at::Tensor loss = isp_regularizer(exposure, at::zeros({1, 3, 5}), at::zeros({2, 8}),
                                          at::zeros({1, 3, 4}), {.exposure_mean = 2});
  loss.backward();
  EXPECT_FLOAT_EQ(loss.item<float>(), 1.9F);
  EXPECT_FLOAT_EQ(exposure.grad()[1].item<float>(), 1);
}

TEST(Libtorch, ThePhotometricLossHasGradients) {
  const at::Tensor pred = at::full({11, 12, 3}, 0.5).requires_grad_();
  const at::Tensor white = at::full({11, 12, 3}, 255, at::kByte);
  EXPECT_NEAR(isp_ssim(pred, white).item<float>(), 1.0001 / 1.2501, 1e-4);
  const at::Tensor loss = isp_photometric_loss(pred, white, {.ssim_weight = 0});
  loss.backward();
  EXPECT_FLOAT_EQ(loss.item<float>(), 0.5F);
  EXPECT_TRUE(pred.grad().allclose(at::full({1}, -1.0 / 396)));
}

TEST(Libtorch, TheCameraLossHasGradients) {
  const at::Tensor exposure = at::full({1}, 1.0).requires_grad_();
  const CameraLoss result =
      isp_camera_loss(at::full({4, 5, 3}, 0.25), at::zeros({4, 5, 3}), exposure,
                      at::zeros({1, 3, 5}), at::zeros({1, 8}), at::zeros({1, 3, 4}),
                      {.camera = {.frame_idx = 0}, .photometric = {0, {.padding = "same"}}});
  result.loss.backward();
  EXPECT_TRUE(result.image.allclose(at::full({1}, 0.5)));
  EXPECT_FLOAT_EQ(result.regularization.item<float>(), 0.95F);
  EXPECT_NEAR(result.loss.item<float>(), 1.45, 1e-5);
  EXPECT_NEAR(exposure.grad().item<float>(), 1 + 0.5 * std::log(2), 1e-5);
}

TEST(Libtorch, TheControllerHasGradients) {
  // Every layer takes the mean of its inputs, so a flat image's value comes out at the end.
  std::vector<at::Tensor> parameters;
  for (int index = 0; index < isp::layer::kCount; ++index) {
    std::vector<int64_t> shape{isp::layer::outputs(index), isp::layer::inputs(index)};
    shape.resize(index < isp::layer::kTrunk ? 4 : 2, 1);
    parameters.push_back(at::full(shape, 1.0 / isp::layer::inputs(index)).requires_grad_());
    parameters.push_back(at::zeros({shape[0]}).requires_grad_());
  }
  const ControllerPrediction prediction =
      isp_controller(at::full({9, 9, 3}, 0.5), parameters, {.exposure_prior = at::full({1}, 0.5)});
  prediction.exposure.sum().backward();
  EXPECT_NEAR(prediction.exposure.item<float>(), 0.5, 1e-6);
  EXPECT_NEAR(parameters[1].grad().sum().item<float>(), 1600.0 / 1601, 1e-6);
}

TEST(Libtorch, CrossEntropyHasGradients) {
  const at::Tensor logits = at::zeros({2, 10}).requires_grad_();
  const at::Tensor loss =
      cross_entropy(logits, at::full({2}, 3, at::kLong), {.loss = {.reduction = "sum"}});
  loss.backward();
  EXPECT_NEAR(loss.item<float>(), 2 * std::log(10), 1e-6);
  EXPECT_NEAR(logits.grad()[1][3].item<float>(), -0.9, 1e-6);
}

TEST(Libtorch, TheLinearLossHasGradientsAndStatistics) {
  const at::Tensor head = at::zeros({10, 4}).requires_grad_();
  const LinearLoss result =
      linear_cross_entropy(at::full({1, 3, 4}, 2.0), head, at::zeros({1, 3}, at::kLong),
                           {.head = {.shift = 1}, .normalizer = 4.0, .return_stats = true});
  result.loss.backward();
  EXPECT_NEAR(result.loss.item<float>(), std::log(10) / 2, 1e-6);
  EXPECT_NEAR(head.grad()[0][1].item<float>(), -0.9, 1e-6);
  EXPECT_EQ(result.tokens.item<int64_t>(), 2);
  EXPECT_EQ(result.correct.item<int64_t>(), 2);
  EXPECT_NEAR(result.entropy.item<float>(), std::log(10), 1e-6);
}

TEST(Libtorch, LogprobsComeFromLogitsOrAHead) {
  const at::Tensor head = at::zeros({2, 1});
  head[1].fill_(2 * std::log(3));
  const at::Tensor target = at::full({1}, 1, at::kLong);
  const LogprobOptions options{.temperature = 2, .return_entropy = true};
  for (const TokenLogprobs& result :
       {token_logprobs(head.t(), target, options),
        linear_token_logprobs(at::full({1, 1}, 1.0), head, target, {.logprob = options})}) {
    EXPECT_NEAR(result.logprobs.item<float>(), std::log(0.75), 1e-6);
    EXPECT_NEAR(result.entropy.item<float>(), -0.75 * std::log(0.75) - 0.25 * std::log(0.25), 1e-6);
  }
}

TEST(Libtorch, ListsAreMeasuredAndScaled) {
  const at::Tensor three = at::full({1}, 3.0).requires_grad_();
  const at::Tensor four = at::full({4}, 2.0, at::kBFloat16);
  const Norms norms = l2_norm({three, four});
  norms.total.backward();
  EXPECT_EQ(norms.total.item<float>(), 5);
  EXPECT_EQ(norms.per_tensor[1].item<float>(), 4);
  EXPECT_FLOAT_EQ(three.grad().item<float>(), 0.6F);

  scale_({four}, 2.0);
  scale_({four}, norms.total.detach());
  EXPECT_EQ(four[3].item<float>(), 20);
}

}  // namespace
}  // namespace onepass::ops
