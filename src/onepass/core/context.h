// What a kernel borrows from its caller: somewhere to run and temporary memory. Kernels own no
// threads, streams or allocations. Every kernel has one overload per context.
#pragma once

#include <cstdint>
#include <functional>

#include "onepass/core/cpu_isa.h"

struct CUstream_st;  // cudaStream_t points to this

namespace onepass {

class Scratch {
 public:
  virtual ~Scratch() = default;

  // Uninitialised memory on the kernel's device, aligned to 16 bytes and valid until the work of
  // this call is done.
  template <typename T>
  T* array(int64_t count) {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }

 private:
  virtual void* allocate(int64_t bytes) = 0;
};

class ThreadPool {
 public:
  using Range = std::function<void(int64_t begin, int64_t end)>;

  virtual ~ThreadPool() = default;

  // Covers [0, count) with calls to `range`, on any threads, and returns when all are done. Fewer
  // than `grain` tasks are not worth a thread.
  virtual void run(int64_t count, int64_t grain, const Range& range) = 0;

  template <typename Task>
  void for_each(int64_t count, int64_t grain, const Task& task) {
    run(count, grain, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        task(index);
      }
    });
  }
};

struct CpuContext {
  ThreadPool& threads;
  Scratch& scratch;
  CpuIsa isa = best_cpu_isa();
};

// The stream's device must be the current one.
struct CudaContext {
  CUstream_st* stream;
  Scratch& scratch;
};

}  // namespace onepass
