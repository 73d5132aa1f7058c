// The photometric loss and Adam on each instruction set, against their formulas in double.
#include <array>
#include <cmath>
#include <vector>

#include "cpu_kernels.h"
#include "onepass/isp/photometric.h"
#include "onepass/multi_tensor/kernels.h"

namespace onepass {
namespace {

// Two tiles across, the second of them narrower than a register.
constexpr int64_t kHeight = 13;
constexpr int64_t kWidth = 130;
constexpr int64_t kSize = kHeight * kWidth * 3;

double similarity_at(const std::vector<double>& pred, const Buffer& target, int64_t corner) {
  std::array<double, 6> sums{};
  for (int64_t down = 0; down < 11; ++down) {
    for (int64_t across = 0; across < 11; ++across) {
      const int64_t index = corner + 3 * (down * kWidth + across);
      const double weight = std::exp(-(std::pow(down - 5, 2) + std::pow(across - 5, 2)) / 4.5);
      const double x = pred[index];
      const double y = target[index];
      const std::array terms{1.0, x, y, x * x, y * y, x * y};
      for (size_t term = 0; term < sums.size(); ++term) {
        sums[term] += weight * terms[term];
      }
    }
  }
  const auto mean = [&](size_t term) { return sums[term] / sums[0]; };
  const double product = mean(1) * mean(2);
  const double squares = mean(1) * mean(1) + mean(2) * mean(2);
  return (2 * product + 1e-4) * (2 * (mean(5) - product) + 9e-4) /
         ((squares + 1e-4) * (mean(3) + mean(4) - squares + 9e-4));
}

double loss_of(const std::vector<double>& pred, const Buffer& target) {
  double loss = 0;
  for (int64_t index = 0; index < kSize; ++index) {
    loss += 0.25 * std::abs(pred[index] - target[index]) / kSize;
    if (index / (3 * kWidth) < kHeight - 10 && index / 3 % kWidth < kWidth - 10) {
      loss +=
          0.75 * (1 - similarity_at(pred, target, index)) / (3 * (kHeight - 10) * (kWidth - 10));
    }
  }
  return loss;
}

TEST_P(CpuKernels, ThePhotometricLossHasItsFormulasValueAndSlopes) {
  const Buffer pred(dtype(), kSize, 0.1F, 0.9F);
  const Buffer target(dtype(), kSize, 0.0F, 1.0F);
  const auto image = [](const Buffer& buffer) {
    return isp::ImageView{buffer.read(), {1, kHeight, kWidth, 3}, {0, kWidth * 3, 3, 1}};
  };
  float loss = 0;
  std::vector<float> gradient(kSize);
  isp::photometric_forward(
      context(), {1, kHeight, kWidth, image(pred), image(target), {}, false, {0.25F, 0.75F, 0}}, {},
      {&loss, nullptr, gradient.data()});
  const Buffer scaled(dtype(), kSize, 8, 9);
  const float upstream = 1000;
  isp::photometric_backward(context(), gradient.data(), &upstream, scaled.write());

  std::vector<double> exact(kSize);
  for (int64_t index = 0; index < kSize; ++index) {
    exact[index] = pred[index];
  }
  const double expected = loss_of(exact, target);
  EXPECT_NEAR(loss, expected, 1e-6);
  for (const int64_t pixel : {int64_t{0}, 6 * kWidth + 60, 5 * kWidth + 127, 7 * kWidth + 128}) {
    std::vector<double> moved = exact;
    const int64_t index = 3 * pixel + pixel % 3;
    moved[index] += 1e-7;
    const double slope = upstream * (loss_of(moved, target) - expected) / 1e-7;
    EXPECT_NEAR(scaled[index], slope, tolerance(slope) + 1e-4) << pixel;
  }
}

TEST_P(CpuKernels, AdamTakesItsThirdStep) {
  constexpr int64_t kLength = 9001;
  const Buffer gradient(dtype(), kLength, -1, 3);
  const auto state = [&] {
    return std::array{Buffer(dtype(), kLength, 2, 4), Buffer(dtype(), kLength, -1, 1),
                      Buffer(dtype(), kLength, 0.5F, 2)};
  };
  const auto before = state();
  const auto after = state();
  float steps = 2;
  const std::array<FlatView<void>, 4> written{after[0].write(), after[1].write(), after[2].write(),
                                              FlatView<void>{{&steps}, 1}};
  const auto read = gradient.read();
  const auto list = [&](size_t index) { return std::span(written).subspan(index, 1); };
  multi_tensor::adam(context(), {list(0), {&read, 1}, list(1), list(2), list(3)},
                     {{0.5F}, 0.8, 0.9, 0.01});
  EXPECT_EQ(steps, 3);
  for (int64_t index = 0; index < kLength; ++index) {
    const double mean = 0.8 * before[1][index] + 0.2 * gradient[index];
    const double square = 0.9 * before[2][index] + 0.1 * gradient[index] * gradient[index];
    const double value = before[0][index] - 0.5 * mean / 0.488 / (std::sqrt(square / 0.271) + 0.01);
    ASSERT_NEAR(after[0][index], value, tolerance(value)) << index;
    ASSERT_NEAR(after[1][index], mean, tolerance(mean)) << index;
    ASSERT_NEAR(after[2][index], square, tolerance(square)) << index;
  }
}

}  // namespace
}  // namespace onepass
