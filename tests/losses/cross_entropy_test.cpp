#include "onepass/losses/cross_entropy.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "cpu_kernels.h"
#include "onepass/losses/matrices.h"

namespace onepass {
namespace {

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

}  // namespace
}  // namespace onepass
