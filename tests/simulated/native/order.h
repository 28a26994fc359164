// What the streams' waits put in order, and copies that take all the freedom that is left.
//
// Kernels end before they return. So a missing wait would never show, but for two other timings of
// a side stream's copies from and to pinned memory:
//
//     late     it runs only when something that has waited for it does
//     early    it runs before all that it has not waited for, and so finds or leaves garbage
//
// Either counts a race, and gives NaN where a real device might give anything.
#pragma once

#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

namespace sim {

enum class Timing { AtOnce, Late, Early };

// For each stream, how many of its kernels come before some moment.
struct Clock : std::map<int64_t, int64_t> {
  void advance_to(const Clock& other) {
    for (auto [stream, tick] : other) (*this)[stream] = std::max((*this)[stream], tick);
  }
};

struct Copy {
  void* to;
  const void* from;
  size_t nbytes;
  const void* allocation;  // the start of the device's end
  bool is_download;
  Clock clock;
};

class Order {
 public:
  Timing timing = Timing::AtOnce;
  int64_t races = 0;

  Clock now(int64_t stream) {
    std::lock_guard lock(mutex);
    return clocks[stream];
  }

  void wait(int64_t stream, const Clock& event) {
    std::lock_guard lock(mutex);
    clocks[stream].advance_to(event);
  }

  // The host has waited, so whatever it launches next comes later.
  void synchronize(Clock event) {
    std::lock_guard lock(mutex);
    run_until(event);
    for (auto& [_, clock] : clocks) clock.advance_to(event);
  }

  void synchronize_all() {
    std::lock_guard lock(mutex);
    Clock all;
    for (auto& [_, clock] : clocks) all.advance_to(clock);
    synchronize(all);
  }

  void before_kernel(int64_t stream) {
    std::lock_guard lock(mutex);
    run_until(clocks[stream]);
    ++clocks[stream][stream];
  }

  // A new block counts as used, since the stream's last kernel may still work in its memory.
  void note_use(const void* allocation, int64_t stream) {
    std::lock_guard lock(mutex);
    last_uses[allocation] = {stream, clocks[stream][stream]};
  }

  void copy(Copy copy, int64_t stream) {
    std::lock_guard lock(mutex);
    ++clocks[stream][stream];
    copy.clock = clocks[stream];
    if (timing == Timing::Late) return pending[stream].push_back(copy);
    auto [user, tick] = last_uses[copy.allocation];
    copy.clock[user] >= tick ? run(copy) : spoil(copy);
  }

  // The stream that owns the block may use it again at once.
  void before_free(const void* allocation, int64_t owner) {
    std::lock_guard lock(mutex);
    last_uses.erase(allocation);
    if (timing != Timing::Late) return;
    run_until(clocks[owner]);
    for (auto& [_, copies] : pending) {
      for (Copy& copy : copies) {
        if (copy.allocation != allocation || !copy.nbytes) continue;
        spoil(copy);
        copy.nbytes = 0;
      }
    }
  }

 private:
  std::recursive_mutex mutex;
  std::map<int64_t, Clock> clocks;
  std::map<int64_t, std::deque<Copy>> pending;
  std::unordered_map<const void*, std::pair<int64_t, int64_t>> last_uses;

  void run_until(Clock moment) {
    for (auto& [stream, copies] : pending) {
      while (!copies.empty() && copies.front().clock[stream] <= moment[stream]) {
        Copy copy = copies.front();
        copies.pop_front();
        --copy.clock[stream];
        run_until(copy.clock);
        run(copy);
      }
    }
  }

  static void run(const Copy& copy) { memcpy(copy.to, copy.from, copy.nbytes); }

  void spoil(const Copy& copy) {
    memset(copy.to, 0xff, copy.nbytes);
    ++races;
  }
};

inline Order& order = *new Order;

}  // namespace sim
