// Counting what a thread takes from torch's CPU allocator, which keeps no statistics of its own.
//
// While any tally is open, a thin allocator stands in front of torch's. It hands out the very same
// blocks, and notes which tallies each of them counts for. A profiler could tell the same, but a
// thread has only one, and that is the user's.

#pragma once

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace memfit {

struct Count {
  int64_t current = 0;
  int64_t peak = 0;
  bool is_open = true;
};

using Counts = std::vector<std::shared_ptr<Count>>;

class CountingAllocator final : public c10::Allocator {
 public:
  // Never destroyed: tensors may be freed while the process ends.
  static CountingAllocator& get() {
    static auto* allocator = new CountingAllocator;
    return *allocator;
  }

  static Counts& of_this_thread() {
    thread_local Counts counts;
    return counts;
  }

  c10::DataPtr allocate(size_t nbytes) override {
    c10::DataPtr block = inner_->allocate(nbytes);
    Counts& counts = of_this_thread();
    if (counts.empty() || !block) {
      return block;
    }
    std::lock_guard lock(mutex);
    std::erase_if(counts, [](const auto& count) { return !count->is_open; });
    for (const auto& count : counts) {
      count->current += nbytes;
      count->peak = std::max(count->peak, count->current);
    }
    blocks_[block.get()] = {nbytes, counts};
    void* data = block.release_context();
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    inner_->copy_data(to, from, nbytes);
  }

  // False if the program has an allocator of its own, which is then left alone.
  bool install() {
    if (c10::GetCPUAllocator() == inner_) {
      c10::SetCPUAllocator(this);
    }
    users_ += c10::GetCPUAllocator() == this;
    return c10::GetCPUAllocator() == this;
  }

  void uninstall() {
    if (--users_ == 0 && c10::GetCPUAllocator() == this) {
      c10::SetCPUAllocator(inner_);
    }
  }

  std::mutex mutex;

 private:
  struct Block {
    size_t nbytes;
    Counts counts;
  };

  static void release(void* data) {
    CountingAllocator& self = get();
    {
      std::lock_guard lock(self.mutex);
      if (auto block = self.blocks_.find(data); block != self.blocks_.end()) {
        for (const auto& count : block->second.counts) {
          count->current -= block->second.nbytes;
        }
        self.blocks_.erase(block);
      }
    }
    self.inner_->raw_deallocate(data);
  }

  c10::Allocator* inner_ = c10::GetDefaultCPUAllocator();
  std::unordered_map<void*, Block> blocks_;
  int users_ = 0;
};

// The bytes that some threads have allocated since it was made, and that are not yet freed.
class Tally {
 public:
  Tally() {
    std::lock_guard lock(allocator_.mutex);
    count_->is_open = allocator_.install();
  }

  Tally(const Tally&) = delete;

  ~Tally() { close(); }

  bool is_open() const { return count_->is_open; }

  void count_this_thread() {
    Counts& counts = CountingAllocator::of_this_thread();
    if (std::find(counts.begin(), counts.end(), count_) == counts.end()) {
      counts.push_back(count_);
    }
  }

  // The bytes now, and the most since the last reading.
  std::pair<int64_t, int64_t> read() {
    std::lock_guard lock(allocator_.mutex);
    return {count_->current, std::exchange(count_->peak, count_->current)};
  }

  void close() {
    std::lock_guard lock(allocator_.mutex);
    if (std::exchange(count_->is_open, false)) {
      allocator_.uninstall();
    }
  }

 private:
  CountingAllocator& allocator_ = CountingAllocator::get();
  std::shared_ptr<Count> count_ = std::make_shared<Count>();
};

}  // namespace memfit
