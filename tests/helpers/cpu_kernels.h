// A fixture that runs the CPU kernels on every instruction set that this processor has, with a
// caller's own threads and memory. The Python tests reach only the best set.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <list>
#include <random>
#include <thread>
#include <tuple>
#include <vector>

#include "onepass/core/array_view.h"
#include "onepass/core/context.h"

namespace onepass {

class TwoThreads final : public ThreadPool {
  void run(int64_t count, int64_t /*grain*/, const Range& range) override {
    const std::jthread other([&] { range(0, count / 2); });
    range(count / 2, count);
  }
};

// Filled with NaN's bits, to expose a read of what was never written.
class PoisonedScratch final : public Scratch {
  void* allocate(int64_t bytes) override {
    return blocks_.emplace_back(bytes, std::byte{0xFF}).data();
  }
  std::list<std::vector<std::byte>> blocks_;
};

// Elements of a dtype that is chosen at run time.
class Buffer {
 public:
  Buffer(DType dtype, int64_t size, float low, float high)
      : bytes_(size * size_of(dtype)), view_{{bytes_.data(), dtype}, size} {
    std::mt19937 random(size + static_cast<int64_t>(100 * high));
    std::uniform_real_distribution<float> uniform(low, high);
    for (int64_t index = 0; index < size; ++index) {
      set(index, uniform(random));
    }
  }
  void set(int64_t index, float value) {
    with_element_type(view_.dtype,
                      [&]<typename T>(T) { view_.as<T>()[index] = from_float<T>(value); });
  }
  float operator[](int64_t index) const { return view_.value_at(index); }
  [[nodiscard]] FlatView<void> write() const { return view_; }
  [[nodiscard]] FlatView<const void> read() const {
    return {{view_.data, view_.dtype}, view_.size};
  }

 private:
  std::vector<std::byte> bytes_;
  FlatView<void> view_;
};

class CpuKernels : public testing::TestWithParam<std::tuple<CpuIsa, DType>> {
 protected:
  static DType dtype() { return std::get<1>(GetParam()); }

  // Float32 arithmetic, then one rounding.
  static double tolerance(double expected) {
    const double rounding = dtype() == DType::kBFloat16 ? 0x1p-8 : 0x1p-11;
    return std::abs(expected) * (dtype() == DType::kFloat32 ? 1e-5 : rounding + 1e-5) + 1e-6;
  }

  CpuContext context() { return {threads_, scratch_, std::get<0>(GetParam())}; }

 private:
  TwoThreads threads_;
  PoisonedScratch scratch_;
};

}  // namespace onepass
