// Brightens a pixel by one stop, on memory and threads that this program owns.
#include <onepass/isp/apply.h>

#include <array>
#include <cstddef>
#include <iostream>
#include <list>
#include <vector>

namespace {

class OneThread final : public onepass::ThreadPool {
  void run(int64_t count, int64_t /*grain*/, const Range& range) override { range(0, count); }
};

class HeapScratch final : public onepass::Scratch {
  void* allocate(int64_t bytes) override { return blocks_.emplace_back(bytes).data(); }
  std::list<std::vector<std::byte>> blocks_;
};

}  // namespace

int main() {
  const std::array<float, 3> pixel{0.1F, 0.2F, 0.3F};
  const float stops = 1;
  const std::array<float, onepass::isp::kColorValues> color{};

  onepass::isp::ApplyInputs inputs;
  inputs.rgb = {{pixel.data()}, /*sizes=*/{1, 1, 1, 3}, /*strides=*/{0, 0, 0, 1}};
  inputs.tables = {.exposure = &stops, .color = color.data()};
  inputs.frame = {.rows = 1, .shared = 0};

  OneThread threads;
  HeapScratch scratch;
  std::array<float, 3> result{};
  onepass::isp::apply_forward(onepass::CpuContext{threads, scratch}, inputs, result.data());
  std::cout.precision(3);
  std::cout << result[0] << " " << result[1] << " " << result[2] << "\n";
}
