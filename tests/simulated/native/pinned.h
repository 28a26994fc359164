// Pinned memory is ordinary host memory, whose addresses are noted so that `is_pinned` knows them.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>
#include <mutex>

#include "streams.h"

namespace sim {

class PinnedAllocator final : public Allocator {
 public:
  static inline size_t pinned_bytes = 0, pinnable = size_t(1) << 60;

  DataPtr allocate(size_t n) override {
    std::lock_guard lock(mutex);
    TORCH_CHECK(pinned_bytes + n <= pinnable, "sim error: out of pinned memory");
    void* data = alloc_cpu(std::max<size_t>(n, 1));
    pinned_bytes += n;
    sizes[static_cast<const char*>(data)] = n;
    return {data, data, &release, kCPU};
  }

  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }

  static bool owns(const void* data) {
    std::lock_guard lock(mutex);
    auto after = sizes.upper_bound(static_cast<const char*>(data));
    return after != sizes.begin() && data < std::prev(after)->first + std::prev(after)->second;
  }

 private:
  static inline std::mutex mutex;
  static inline auto& sizes = *new std::map<const char*, size_t>;

  static void release(void* data) {
    order.synchronize_all();  // torch's own allocator waits for the copies that use a block
    std::lock_guard lock(mutex);
    pinned_bytes -= sizes.extract(static_cast<const char*>(data)).mapped();
    free_cpu(data);
  }
};

inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

}  // namespace sim
