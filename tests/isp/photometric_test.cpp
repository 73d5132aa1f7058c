// The photometric loss on each instruction set, against its formula in double.
#include "onepass/isp/photometric.h"

#include <array>
#include <cmath>
#include <vector>

#include "cpu_kernels.h"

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

}  // namespace
}  // namespace onepass
