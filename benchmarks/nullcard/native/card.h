// The state of the null card, and its clocks.
//
// Each stream has a clock: the moment at which its queued work would end on the modelled card.
// Waiting for a stream sleeps until then. So wall-clock times show how host, kernels and copies
// overlap. `costs.cpp` says how long the kernels of each op take.
//
// The other files define functions of CUDA's libraries under their own names, and the loader finds
// these first. Handles are `void*`, and arguments at the end that are not needed are left out.
#pragma once

#include <driver_types.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "model.h"

namespace nullcard {

// The size of each block, by its first address.
using Blocks = std::map<char*, size_t>;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Card {
  std::recursive_mutex mutex;

  Blocks device_blocks, pinned_blocks;
  long capacity = setting("NULLCARD_GIB", 24) * (1L << 30);
  long used = 0;
  long pinnable = 1L << 50;
  long pinned_bytes = 0;
  // Of `used`, what came from `cudaMallocAsync`.
  long pool_used = 0;
  long pool_peak = 0;

  // When the work of each stream ends, and when each event happens.
  std::unordered_map<void*, double> ends;
  // The link to the host carries one copy at a time in each direction.
  double upload_end = 0;
  double download_end = 0;
  // When each of the latest launches ends.
  std::array<double, QUEUE_DEPTH> queue = {};

  long launches = 0;
  long waits = 0;
  long events = 0;
  long failures = 0;
  long uploaded = 0;
  long downloaded = 0;

  long last_handle = 0x1000;
  bool is_capturing = false;
  void* captured_stream = nullptr;
  long capture_id = 1;
};

// Never destroyed, since torch's libraries call in while they load and while the process ends.
inline Card& card() {
  static Card* one = new Card;
  return *one;
}

inline thread_local int last_error = cudaSuccess;
inline thread_local long kernels_of_thread = 0;
inline thread_local void* stream_of_last_kernel = nullptr;

inline double now() {
  using namespace std::chrono;
  return duration<double>(steady_clock::now().time_since_epoch()).count();
}

// A sleep overshoots by more than a launch takes, so the last part is spent spinning.
inline void sleep_until(double moment) {
  constexpr double SPIN_SECONDS = 200e-6;
  double asleep = moment - now() - SPIN_SECONDS;
  if (asleep > 0) std::this_thread::sleep_for(std::chrono::duration<double>(asleep));
  while (now() < moment) continue;
}

inline double end_of(void* stream_or_event) {
  Lock lock(card().mutex);
  return card().ends[stream_or_event];
}

inline double end_of_all() {
  Lock lock(card().mutex);
  double last = 0;
  for (const auto& entry : card().ends) last = std::max(last, entry.second);
  return last;
}

// A synchronization, which is counted.
inline int wait_until(double moment) {
  {
    Lock lock(card().mutex);
    ++card().waits;
  }
  sleep_until(moment);
  return cudaSuccess;
}

// The host pays for the launch, and can't run further ahead than the queue is deep.
// A copy also waits for the link, and holds it until it ends.
inline int enqueue(void* stream, double seconds, double* link_end = nullptr) {
  double returns = now() + LAUNCH_SECONDS;
  {
    Lock lock(card().mutex);
    double& end = card().ends[stream];
    double& slot = card().queue[card().launches++ % QUEUE_DEPTH];
    returns = std::max(returns, slot);
    double start = std::max({returns, end, link_end ? *link_end : 0});
    end = start + KERNEL_SECONDS + seconds;
    slot = end;
    if (link_end) *link_end = end;
  }
  sleep_until(returns);
  return cudaSuccess;
}

// A kernel of an ATen op. Its time is added when the op returns.
inline int launch(void* stream) {
  ++kernels_of_thread;
  stream_of_last_kernel = stream;
  return enqueue(stream, 0);
}

// The end of a function that has one result.
template <typename Result, typename Value>
int answer(Result* result, Value value) {
  *result = value;
  return cudaSuccess;
}

inline int new_handle(void** handle) {
  Lock lock(card().mutex);
  card().last_handle += 16;
  return answer(handle, reinterpret_cast<void*>(card().last_handle));
}

}  // namespace nullcard
