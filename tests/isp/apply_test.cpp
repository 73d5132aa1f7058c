#include "onepass/isp/apply.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu_kernels.h"
#include "onepass/isp/pixel_math.h"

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

}  // namespace
}  // namespace onepass
