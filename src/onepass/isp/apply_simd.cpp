// Pixels are split into one plane per channel a block at a time, so the math runs on full
// registers whatever the layout and dtype.
#include "onepass/isp/apply_simd.h"

#include <array>
#include <cstdint>

#include "onepass/core/lanes.h"
#include "onepass/isp/bad_pixels.h"
#include "onepass/isp/inverse_math.h"
#include "onepass/isp/pixel_math.h"

namespace onepass::isp {
namespace {

constexpr int kBlockPixels = 256;
constexpr int kLanes = WideLanes::kCount;

template <int kChannels>
struct alignas(64) Planes {
  std::array<std::array<float, kBlockPixels>, kChannels> planes;

  [[nodiscard]] ONEPASS_INLINE std::array<WideLanes, kChannels> get(int pixel) const {
    std::array<WideLanes, kChannels> values;
    ONEPASS_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      values[c] = WideLanes::load(&planes[c][pixel]);
    }
    return values;
  }

  ONEPASS_INLINE void set(int pixel, const std::array<WideLanes, kChannels>& values) {
    ONEPASS_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      values[c].store(&planes[c][pixel]);
    }
  }

  [[nodiscard]] ONEPASS_INLINE std::array<float, kChannels> one(int pixel) const {
    std::array<float, kChannels> values;
    for (int c = 0; c < kChannels; ++c) {
      values[c] = planes[c][pixel];
    }
    return values;
  }

  ONEPASS_INLINE void clear(int pixel) {
    for (int c = 0; c < kChannels; ++c) {
      planes[c][pixel] = 0;
    }
  }
};

// Consecutive pixels of one image, which may wrap over several of its rows.
struct Block {
  int64_t image, first, width;
  int count;

  // Calls `body(row, column, done, length)` for each stretch within a row.
  template <typename Body>
  ONEPASS_INLINE void for_each_stretch(const Body& body) const {
    int64_t column = first % width;
    int64_t row = first / width;
    for (int done = 0; done < count; ++row, column = 0) {
      const int length =
          width - column < count - done ? static_cast<int>(width - column) : count - done;
      body(row, column, done, length);
      done += length;
    }
  }

  [[nodiscard]] ONEPASS_INLINE int64_t place_in_batch(const ImageView& shape) const {
    return image * shape.sizes[1] * width + first;
  }

  [[nodiscard]] ONEPASS_INLINE int64_t offset_in(const ImageView& view, int64_t row,
                                                 int64_t column) const {
    return image * view.strides[0] + row * view.strides[1] + column * view.strides[2];
  }
};

template <typename Body>
ONEPASS_INLINE void for_each_block(const ApplyInputs& inputs, Segment segment, const Body& body) {
  for (int done = 0; done < segment.length; done += kBlockPixels) {
    const int left = segment.length - done;
    body(Block{segment.line, segment.start + done, inputs.width(),
               left < kBlockPixels ? left : kBlockPixels});
  }
}

// Asks for the next block's memory a little at a time, so that it arrives during this block's math.
// In an image that is not contiguous the guess is wrong, which does no harm.
class Lookahead {
 public:
  ONEPASS_INLINE Lookahead(const void* data, const ImageView& shape, const Block& block)
      : pixel_bytes_(shape.sizes[3] * size_of(shape.dtype)),
        next_(reinterpret_cast<uintptr_t>(data) +
              (block.place_in_batch(shape) + kBlockPixels) * pixel_bytes_) {}

  ONEPASS_INLINE void fetch(int pixel) const {
    for (int64_t byte = pixel * pixel_bytes_; byte < (pixel + kLanes) * pixel_bytes_; byte += 64) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not go past its array
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + byte));
    }
  }

 private:
  int64_t pixel_bytes_;
  uintptr_t next_;
};

// Converts `count` adjacent elements.
template <typename From, typename To>
ONEPASS_INLINE void convert(const From* source, To* target, int count) {
  for_each_lanes(count, [&]<typename V>(const V&, int offset, auto lanes) {
    V::load(source + offset, lanes).store(target + offset, lanes);
  });
}

// Where the strides are constants, the compiler makes shuffles of this.
template <typename T, int kChannels>
ONEPASS_INLINE void split(const T* __restrict source, int64_t pixel_stride, int64_t channel_stride,
                          int start, int length, Planes<kChannels>& __restrict target) {
  for (int pixel = 0; pixel < length; ++pixel) {
    ONEPASS_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      target.planes[c][start + pixel] = to_float(source[pixel * pixel_stride + c * channel_stride]);
    }
  }
}

// The last lanes are padded with zeros.
template <int kChannels>
void gather(const ImageView& view, const Block& block, Planes<kChannels>& target) {
  target.set((block.count - 1) / kLanes * kLanes, {});
  const int64_t pixel_stride = view.strides[2];
  const int64_t channel_stride = view.strides[3];
  with_element_type(view.dtype, [&]<typename T>(T) {
    block.for_each_stretch([&](int64_t row, int64_t column, int done, int length) {
      const T* source = view.as<T>() + block.offset_in(view, row, column);
      if (pixel_stride == kChannels && channel_stride == 1) {
        split(source, kChannels, 1, done, length, target);
      } else if (pixel_stride == 1) {
        for (int c = 0; c < kChannels; ++c) {
          convert(source + c * channel_stride, &target.planes[c][done], length);
        }
      } else {
        split(source, pixel_stride, channel_stride, done, length, target);
      }
    });
  });
}

// Writes the block of a contiguous image: three channels from `rgb`, any others from `extras`.
void scatter(const Planes<3>& rgb, const ImageView& extras, const Block& block, void* image) {
  const int64_t channels = extras.sizes[3];
  const int64_t start = block.place_in_batch(extras) * channels;
  with_element_type(extras.dtype, [&]<typename T>(T) {
    T* target = static_cast<T*>(image) + start;
    if (channels == 3) {
      std::array<float, size_t{3} * kBlockPixels> interleaved;
      for (int pixel = 0; pixel < block.count; ++pixel) {
        ONEPASS_UNROLL
        for (int c = 0; c < 3; ++c) {
          interleaved[3 * pixel + c] = rgb.planes[c][pixel];
        }
      }
      convert(interleaved.data(), target, 3 * block.count);
      return;
    }
    block.for_each_stretch([&](int64_t row, int64_t column, int done, int length) {
      for (int pixel = 0; pixel < length; ++pixel) {
        const T* source = extras.as<T>() + block.offset_in(extras, row, column + pixel);
        for (int c = 0; c < 3; ++c) {
          *target++ = from_float<T>(rgb.planes[c][done + pixel]);
        }
        for (int64_t c = 3; c < channels; ++c) {
          *target++ = source[c * extras.strides[3]];
        }
      }
    });
  });
}

void find_positions(const ApplyInputs& inputs, const Block& block, Planes<2>& positions) {
  if (inputs.pixel_coords.data != nullptr) {
    gather(inputs.pixel_coords, block, positions);
  } else {
    positions.set((block.count - 1) / kLanes * kLanes, {});
    block.for_each_stretch([&](int64_t row, int64_t column, int done, int length) {
      const float x = static_cast<float>(column) + 0.5F;
      const float y = static_cast<float>(row) + 0.5F;
      for (int pixel = 0; pixel < length; ++pixel) {
        positions.planes[0][done + pixel] = x + static_cast<float>(pixel);
        positions.planes[1][done + pixel] = y;
      }
    });
  }
  const SensorMapping to_sensor(inputs);
  for (int pixel = 0; pixel < block.count; pixel += kLanes) {
    const auto [x, y] = positions.get(pixel);
    positions.set(pixel, to_sensor(x, y));
  }
}

void clear_bad_pixels(const ApplyInputs& inputs, const Block& block, Planes<3>& rgb,
                      Planes<3>& grad, Planes<2>& positions, void* grad_rgb) {
  with_element_type(inputs.rgb.dtype, [&]<typename T>(T) {
    for (int pixel = 0; pixel < block.count; ++pixel) {
      if (is_bad_pixel<T>(rgb.one(pixel), grad.one(pixel), positions.one(pixel))) {
        clear_gradient_if_unused<T>(inputs, block.place_in_batch(inputs.rgb) + pixel,
                                    grad.one(pixel), grad_rgb);
        rgb.clear(pixel);
        grad.clear(pixel);
        positions.clear(pixel);
      }
    }
  });
}

template <typename Direction>
ImageConstants image_constants(const ApplyInputs& inputs, const ImageRows& rows) {
  ImageConstants constants{};
  constants.frame = Direction::of_frame(inputs.tables, rows.frame);
  for (int c = 0; c < 3 && rows.has_camera(); ++c) {
    constants.channels[c] = channel_constants(inputs.tables, rows.camera, c);
  }
  return constants;
}

}  // namespace

template <CpuIsa kIsa, typename Direction>
void ApplyLoops<kIsa, Direction>::forward(const ApplyInputs& inputs, Segment segment, void* out) {
  const ImageRows rows(inputs, segment.line);
  const ImageConstants constants = image_constants<Direction>(inputs, rows);
  Planes<3> rgb;
  Planes<2> positions;
  for_each_block(inputs, segment, [&](const Block& block) {
    gather(inputs.rgb, block, rgb);
    find_positions(inputs, block, positions);
    with_pipeline<Direction>(rows.has_frame(), rows.has_camera(), [&](auto pipeline) {
      for (int pixel = 0; pixel < block.count; pixel += kLanes) {
        Lookahead(inputs.rgb.data, inputs.rgb, block).fetch(pixel);
        Lookahead(out, inputs.rgb, block).fetch(pixel);
        rgb.set(pixel, pipeline.forward(constants, rgb.get(pixel), positions.get(pixel)));
      }
    });
    scatter(rgb, inputs.rgb, block, out);
  });
}

template <CpuIsa kIsa, typename Direction>
GradientSums<float> ApplyLoops<kIsa, Direction>::backward(const ApplyInputs& inputs,
                                                          Segment segment,
                                                          const ImageView& grad_out, float scale,
                                                          void* grad_rgb, bool skips_bad_pixels) {
  const ImageRows rows(inputs, segment.line);
  const ImageConstants constants = image_constants<Direction>(inputs, rows);
  GradientSums<LaneSum> lane_sums;
  Planes<3> rgb;
  Planes<3> grad;
  Planes<2> positions;
  for_each_block(inputs, segment, [&](const Block& block) {
    gather(inputs.rgb, block, rgb);
    gather(grad_out, block, grad);
    find_positions(inputs, block, positions);
    if (skips_bad_pixels) {
      clear_bad_pixels(inputs, block, rgb, grad, positions, grad_rgb);
    }
    with_pipeline<Direction>(rows.has_frame(), rows.has_camera(), [&](auto pipeline) {
      for (int pixel = 0; pixel < block.count; pixel += kLanes) {
        Lookahead(inputs.rgb.data, inputs.rgb, block).fetch(pixel);
        Lookahead(grad_out.data, inputs.rgb, block).fetch(pixel);
        Lookahead(grad_rgb, inputs.rgb, block).fetch(pixel);
        grad.set(pixel, pipeline.backward(constants, rgb.get(pixel), positions.get(pixel),
                                          times(grad.get(pixel), WideLanes(scale)), lane_sums));
      }
    });
    if (grad_rgb != nullptr && !skips_bad_pixels) {
      scatter(grad, grad_out, block, grad_rgb);
    }
  });
  GradientSums<float> sums;
  for (int index = 0; index < slot::kCount; ++index) {
    sums[index] = lane_sums[index].total();
  }
  include_gain(rows, constants, sums);
  return sums;
}

template struct ApplyLoops<kThisIsa, ToPhoto>;
template struct ApplyLoops<kThisIsa, ToRadiance>;

}  // namespace onepass::isp
