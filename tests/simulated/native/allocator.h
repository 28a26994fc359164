// A caching allocator with CUDA's sizes, so that it rounds, fragments and runs out as CUDA's does.
//
// It reserves segments, and cuts blocks from them by best fit. Those exist only in its books, at
// made-up addresses: the bytes of each tensor come from the host's heap.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "streams.h"

namespace sim {

constexpr size_t MiB = 1 << 20;
constexpr size_t BLOCK_UNIT = 512;
constexpr size_t LARGEST_SMALL_BLOCK = MiB;

inline size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

inline size_t segment_size_for(size_t block_size) {
  if (block_size <= LARGEST_SMALL_BLOCK) return 2 * MiB;
  return block_size < 10 * MiB ? 20 * MiB : round_up(block_size, 2 * MiB);
}

class CachingAllocator final : public DeviceAllocator {
 public:
  size_t capacity = size_t(8) << 30;

  // `label` is the device that the pointer claims to be on, which a CPU kernel needs to be the CPU.
  DataPtr take(size_t requested, Device label) {
    if (!requested) return {nullptr, nullptr, &release, label};
    std::unique_lock lock(mutex);
    size_t address = cut_block(requested);
    size_t size = blocks[address].size;
    void* data = aligned_alloc(BLOCK_UNIT, round_up(requested, BLOCK_UNIT));
    memset(data, 0xff, requested);  // NaN, for whoever reads what nobody wrote
    allocations[data] = {address, requested};
    order.note_use(data, current_stream);
    stats.allocated_bytes[ALL].increase(size);
    stats.requested_bytes[ALL].increase(requested);
    lock.unlock();
    reportMemoryUsageToProfiler(data, size, 0, 0, DEVICE);
    return {data, data, &release, label};
  }

  static void release(void* data);

  DataPtr allocate(size_t n) override { return take(n, DEVICE); }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
  bool initialized() override { return true; }
  void recordStream(const DataPtr&, Stream) override {}

  void emptyCache(MempoolId_t) override {
    std::lock_guard lock(mutex);
    release_unused_segments();
  }

  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    std::lock_guard lock(mutex);
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex) override {
    stats.allocated_bytes[ALL].reset_accumulated();
  }

  void resetPeakStats(DeviceIndex) override {
    stats.allocated_bytes[ALL].reset_peak();
    stats.reserved_bytes[ALL].reset_peak();
    stats.requested_bytes[ALL].reset_peak();
  }

 private:
  static constexpr size_t ALL = 0;  // the statistics over both size classes

  struct Block {
    size_t size;
    size_t segment;  // the address of its segment
    int64_t pool;    // each stream has one for small blocks and one for large ones
    bool is_free;
  };
  struct Allocation {
    size_t address, requested;
  };

  std::mutex mutex;
  std::map<size_t, Block> blocks;                             // by address
  std::set<std::tuple<int64_t, size_t, size_t>> free_blocks;  // pool, size, address
  std::unordered_map<void*, Allocation> allocations;
  CachingDeviceAllocator::DeviceStats stats;
  size_t next_segment = 0;

  // Returns the address of a block that is now in use.
  size_t cut_block(size_t requested) {
    size_t size = round_up(requested, BLOCK_UNIT);
    bool is_large = size > LARGEST_SMALL_BLOCK;
    int64_t pool = 2 * current_stream + is_large;
    auto best = free_blocks.lower_bound({pool, size, 0});
    bool fits = best != free_blocks.end() && std::get<0>(*best) == pool;
    size_t address = fits ? std::get<2>(*best) : reserve(segment_size_for(size), pool, requested);
    Block block = blocks[address];
    remove_free(address);
    // As on CUDA, a large block's rest of up to 1 MiB is not split off, and counts as allocated.
    if (size_t rest = block.size - size; rest > (is_large ? MiB : 0)) {
      add_free(address + size, {rest, block.segment, pool});
      block.size = size;
    }
    block.is_free = false;
    blocks[address] = block;
    return address;
  }

  // Returns the address of a new segment, which is one free block.
  size_t reserve(size_t size, int64_t pool, size_t requested) {
    auto& reserved = stats.reserved_bytes[ALL];
    if (reserved.current + size > capacity) release_unused_segments();
    TORCH_CHECK_WITH(OutOfMemoryError, reserved.current + size <= capacity,
                     "sim out of memory. Tried to allocate ", requested, " bytes; allocated ",
                     stats.allocated_bytes[ALL].current, ", reserved ", reserved.current, " of ",
                     capacity);
    reserved.increase(size);
    add_free(next_segment, {size, next_segment, pool});
    return std::exchange(next_segment, next_segment + size);
  }

  void give_back(void* data) {
    std::unique_lock lock(mutex);
    auto [address, requested] = allocations.extract(data).mapped();
    Block block = blocks.extract(address).mapped();
    order.before_free(data, block.pool / 2);
    int64_t size = block.size;
    stats.allocated_bytes[ALL].decrease(size);
    stats.requested_bytes[ALL].decrease(requested);
    auto can_merge = [&](auto other) {
      return other != blocks.end() && other->second.is_free &&
             other->second.segment == block.segment;
    };
    if (auto next = blocks.find(address + block.size); can_merge(next)) {
      block.size += next->second.size;
      remove_free(next->first);
    }
    if (auto previous = blocks.lower_bound(address);
        previous != blocks.begin() && can_merge(--previous)) {
      block.size += previous->second.size;
      address = previous->first;
      remove_free(address);
    }
    add_free(address, block);
    lock.unlock();
    reportMemoryUsageToProfiler(data, -size, 0, 0, DEVICE);
    free(data);
  }

  void release_unused_segments() {
    for (auto [pool, size, address] : decltype(free_blocks)(free_blocks)) {
      auto next = blocks.find(address + size);
      bool is_first = blocks[address].segment == address;
      bool is_last = next == blocks.end() || next->second.segment != address;
      if (is_first && is_last) {
        remove_free(address);
        stats.reserved_bytes[ALL].decrease(size);
      }
    }
  }

  void add_free(size_t address, Block block) {
    block.is_free = true;
    blocks[address] = block;
    free_blocks.insert({block.pool, block.size, address});
  }

  void remove_free(size_t address) {
    Block block = blocks.extract(address).mapped();
    free_blocks.erase({block.pool, block.size, address});
  }
};

// Neither allocator is ever destroyed, since tensors may outlive the library's statics.
inline CachingAllocator& device_allocator = *new CachingAllocator;

inline void CachingAllocator::release(void* data) {
  if (data) device_allocator.give_back(data);
}

inline thread_local bool in_kernel = false;

// Takes the place of the CPU's allocator, so that what a kernel allocates, workspace included, is
// charged to the device.
struct RoutingAllocator final : Allocator {
  Allocator* host = GetDefaultCPUAllocator();

  DataPtr allocate(size_t n) override {
    return in_kernel ? device_allocator.take(n, kCPU) : host->allocate(n);
  }
  DeleterFnPtr raw_deleter() const override {
    return in_kernel ? &CachingAllocator::release : host->raw_deleter();
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
};

inline RoutingAllocator& routing_allocator = *new RoutingAllocator;

}  // namespace sim
