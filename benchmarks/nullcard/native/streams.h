// Streams, events and graphs. A stream or an event is a handle with a moment in `Card::ends`.
#pragma once

#include "card.h"

namespace nullcard {
extern "C" {

int cudaStreamCreate(void** stream) { return new_handle(stream); }
int cudaStreamCreateWithFlags(void** stream) { return new_handle(stream); }
int cudaStreamCreateWithPriority(void** stream) { return new_handle(stream); }
int cudaStreamGetPriority(void* /*stream*/, int* priority) { return answer(priority, 0); }
int cudaStreamSynchronize(void* stream) { return wait_until(end_of(stream)); }
int cudaDeviceSynchronize() { return wait_until(end_of_all()); }

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

int cudaStreamQuery(void* stream) {
  return end_of(stream) <= now() ? cudaSuccess : cudaErrorNotReady;
}

int cudaStreamWaitEvent(void* stream, void* event) {
  Lock lock(card().mutex);
  card().ends[stream] = std::max(end_of(stream), end_of(event));
  return cudaSuccess;
}

int cudaEventCreate(void** event) { return new_handle(event); }
int cudaEventCreateWithFlags(void** event) { return new_handle(event); }
int cudaEventQuery(void* event) { return cudaStreamQuery(event); }
int cudaEventSynchronize(void* event) { return wait_until(end_of(event)); }

int cudaEventDestroy(void* event) {
  Lock lock(card().mutex);
  card().ends.erase(event);
  return cudaSuccess;
}

int cudaEventRecord(void* event, void* stream) {
  Lock lock(card().mutex);
  ++card().events;
  card().ends[event] = std::max(now(), end_of(stream));
  return cudaSuccess;
}

int cudaEventRecordWithFlags(void* event, void* stream) { return cudaEventRecord(event, stream); }

int cudaEventElapsedTime(float* milliseconds, void* start, void* end) {
  return answer(milliseconds, 1e3 * (end_of(end) - end_of(start)));
}

// A graph can be captured and launched, and takes no time.

int cudaStreamIsCapturing(void* stream, int* status) {
  bool is_captured = card().is_capturing && stream == card().captured_stream;
  return answer(status, is_captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

int cudaStreamBeginCapture(void* stream) {
  card().captured_stream = stream;
  card().is_capturing = true;
  return cudaSuccess;
}

int cudaStreamEndCapture(void* /*stream*/, void** graph) {
  card().is_capturing = false;
  return new_handle(graph);
}

int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, void** graph) {
  if (id) *id = card().capture_id;
  if (graph) *graph = &card();
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphInstantiateWithFlags(void** executable) {
  ++card().capture_id;
  return new_handle(executable);
}

int cudaGraphGetNodes(void* /*graph*/, void** /*nodes*/, size_t* count) { return answer(count, 1); }
int cudaGraphLaunch(void* /*executable*/, void* stream) { return enqueue(stream, 0); }

}  // extern "C"
}  // namespace nullcard
