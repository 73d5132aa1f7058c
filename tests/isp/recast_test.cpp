#include "onepass/isp/recast.h"

#include <numeric>

#include "cpu_kernels.h"
#include "onepass/calibration/look.h"

namespace onepass {
namespace {

using calibration::Look;

constexpr int64_t kWidth = 341;  // more than a block, and no multiple of any register
constexpr int64_t kHeight = 7;
constexpr int64_t kValues = 3 * kWidth * kHeight;

Look source_look() {
  Look look;
  look.camera.vignetting = {
      {{0.02F, 0, -1, 0.3F, 0}, {0, 0, -0.9F, 0, 0}, {0, 0.01F, -0.8F, 0, 0}}};
  look.camera.crf = {{{0.5F, 0.4F, -0.9F, 0}, {0.4F, 0.4F, -0.8F, 0.1F}, {0.5F, 0, -0.9F, -0.2F}}};
  look.frame.exposure = 0.6F;
  look.frame.color = {0.2F, 0, 0, -0.3F, 0.1F, 0, 2, -1};
  return look;
}

Look target_look() {
  Look look;
  look.camera.crf.fill(calibration::plain_response(0.45F));
  look.frame.exposure = -0.2F;
  look.frame.color = {0, 0.1F, 0, 0, 0, 0, -1, 1};
  return look;
}

std::vector<float> photo_of(const CpuContext& context, const Buffer& light, const Look& look) {
  const isp::RowChoice only_row{.rows = 1, .shared = 0};
  std::vector<float> photo(kValues);
  isp::apply_forward(context,
                     {{{light.read().data}, {1, kHeight, kWidth, 3}, {0, 3 * kWidth, 3, 1}},
                      {},
                      kWidth,
                      kHeight,
                      look.tables(),
                      only_row,
                      only_row},
                     photo.data());
  return photo;
}

template <typename T>
void recast(const CpuContext& context, std::vector<T>& photo, bool has_limits) {
  isp::recast(context, {source_look().tables(), target_look().tables(), has_limits},
              isp::Raster<T>{photo.data(), kWidth, kHeight});
}

TEST_P(CpuKernels, RecastGivesWhatTheOtherCameraTakes) {
  const Buffer light(DType::kFloat32, kValues, 0.05F, 0.4F);
  std::vector<float> photo = photo_of(context(), light, source_look());
  photo[0] = INFINITY;
  const float beside_infinity = photo[1];
  recast(context(), photo, false);
  const std::vector<float> expected = photo_of(context(), light, target_look());
  EXPECT_EQ(photo[0], INFINITY);
  EXPECT_EQ(photo[1], beside_infinity);
  for (int64_t index = 3; index < kValues; ++index) {
    ASSERT_NEAR(photo[index], expected[index], 1e-4) << index;
  }
}

TEST_P(CpuKernels, RecastRoundsWholeNumbersAsFloatsWouldAndKeepsWhite) {
  const Buffer values(DType::kFloat32, kValues, 0, 255.99F);
  std::vector<uint8_t> bytes(kValues);
  std::vector<uint16_t> words(kValues);
  std::vector<float> floats(kValues);
  for (int64_t index = 0; index < kValues; ++index) {
    bytes[index] = index < 3 ? 255 : static_cast<uint8_t>(values[index]);
    words[index] = 257 * bytes[index];
    floats[index] = static_cast<float>(bytes[index]) / 255;
  }
  recast(context(), bytes, true);
  recast(context(), words, true);
  recast(context(), floats, true);
  for (int64_t index = 0; index < kValues; ++index) {
    const double expected = index < 3 ? 1 : std::clamp(floats[index], 0.0F, 1.0F);
    ASSERT_NEAR(bytes[index], 255 * expected, 0.65) << index;
    ASSERT_NEAR(words[index], 65535 * expected, expected < 0.01 ? 16 : 1) << index;
  }
}

TEST_P(CpuKernels, RecastOfBytesWithOneVignettingGivesWhatTheOtherCameraTakes) {
  Look source = source_look();
  source.camera.vignetting.fill(source.camera.vignetting[0]);
  const Buffer light(DType::kFloat32, kValues, 0.05F, 0.4F);
  const std::vector<float> photo = photo_of(context(), light, source);
  std::vector<uint8_t> bytes(kValues);
  std::ranges::transform(photo, bytes.begin(),
                         [](float value) { return std::lround(255 * value); });
  isp::recast(context(), {source.tables(), target_look().tables(), true},
              isp::Raster<uint8_t>{bytes.data(), kWidth, kHeight});
  const std::vector<float> expected = photo_of(context(), light, target_look());
  for (int64_t index = 0; index < kValues; ++index) {
    ASSERT_NEAR(bytes[index], 255 * expected[index], 1.5) << index;  // it is rounded twice
  }
}

// Bytes skip the limits in blocks that seem not to need them, and floats never do.
TEST_P(CpuKernels, RecastOfBytesSkipsNoLimit) {
  for (const float stops : {-3.0F, 0.0F, 1.5F, 7.0F}) {
    for (int level = 0; level < 256; level += 3) {
      Look target = target_look();
      target.frame.exposure = stops;
      const isp::RecastConstants constants(source_look().tables(), target.tables(), true,
                                           {.black = {.noise = 8.0F / 255}});
      std::vector<uint8_t> bytes(kValues);
      std::vector<float> floats(kValues);
      for (int64_t index = 0; index < kValues; ++index) {
        bytes[index] = level - level * (index % 3) / 16;
        floats[index] = static_cast<float>(bytes[index]) / 255;
      }
      isp::recast(context(), constants, isp::Raster<uint8_t>{bytes.data(), kWidth, kHeight});
      isp::recast(context(), constants, isp::Raster<float>{floats.data(), kWidth, kHeight});
      for (int64_t index = 0; index < kValues; ++index) {
        ASSERT_NEAR(bytes[index], 255 * floats[index], 0.65) << stops << " stops at " << level;
      }
    }
  }
}

// Greys and colours that change slowly along a row, so that neighbours need the same limits.
std::vector<uint8_t> gradients(int64_t width, int64_t height) {
  std::vector<uint8_t> bytes(3 * width * height);
  for (int64_t index = 0; index < std::ssize(bytes); ++index) {
    const int64_t row = index / 3 / width;
    const int64_t level = (index / 3 % width / 12 + 97 * row) % 256;
    bytes[index] = level - level * (row * (index % 3 + 1) % 4) / 5;
  }
  return bytes;
}

// In a wide photo, bytes take the vignetting from parabolas, wherever those follow it. The second
// lens passes more than all the light in a ring, and none at the sides.
TEST_P(CpuKernels, RecastOfWideBytesFollowsFloats) {
  constexpr int64_t kWide = 6001;
  constexpr int64_t kRows = 4;
  std::array<Look, 3> sources{source_look(), source_look(), source_look()};
  sources[1].camera.vignetting.fill({0.03F, 0, 2, -30, 0});
  sources[2].camera.vignetting[2] = sources[1].camera.vignetting[2];
  const isp::BlackLevel noise{.noise = 8.0F / 255};
  const std::array<isp::PhotoTraits, 3> photos{
      {{.black = noise},
       {.black = {.noise = 8.0F / 255, .surround = 12.0F / 255}},
       {.to_shared = {{{1.25F, -0.25F, 0}, {0, 1, 0}, {0, 0, 1}}},
        .from_shared = {{{0.8F, 0.2F, 0}, {0, 1, 0}, {0, 0, 1}}},
        .black = noise}}};
  for (const Look& source : sources) {
    for (const float stops : {-1.0F, 0.7F, 1.5F, 5.0F}) {
      for (const isp::PhotoTraits& traits : photos) {
        Look target = target_look();
        target.frame.exposure = stops;
        const isp::RecastConstants constants(source.tables(), target.tables(), true, traits);
        std::vector<uint8_t> bytes = gradients(kWide, kRows);
        std::vector<float> floats(bytes.size());
        std::ranges::transform(bytes, floats.begin(),
                               [](uint8_t byte) { return static_cast<float>(byte) / 255; });
        isp::recast(context(), constants, isp::Raster<uint8_t>{bytes.data(), kWide, kRows});
        isp::recast(context(), constants, isp::Raster<float>{floats.data(), kWide, kRows});
        for (size_t index = 0; index < bytes.size(); ++index) {
          ASSERT_NEAR(bytes[index], 255 * std::clamp(floats[index], 0.0F, 1.0F), 0.65)
              << stops << " stops at " << index;
        }
      }
    }
  }
}

TEST_P(CpuKernels, RecastToTheSameLookKeepsEveryByte) {
  Look look = source_look();
  look.camera.vignetting = {};
  look.frame.color = {};
  std::vector<uint8_t> bytes(kValues);
  std::iota(bytes.begin(), bytes.end(), 0);
  const std::vector<uint8_t> expected = bytes;
  isp::recast(context(), {look.tables(), look.tables(), true},
              isp::Raster<uint8_t>{bytes.data(), kWidth, kHeight});
  EXPECT_EQ(bytes, expected);
}

}  // namespace
}  // namespace onepass
