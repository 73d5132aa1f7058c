#include "cpu_kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <tuple>
#include <vector>

#include "onepass/isp/apply.h"
#include "onepass/isp/pixel_math.h"
#include "onepass/losses/cross_entropy.h"
#include "onepass/losses/matrices.h"
#include "onepass/multi_tensor/kernels.h"

namespace onepass {
namespace {

// The scalar form of the math is the one that a GPU thread runs.
TEST_P(CpuKernels, TheCameraAgreesWithItsScalarMath) {
  constexpr int64_t kHeight = 101;
  constexpr int64_t kWidth = 97;
  constexpr int64_t kSize = kHeight * kWidth * 3;
  const Buffer rgb(dtype(), kSize, 0.2F, 0.6F);
  const Buffer upstream(dtype(), kSize, 0.5F, 1);
  const Buffer out(dtype(), kSize, 8, 9);
  const Buffer grad_rgb(dtype(), kSize, 8, 9);
  const Buffer parameters(DType::kFloat32, 36, -0.4F, 0.1F);
  const auto image = [](const Buffer& buffer) {
    return isp::ImageView{buffer.read(), {1, kHeight, kWidth, 3}, {0, kWidth * 3, 3, 1}};
  };
  const auto tables = []<typename Float>(Float* values) {
    return isp::Tables<Float>{values, values + 1, values + 16, values + 24};
  };
  const isp::ApplyInputs inputs{
      image(rgb), {}, kWidth, kHeight, tables(parameters.read().as<float>()), {1, 0}, {1, 0}};
  std::array<float, 36> grads{};
  isp::apply_forward(context(), inputs, out.write().data);
  isp::apply_backward(context(), inputs, image(upstream),
                      {grad_rgb.write().data, tables(grads.data())});

  isp::ImageConstants constants{isp::frame_constants(inputs.tables, 0), {}};
  for (int c = 0; c < 3; ++c) {
    constants.channels[c] = isp::channel_constants(inputs.tables, 0, c);
  }
  using Pipeline = isp::Pipeline<true, true>;
  isp::GradientSums<double> wide_sums{};
  for (int64_t pixel = 0; pixel < kHeight * kWidth; ++pixel) {
    const auto of = [&](const Buffer& buffer) {
      return isp::Rgb<float>{buffer[3 * pixel], buffer[3 * pixel + 1], buffer[3 * pixel + 2]};
    };
    const auto [row, column] = Divider(kWidth).divide(pixel);
    const auto at = isp::SensorMapping(inputs)(static_cast<float>(column) + 0.5F,
                                               static_cast<float>(row) + 0.5F);
    const auto value = Pipeline::forward(constants, of(rgb), at);
    const auto grad = Pipeline::backward(constants, of(rgb), at, of(upstream), wide_sums);
    for (int c = 0; c < 3; ++c) {
      ASSERT_NEAR(of(out)[c], value[c], tolerance(value[c])) << pixel;
      ASSERT_NEAR(of(grad_rgb)[c], grad[c], tolerance(grad[c])) << pixel;
    }
  }
  isp::GradientSums<float> sums{};
  std::ranges::copy(wide_sums, sums.begin());
  isp::include_gain(isp::ImageRows(inputs, 0), constants, sums);
  std::array<float, 36> expected{};
  for (int parameter = 0; parameter < isp::kFrameParameters; ++parameter) {
    isp::add_frame_gradient(inputs.tables, 0, sums.data(), parameter, tables(expected.data()));
  }
  for (int parameter = 0; parameter < isp::kCameraParameters; ++parameter) {
    isp::add_camera_gradient(inputs.tables, 0, &sums[isp::slot::kFrameCount], parameter,
                             tables(expected.data()));
  }
  for (size_t index = 0; index < grads.size(); ++index) {
    EXPECT_NEAR(grads[index], expected[index], 1e-4 * std::abs(expected[index]) + 1e-3) << index;
  }
}

TEST_P(CpuKernels, CrossEntropyAgreesWithDoubles) {
  constexpr int64_t kClasses = 40003;
  constexpr double kCap = 12;
  const Buffer logits(dtype(), 2 * kClasses, -15, 15);
  const Buffer grad(dtype(), 2 * kClasses, 8, 9);
  const std::array<int64_t, 2> targets{-100, kClasses - 2};
  RowOffsets offsets;
  ASSERT_TRUE(offsets.add_outer(2, kClasses));
  const losses::CrossEntropyInputs inputs{{logits.read(), 2, kClasses, offsets},
                                          {2, kClasses, {targets.data()}, {.softcap = kCap}}};
  float loss = 0;
  const float upstream = 1000;
  std::array<losses::RowSummary, 2> summaries{};
  losses::Normalizers normalizers{};
  losses::cross_entropy_forward(context(), inputs, {&loss, summaries.data(), &normalizers});
  losses::cross_entropy_backward(context(), inputs,
                                 {summaries.data(), &normalizers, {{{&upstream}}}},
                                 {grad.write(), 2, kClasses, offsets});

  const auto squashed = [&](int64_t index) { return std::tanh(logits[kClasses + index] / kCap); };
  double total = 0;
  for (int64_t index = 0; index < kClasses; ++index) {
    total += std::exp(kCap * squashed(index));
  }
  EXPECT_NEAR(loss, std::log(total) - kCap * squashed(targets[1]), 1e-5);
  for (int64_t index = 0; index < kClasses; ++index) {
    const double error = std::exp(kCap * squashed(index)) / total - (index == targets[1] ? 1 : 0);
    const double expected = upstream * error * (1 - squashed(index) * squashed(index));
    ASSERT_EQ(grad[index], 0);
    ASSERT_NEAR(grad[kClasses + index], expected, tolerance(expected)) << index;
  }
}

TEST_P(CpuKernels, OnePassFindsTheEntropyAndTheLeaderAndLeavesTheGradient) {
  constexpr int64_t kClasses = 40003;
  const Buffer original(dtype(), kClasses, -6, 6);
  Buffer logits(dtype(), kClasses, -6, 6);
  const int64_t target = 33001;
  logits.set(target, 7);
  const losses::CrossEntropyInputs inputs{{logits.read(), 1, kClasses, {}},
                                          {1, kClasses, {&target}, {.is_detailed = true}}};
  const losses::Normalizers normalizers{1000, 0};
  losses::RowSummary summary{};
  float loss = 0;
  losses::TokenCounts counts{};
  losses::LossDetails details{};
  losses::summarize_with_gradient(context(), inputs, &normalizers, &summary,
                                  {logits.write(), 1, kClasses, {}});
  losses::finish_loss(context(), inputs.labels,
                      {&loss, &summary, nullptr, nullptr, &counts, &details});

  double total = 0;
  double moment = 0;
  for (int64_t index = 0; index < kClasses; ++index) {
    const double logit = index == target ? 7 : original[index];
    total += std::exp(logit);
    moment += std::exp(logit) * logit;
  }
  EXPECT_NEAR(loss, std::log(total) - 7, 1e-5);
  EXPECT_NEAR(details.entropy, std::log(total) - moment / total, 1e-5);
  EXPECT_EQ(counts.correct, 1);
  const double expected = 1000 * (std::exp(7) / total - 1);
  EXPECT_NEAR(logits[target], expected, tolerance(expected));
}

TEST_P(CpuKernels, RowsAreGatheredScaledAndRounded) {
  constexpr int64_t kColumns = 131;
  const Buffer source(DType::kFloat32, 2 * kColumns, -3, 3);
  const Buffer copy(dtype(), 2 * kColumns, 8, 9);
  const std::array<int64_t, 2> rows{1, -1};
  const float scale = 0.3F;
  RowOffsets offsets;
  ASSERT_TRUE(offsets.add_outer(2, kColumns));
  losses::copy_rows(context(), {{source.read(), 2, kColumns, offsets},
                                {copy.write(), 2, kColumns, offsets},
                                2,
                                rows.data(),
                                nullptr,
                                &scale});
  for (int64_t index = 0; index < kColumns; ++index) {
    const double expected = scale * source[kColumns + index];
    ASSERT_NEAR(copy[index], expected, tolerance(expected)) << index;
    ASSERT_EQ(copy[kColumns + index], 0) << index;
  }
}

TEST_P(CpuKernels, NormAndScaleAgreeWithDoublesAndFlagNaN) {
  constexpr int64_t kSize = 70001;
  const Buffer original(dtype(), kSize, -3, 3);
  Buffer values(dtype(), kSize, -3, 3);
  float total = 0;
  float each = 0;
  int32_t flag = 0;
  multi_tensor::l2_norm(context(), std::array{values.read()}, {&total, &each}, {&flag, false});
  multi_tensor::scale(context(), std::array{values.write()}, {0.3F}, {&flag, false});
  double squares = 0;
  for (int64_t index = 0; index < kSize; ++index) {
    squares += std::pow(original[index], 2);
    ASSERT_NEAR(values[index], original[index] * 0.3, tolerance(original[index] * 0.3));
  }
  EXPECT_NEAR(total, std::sqrt(squares), 1e-6 * total);
  EXPECT_EQ(each, total);
  EXPECT_EQ(flag, 0);

  values.set(17, kNaN);
  multi_tensor::scale(context(), std::array{values.write()}, {0.3F}, {&flag, false});
  EXPECT_EQ(flag, 1);
  EXPECT_TRUE(std::isnan(values[17]));
}

std::vector<CpuIsa> available_isas() {
  std::vector isas{CpuIsa::kBaseline, CpuIsa::kAvx2, CpuIsa::kAvx512};
  std::erase_if(isas, [](CpuIsa isa) { return isa > best_cpu_isa(); });
  return isas;
}

std::string variant_name(const testing::TestParamInfo<CpuKernels::ParamType>& info) {
  constexpr std::array kDTypes{"_float32", "_bfloat16", "_float16"};
  return std::string(name_of(std::get<0>(info.param))) +
         kDTypes[static_cast<size_t>(std::get<1>(info.param))];
}

INSTANTIATE_TEST_SUITE_P(, CpuKernels,
                         testing::Combine(testing::ValuesIn(available_isas()),
                                          testing::Values(DType::kFloat32, DType::kBFloat16,
                                                          DType::kFloat16)),
                         variant_name);

}  // namespace
}  // namespace onepass
