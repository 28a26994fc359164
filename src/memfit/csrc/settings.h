// Noticing a change to torch's settings without reading each of them.
//
// Only Python knows which switches an op depends on (ops/settings.py). Nearly all of them lie in
// `at::Context`. So Python is asked once, and again only when the bytes of that object, or one of
// the few settings outside it, have changed.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/DefaultDtype.h>

#include <cstring>
#include <limits>

namespace memfit {

class SettingsWatch {
 public:
  // A number that changes whenever any setting has, for this thread.
  uint64_t epoch() {
    const at::Context& context = at::globalContext();
    Others others = read_others(context);
    const void* bytes = &context;
    if (others != others_ || std::memcmp(bytes, context_.data(), context_.size()) != 0) {
      others_ = others;
      std::memcpy(context_.data(), bytes, context_.size());
      ++epoch_;
    }
    return epoch_;
  }

 private:
  using Others = std::array<int, 9>;

  static Others read_others(const at::Context& context) {
    // The processor has no getter either, but this product is zero if it flushes denormals.
    volatile double denormal = std::numeric_limits<double>::denorm_min();
    Others others = {at::get_num_threads(),
                     static_cast<int>(c10::get_default_dtype_as_scalartype()), denormal == 0.0};
    // These lie in a map, whose entries are not among the context's own bytes.
    size_t next = 3;
    for (auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
      for (auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
        others[next++] = static_cast<int>(context.float32Precision(backend, op));
      }
    }
    return others;
  }

  std::array<char, sizeof(at::Context)> context_ = {};
  Others others_ = {};
  uint64_t epoch_ = 1;
};

}  // namespace memfit
