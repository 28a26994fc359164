// Pinned memory is ordinary host memory, whose addresses are noted so that `is_pinned` knows them.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <mutex>
#include <set>

#include "streams.h"

namespace sim {

class PinnedAllocator final : public Allocator {
 public:
  DataPtr allocate(size_t n) override {
    void* data = alloc_cpu(n);
    std::lock_guard lock(mutex);
    addresses.insert(data);
    return {data, data, &release, kCPU};
  }

  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }

  static bool owns(const void* data) {
    std::lock_guard lock(mutex);
    return addresses.count(data);
  }

 private:
  static inline std::mutex mutex;
  static inline std::set<const void*>& addresses = *new std::set<const void*>;

  static void release(void* data) {
    std::lock_guard lock(mutex);
    addresses.erase(data);
    free_cpu(data);
  }
};

inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

}  // namespace sim
