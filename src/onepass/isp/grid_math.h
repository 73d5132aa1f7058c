// Slicing a bilateral grid at one pixel.
//
// The kernels first copy each grid that they use into *slots*, where a node's 12 values are
// adjacent and so are the levels above one place. There is one slot that all images share, or one
// for each image, or one for each possible index, whichever are fewest.
#pragma once

#include <array>
#include <cstdint>

#include "onepass/core/scalar_math.h"
#include "onepass/isp/grid.h"

namespace onepass::isp::grid {

using Color = std::array<float, 3>;

inline constexpr int kCorners = 8;
inline constexpr int kCellValues = kCorners * kAffineValues;

struct alignas(16) Affine {
  std::array<float, kAffineValues> values;

  ONEPASS_INLINE float operator()(int channel, const Color& rgb) const {
    const int row = 4 * channel;
    return values[row] * rgb[0] + values[row + 1] * rgb[1] + values[row + 2] * rgb[2] +
           values[row + 3];
  }
};

// BT.601's weights.
ONEPASS_INLINE constexpr float luma_weight(int channel) {
  constexpr std::array kWeights{0.299F, 0.587F, 0.114F};
  return kWeights[channel];
}

// With the type known, no branch parts a GPU's loads, and they are in flight together.
template <bool kIsFloat, typename View>
ONEPASS_INLINE View known(View view) {
  view.dtype = kIsFloat ? DType::kFloat32 : view.dtype;
  return view;
}

template <bool kIsFloat = false>
ONEPASS_INLINE Color color_at(const StridedView<const void, 4>& given, int64_t image, int64_t y,
                              int64_t x) {
  const auto view = known<kIsFloat>(given);
  const int64_t first = offset_of(view.strides, image, y, x, int64_t{0});
  return {view.value_at(first), view.value_at(first + view.strides[3]),
          view.value_at(first + 2 * view.strides[3])};
}

ONEPASS_INLINE bool is_finite(const Color& rgb) {
  return onepass::is_finite(rgb[0]) && onepass::is_finite(rgb[1]) && onepass::is_finite(rgb[2]);
}

// In nodes. Its cell is the box of eight nodes that starts at `corner`.
struct Position {
  std::array<float, 3> along;  // x, y and the level

  // NaN has a cell too, and gives NaN there.
  [[nodiscard]] ONEPASS_INLINE std::array<int, 3> corner(const GridShape& shape) const {
    const auto below = [](float value, int nodes) {
      return value > 0 ? static_cast<int>(at_most(value, static_cast<float>(nodes - 2))) : 0;
    };
    return {below(along[0], shape.columns), below(along[1], shape.rows),
            below(along[2], shape.levels)};
  }

  // Of the cell's nodes: bit 0 of an index is the level, bit 1 is x and bit 2 is y.
  [[nodiscard]] ONEPASS_INLINE std::array<float, 4> place_weights(
      const std::array<int, 3>& corner) const {
    const float x = along[0] - static_cast<float>(corner[0]);
    const float y = along[1] - static_cast<float>(corner[1]);
    return {(1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y};
  }
};

class Slicer {
 public:
  SliceInputs inputs;
  int64_t slots = 1;
  const Affine* nodes = nullptr;  // of all the slots

  explicit Slicer(const SliceInputs& given)
      : inputs(given),
        x_step_(step_of(given, given.shape.columns, 0)),
        y_step_(step_of(given, given.shape.rows, 1)),
        origin_(given.sensor[0] > 0 ? 0.5F : 0.0F) {
    if (given.choice.per_image.data != nullptr && given.choice.per_image.stride != 0) {
      const int64_t indices = given.choice.rows - RowChoice::kOutOfRange;
      is_by_index_ = indices < given.rgb.sizes[0];
      slots = is_by_index_ ? indices : given.rgb.sizes[0];
    }
  }

  [[nodiscard]] ONEPASS_INLINE int64_t slot_of(int64_t image) const {
    if (is_by_index_) {
      return inputs.choice[image] - RowChoice::kOutOfRange;
    }
    return slots > 1 ? image : 0;
  }

  [[nodiscard]] ONEPASS_INLINE int64_t grid_in(int64_t slot) const {
    return is_by_index_ ? slot + RowChoice::kOutOfRange : inputs.choice[slot];
  }

  template <typename Body>
  ONEPASS_INLINE void for_each_slot_with(int64_t grid, const Body& body) const {
    const int64_t first = is_by_index_ ? grid - RowChoice::kOutOfRange : 0;
    ONEPASS_NO_UNROLL
    for (int64_t slot = first; slot < (is_by_index_ ? first + 1 : slots); ++slot) {
      if (grid_in(slot) == grid) {
        body(slot);
      }
    }
  }

  [[nodiscard]] ONEPASS_INLINE int node_at(const std::array<int, 3>& corner, int index = 0) const {
    const int place =
        (corner[1] + (index >> 2)) * inputs.shape.columns + corner[0] + (index >> 1 & 1);
    return place * inputs.shape.levels + corner[2] + (index & 1);
  }

  // Where a slot keeps a grid's value.
  [[nodiscard]] ONEPASS_INLINE int place_in_slot(int stored) const {
    const int places = inputs.shape.rows * inputs.shape.columns;
    const int sheet = stored / places;
    return (stored % places * inputs.shape.levels + sheet % inputs.shape.levels) * kAffineValues +
           sheet / inputs.shape.levels;
  }

  ONEPASS_INLINE void fill_slot(float* all_slots, int64_t slot, int stored) const {
    const int64_t grid = grid_in(slot);
    const int values = inputs.shape.values();
    float value = kNaN;
    if (grid >= 0) {
      value = inputs.grids.value_at(grid * values + stored);
    } else if (grid == RowChoice::kSkip) {
      value = stored / inputs.shape.nodes() % 5 == 0 ? 1 : 0;  // the matrix's diagonal
    }
    all_slots[slot * values + place_in_slot(stored)] = value;
  }

  [[nodiscard]] ONEPASS_INLINE float level_of(const Color& rgb) const {
    const float luma = luma_weight(0) * rgb[0] + luma_weight(1) * rgb[1] + luma_weight(2) * rgb[2];
    return clamp_to_unit(luma) * static_cast<float>(inputs.shape.levels - 1);
  }

  [[nodiscard]] ONEPASS_INLINE Position locate_by_number(int64_t y, int64_t x, float level) const {
    return {{static_cast<float>(x) * x_step_, static_cast<float>(y) * y_step_, level}};
  }

  template <bool kIsFloat>
  [[nodiscard]] ONEPASS_INLINE Position locate_by_coords(int64_t image, int64_t y, int64_t x,
                                                         float level) const {
    const GridShape& shape = inputs.shape;
    const auto along = [&](int axis, float step, int nodes_along) {
      const float place = (known<kIsFloat>(inputs.coords)(image, y, x, axis) - origin_) * step;
      return at_most(at_least(place, 0.0F), static_cast<float>(nodes_along - 1));
    };
    return {{along(0, x_step_, shape.columns), along(1, y_step_, shape.rows), level}};
  }

  template <bool kIsFloat = false>
  [[nodiscard]] ONEPASS_INLINE Position locate(int64_t image, int64_t y, int64_t x,
                                               const Color& rgb) const {
    return inputs.coords.data == nullptr ? locate_by_number(y, x, level_of(rgb))
                                         : locate_by_coords<kIsFloat>(image, y, x, level_of(rgb));
  }

  // The pixel's result, or with `upstream` its gradient.
  template <bool kIsFloat = false>
  [[nodiscard]] ONEPASS_INLINE Color slice(int64_t image, int64_t y, int64_t x,
                                           const Color* upstream) const {
    const Color rgb = color_at<kIsFloat>(inputs.rgb, image, y, x);
    const Position position = locate<kIsFloat>(image, y, x, rgb);
    const std::array<int, 3> corner = position.corner(inputs.shape);
    const std::array<float, 4> weights = position.place_weights(corner);
    const Affine* slot = nodes + slot_of(image) * inputs.shape.nodes();
    std::array<Affine, 2> levels{};
    ONEPASS_UNROLL
    for (int index = 0; index < kCorners; ++index) {
      const Affine node = slot[node_at(corner, index)];
      ONEPASS_UNROLL
      for (int entry = 0; entry < kAffineValues; ++entry) {
        levels[index & 1].values[entry] += weights[index >> 1] * node.values[entry];
      }
    }
    return between_levels(levels, position, corner, rgb, upstream);
  }

  // The rest of that, from the matrices at the pixel's place on its cell's two levels.
  [[nodiscard]] ONEPASS_INLINE Color between_levels(const std::array<Affine, 2>& levels,
                                                    const Position& position,
                                                    const std::array<int, 3>& corner,
                                                    const Color& rgb, const Color* upstream) const {
    const float rise = position.along[2] - static_cast<float>(corner[2]);
    Color result{};
    float of_level = 0;
    ONEPASS_UNROLL
    for (int channel = 0; channel < 3; ++channel) {
      const float lower = levels[0](channel, rgb);
      const float change = levels[1](channel, rgb) - lower;
      if (upstream == nullptr) {
        result[channel] = lower + rise * change;
        continue;
      }
      of_level += (*upstream)[channel] * change;
      ONEPASS_UNROLL
      for (int source = 0; source < 3; ++source) {
        const float low = levels[0].values[4 * channel + source];
        const float high = levels[1].values[4 * channel + source];
        result[source] += (*upstream)[channel] * (low + rise * (high - low));
      }
    }
    if (upstream == nullptr) {
      return result;
    }
    const auto top = static_cast<float>(inputs.shape.levels - 1);
    const float of_luma = position.along[2] > 0 && position.along[2] < top ? of_level * top : 0;
    ONEPASS_UNROLL
    for (int source = 0; source < 3; ++source) {
      result[source] = is_finite(rgb) ? result[source] + of_luma * luma_weight(source) : 0;
    }
    return result;
  }

  // Calls `add(index, entry, term)` with the pixel's gradient for each value of its cell's nodes.
  template <typename Add>
  ONEPASS_INLINE static void scatter(const Position& position, const std::array<int, 3>& corner,
                                     const Color& rgb, const Color& upstream, const Add& add) {
    const std::array<float, 4> weights = position.place_weights(corner);
    const float rise = position.along[2] - static_cast<float>(corner[2]);
    if (!is_finite(rgb) || !is_finite(upstream) || !onepass::is_finite(weights[0])) {
      return;
    }
    ONEPASS_UNROLL
    for (int index = 0; index < kCorners; ++index) {
      const float weight = weights[index >> 1] * ((index & 1) != 0 ? rise : 1 - rise);
      ONEPASS_UNROLL
      for (int channel = 0; channel < 3; ++channel) {
        const float share = weight * upstream[channel];
        ONEPASS_UNROLL
        for (int source = 0; source < 4; ++source) {
          add(index, 4 * channel + source, source < 3 ? share * rgb[source] : share);
        }
      }
    }
  }

 private:
  // The nodes for each pixel, or for each unit of the coordinates.
  static float step_of(const SliceInputs& given, int nodes_along, int axis) {
    int64_t length = given.rgb.sizes[2 - axis] - 1;
    if (given.coords.data != nullptr) {
      length = given.sensor[axis] > 0 ? given.sensor[axis] - 1 : 1;
    }
    return length > 0 ? static_cast<float>((nodes_along - 1.0) / static_cast<double>(length)) : 0;
  }

  float x_step_, y_step_, origin_;
  bool is_by_index_ = false;
};

}  // namespace onepass::isp::grid
