// A tile is walked a row at a time, with rings of the eleven rows that each vertical blur needs.
// Channels stay interleaved: a horizontal blur just steps three samples at a time.
#include "onepass/isp/photometric_simd.h"

#include <array>
#include <cstddef>
#include <cstdint>

#include "onepass/core/lanes.h"

namespace onepass::isp {
namespace {

// Four maps at once already keep a processor's pipelines full.
using V = NarrowLanes;

constexpr int kHalo = 2 * kWindowReach;

// With room to read whole registers past the last sample.
struct alignas(64) Row {
  float samples[3 * (kTileSide + 2 * kHalo) + 2 * V::kCount];

  [[nodiscard]] ONEPASS_INLINE V at(int sample) const { return V::load(samples + sample); }
};

template <size_t kMaps>
struct Maps {
  Row rows[kMaps];

  [[nodiscard]] ONEPASS_INLINE std::array<V, kMaps> at(int sample) const {
    std::array<V, kMaps> values;
    ONEPASS_UNROLL
    for (size_t map = 0; map < kMaps; ++map) {
      values[map] = rows[map].at(sample);
    }
    return values;
  }

  ONEPASS_INLINE void set(int sample, const std::array<V, kMaps>& values) {
    ONEPASS_UNROLL
    for (size_t map = 0; map < kMaps; ++map) {
      values[map].store(rows[map].samples + sample);
    }
  }
};

template <size_t kMaps>
class Ring {
 public:
  // Drops the oldest row, and returns its place as the newest.
  ONEPASS_INLINE Maps<kMaps>& push() {
    oldest_ = oldest_ + 1 == kWindowSide ? 0 : oldest_ + 1;
    for (int age = 0; age < kWindowSide; ++age) {
      in_order_[age] = &rows_[(oldest_ + age) % kWindowSide];
    }
    return *in_order_[kWindowSide - 1];
  }
  ONEPASS_INLINE const Maps<kMaps>& operator[](int tap) const { return *in_order_[tap]; }

 private:
  Maps<kMaps> rows_[kWindowSide] = {};
  Maps<kMaps>* in_order_[kWindowSide] = {};
  int oldest_ = 0;
};

template <typename Tap>
ONEPASS_INLINE auto blurred(const Tap& values_at) {
  auto sums = values_at(0);
  ONEPASS_UNROLL
  for (V& sum : sums) {
    sum = sum * window_weight(0);
  }
  ONEPASS_UNROLL
  for (int tap = 1; tap < kWindowSide; ++tap) {
    const auto values = values_at(tap);
    ONEPASS_UNROLL
    for (size_t map = 0; map < sums.size(); ++map) {
      sums[map] += values[map] * window_weight(tap);
    }
  }
  return sums;
}

template <typename T>
ONEPASS_INLINE void read_samples(const T* __restrict source, const SampleView& view, int pixels,
                                 float* __restrict target) {
  if (view.strides[2] == 3 && view.strides[3] == 1) {
    for (int sample = 0; sample < 3 * pixels; ++sample) {
      target[sample] = sample_value(source[sample]);
    }
    return;
  }
  for (int pixel = 0; pixel < pixels; ++pixel) {
    ONEPASS_UNROLL
    for (int c = 0; c < 3; ++c) {
      target[3 * pixel + c] = sample_value(source[pixel * view.strides[2] + c * view.strides[3]]);
    }
  }
}

// Rows and columns are counted from the tile's first.
class TileWalk {
 public:
  TileWalk(const PhotometricInputs& inputs, const WindowBoosts& boosts, const Tile& tile)
      : inputs_(inputs), boosts_(boosts), tile_(tile) {
    for (int column = -kWindowReach; column < tile.columns + kWindowReach; ++column) {
      const bool exists = is_centre(tile.column + column, inputs.width);
      for (int c = 0; c < 3; ++c) {
        const int sample = 3 * (column + kWindowReach) + c;
        row_boosts_.samples[sample] = exists ? 1 : 0;
        counted_.samples[sample] = exists && column >= 0 && column < tile.columns ? 1 : 0;
      }
    }
  }

  // Returns the row's sum for L1.
  float read(int row) {
    Maps<2> images{};
    if (const int64_t y = tile_.row + row; y >= 0 && y < inputs_.height) {
      const int first = tile_.column < kHalo ? static_cast<int>(-tile_.column) : -kHalo;
      const int64_t to_edge = inputs_.width - tile_.column;
      const int end =
          to_edge < tile_.columns + kHalo ? static_cast<int>(to_edge) : tile_.columns + kHalo;
      for (int which = 0; which < 2; ++which) {
        const SampleView& view = which == 0 ? inputs_.pred : inputs_.target;
        float* samples = &images.rows[which].samples[ptrdiff_t{3} * (first + kHalo)];
        view.with_type([&]<typename T>(T) {
          const int64_t start = offset_of(view.strides, tile_.image, y, tile_.column + first, 0);
          read_samples(static_cast<const T*>(view.data) + start, view, end - first, samples);
        });
        fill_left_out(row, first, end, kLeftOut, samples);
      }
    }
    Maps<2>& newest = pairs_.push();
    for (int sample = 0; sample < 3 * (tile_.columns + 2 * kHalo); sample += V::kCount) {
      const auto [pred, target] = images.at(sample);
      const auto [sum, difference] = SamplePair<V>::of(pred, target);
      newest.set(sample, {sum, difference});
    }
    LaneSum l1;
    const float* own = &newest.rows[1].samples[ptrdiff_t{3} * kHalo];
    for (int sample = 0; sample < 3 * tile_.columns; sample += V::kCount) {
      const V difference = V::load(own + sample, 3 * tile_.columns - sample);
      l1 += at_least(difference, -difference);
    }
    return l1.total();
  }

  // For the windows centred on `row`, the middle of the last eleven read. Returns their sum.
  float score_windows(int row, float scale) {
    if (!is_centre(tile_.row + row, inputs_.height)) {
      pulls_ = {};
      return 0;
    }
    for (int sample = 0; sample < 3 * (tile_.columns + 2 * kHalo); sample += V::kCount) {
      moments_.set(sample, blurred([&](int tap) { return moments_of(pair_at(tap, sample)); }));
    }
    const bool is_masked = boosts_.data != nullptr;
    if (is_masked) {
      read_boosts(row);
    }
    LaneSum sum;
    for (int sample = 0; sample < 3 * (tile_.columns + kHalo); sample += V::kCount) {
      Moments<V> means = blurred([&](int tap) { return moments_.at(sample + 3 * tap); });
      const V boost = row_boosts_.at(sample);
      if (is_masked) {
        ONEPASS_UNROLL
        for (V& mean : means) {
          mean = mean * boost;
        }
      }
      const Window<V> window(means, boost * scale);
      pulls_.set(sample, window.pull);
      sum += select(counted_.at(sample) == 0.0F, 0.0F, window.dissimilarity);
    }
    return sum.total();
  }

  void blur_pulls_across() {
    Maps<3>& newest = pulls_across_.push();
    for (int sample = 0; sample < 3 * tile_.columns; sample += V::kCount) {
      newest.set(sample, blurred([&](int tap) { return pulls_.at(sample + 3 * tap); }));
    }
  }

  // For `row`, the oldest of the last eleven read.
  void write_gradient(int row, float l1_scale, float* gradient) const {
    const int64_t pixel = (tile_.image * inputs_.height + tile_.row + row) * inputs_.width;
    float* out = gradient + 3 * (pixel + tile_.column);
    for (int sample = 0; sample < 3 * tile_.columns; sample += V::kCount) {
      const Pull<V> pull = blurred([&](int tap) { return pulls_across_[tap].at(sample); });
      sample_gradient(pair_at(0, sample + 3 * kHalo), pull, l1_scale)
          .store(out + sample, 3 * tile_.columns - sample);
    }
    fill_left_out(row, 0, tile_.columns, 0, out);
  }

 private:
  [[nodiscard]] bool is_centre(int64_t position, int64_t size) const {
    return position >= inputs_.margin() && position < size - inputs_.margin();
  }

  [[nodiscard]] ONEPASS_INLINE SamplePair<V> pair_at(int tap, int sample) const {
    const auto [sum, difference] = pairs_[tap].at(sample);
    return {sum, difference};
  }

  void read_boosts(int row) {
    const float* boosts = boosts_.row(tile_.image, tile_.row + row) + tile_.column;
    float* samples = row_boosts_.samples;
    for (int column = -kWindowReach; column < tile_.columns + kWindowReach;
         ++column, samples += 3) {
      if (is_centre(tile_.column + column, inputs_.width)) {
        samples[0] = samples[1] = samples[2] = boosts[column];
      }
    }
  }

  // `samples` start at column `first`.
  void fill_left_out(int row, int first, int end, float value, float* samples) const {
    const StridedBytes<3>& mask = inputs_.mask;
    for (int column = first; mask.data != nullptr && column < end; ++column, samples += 3) {
      if (mask.data[mask.offset(tile_.image, tile_.row + row, tile_.column + column)] == 0) {
        samples[0] = samples[1] = samples[2] = value;
      }
    }
  }

  Ring<2> pairs_;         // from column -10
  Ring<3> pulls_across_;  // from column 0
  Maps<4> moments_{};     // from column -10
  Maps<3> pulls_{};       // from column -5, as are the next two
  Row row_boosts_{};      // without a mask, 1 wherever there is a window
  Row counted_{};
  const PhotometricInputs& inputs_;
  const WindowBoosts& boosts_;
  const Tile& tile_;
};

}  // namespace

template <CpuIsa kIsa>
LossShare PhotometricLoops<kIsa>::walk(const PhotometricInputs& inputs, const WindowBoosts& boosts,
                                       const Tile& tile, LossShare counts_for, float* gradient) {
  const PhotometricWeights weights = inputs.weights.resolved();
  const float l1_scale = weights.l1 * counts_for.l1;
  const float window_scale = weights.dissimilarity * counts_for.dissimilarity;
  const auto is_own = [&](int row) { return row >= 0 && row < tile.rows; };
  TileWalk walk(inputs, boosts, tile);
  double l1 = 0;
  double dissimilarity = 0;
  for (int row = -kHalo; row < tile.rows + kHalo; ++row) {
    const float row_l1 = walk.read(row);
    l1 += is_own(row) ? row_l1 : 0;
    const int centre = row - kWindowReach;
    if (gradient != nullptr ? row >= 0 : is_own(centre)) {
      const float row_dissimilarity = walk.score_windows(centre, 2 * window_scale);
      dissimilarity += is_own(centre) ? row_dissimilarity : 0;
    }
    if (gradient != nullptr && row >= 0) {
      walk.blur_pulls_across();
    }
    if (gradient != nullptr && row >= kHalo) {
      walk.write_gradient(row - kHalo, l1_scale, gradient);
    }
  }
  return {static_cast<float>(l1 * counts_for.l1),
          static_cast<float>(dissimilarity * counts_for.dissimilarity)};
}

template <CpuIsa kIsa>
void PhotometricLoops<kIsa>::scale(const float* gradient, float factor, const FlatView<void>& out) {
  with_element_type(out.dtype, [&]<typename T>(T) {
    for_each_lanes(static_cast<int>(out.size), [&]<typename L>(const L&, int offset, auto count) {
      (L::load(gradient + offset, count) * factor).store(out.as<T>() + offset, count);
    });
  });
}

template struct PhotometricLoops<kThisIsa>;

}  // namespace onepass::isp
