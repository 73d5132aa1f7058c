// copy_rows on the GPU. Threads are numbered straight through the rows, which may be short.
#include "launch.cuh"
#include "onepass/losses/matrices.h"
#include "pack.cuh"

namespace onepass::losses {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 8;

template <typename From, typename To>
__global__ void __launch_bounds__(kThreads)
    copy_packs(const __grid_constant__ RowCopy copy, Divider threads_per_row) {
  const auto [row, pack] =
      threads_per_row.divide(cuda::block_index() * kThreads + cuda::thread_index());
  if (row >= copy.rows || copy.destination_row(row) < 0) {
    return;
  }
  const int64_t start = pack * kPerThread;
  const int64_t left = copy.source.columns - start;
  const int64_t from = copy.source_row(row);
  const From* source = from < 0 ? nullptr : copy.source.row<From>(from) + start;
  To* destination = copy.destination.row<To>(copy.destination_row(row)) + start;
  const float scale = copy.scale_of(row);

  const auto move = [&]<size_t kCount>(int offset, cuda::Floats<kCount> values) {
    if (source != nullptr) {
      values = cuda::load_floats<kCount>(source + offset);
#pragma unroll
      for (float& value : values) {
        value *= scale;
      }
    }
    cuda::store_pack(destination + offset, values);
  };
  if (left >= kPerThread && cuda::is_aligned_for<cuda::Pack<To, kPerThread>>(destination)) {
    move(0, cuda::Floats<kPerThread>{});
  } else {
    for (int offset = 0; offset < kPerThread && offset < left; ++offset) {
      move(offset, cuda::Floats<1>{});
    }
  }
}

}  // namespace

void copy_rows(const CudaContext& context, const RowCopy& copy) {
  const int64_t threads_per_row = ceil_div(copy.source.columns, kPerThread);
  with_element_type(copy.source.dtype, [&]<typename From>(From) {
    with_element_type(copy.destination.dtype, [&]<typename To>(To) {
      cuda::launch(context, copy_packs<From, To>, ceil_div(copy.rows * threads_per_row, kThreads),
                   {kThreads}, copy, Divider(threads_per_row));
    });
  });
}

}  // namespace onepass::losses
