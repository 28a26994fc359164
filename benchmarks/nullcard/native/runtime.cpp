// The library that is preloaded in place of CUDA's, and what Python and `costs.cpp` ask of it.
#include "device.h"
#include "kernels.h"
#include "libraries.h"
#include "memory.h"
#include "streams.h"

namespace nullcard {
extern "C" {

long nullcard_launches() { return card().launches; }
long nullcard_waits() { return card().waits; }
long nullcard_events() { return card().events; }
long nullcard_failures() { return card().failures; }
long nullcard_uploaded() { return card().uploaded; }
long nullcard_downloaded() { return card().downloaded; }
long nullcard_pinned_bytes() { return card().pinned_bytes; }
long nullcard_pinnable() { return card().pinnable; }
long nullcard_capacity() { return card().capacity; }
void nullcard_set_capacity(long bytes) { card().capacity = bytes; }
void nullcard_set_pinnable(long bytes) { card().pinnable = bytes; }

long nullcard_kernels_of_thread() { return kernels_of_thread; }

void nullcard_lengthen_last_kernel(double seconds) {
  Lock lock(card().mutex);
  card().ends[stream_of_last_kernel] += seconds;
}

}  // extern "C"
}  // namespace nullcard
