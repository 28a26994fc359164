// Device memory is address space that nobody touches, so a step of 80 GiB needs no RAM.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

#include "card.h"

namespace nullcard {

// Aligned as CUDA's large blocks are. Null if the system refuses.
inline char* map_addresses(size_t bytes) {
  constexpr size_t ALIGNMENT = 2 << 20;
  const size_t page = getpagesize();
  const size_t length = (bytes + page - 1) / page * page;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* mapped = mmap(nullptr, length + ALIGNMENT, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const size_t lead = -reinterpret_cast<uintptr_t>(mapped) % ALIGNMENT;
  char* start = static_cast<char*>(mapped) + lead;
  if (lead) munmap(mapped, lead);
  munmap(start + length, ALIGNMENT - lead);
  return start;
}

// Returns the block's size, or 0 if there is none at `start`.
inline long unmap(Blocks& blocks, char* start) {
  auto block = blocks.extract(start);
  if (!block) return 0;
  munmap(start, block.mapped());
  return block.mapped();
}

inline bool contains(const Blocks& blocks, const char* address) {
  Lock lock(card().mutex);
  auto next = blocks.upper_bound(const_cast<char*>(address));
  if (next == blocks.begin()) return false;
  const auto& [start, bytes] = *std::prev(next);
  return address < start + bytes;
}

inline int out_of_memory() {
  last_error = cudaErrorMemoryAllocation;
  return last_error;
}

// What is read back is zeros, except that a lone byte is true, so comparisons find equality.
// Large results are left as they are, since writing them would take RAM.
inline void make_up_values(char* host, size_t bytes) {
  if (bytes <= 1 << 20) std::memset(host, bytes == 1, bytes);
}

extern "C" {

int cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock(card().mutex);
  *free = std::max(card().capacity - card().used, 0L);
  return answer(total, card().capacity);
}

int cudaMalloc(char** start, size_t bytes) {
  Lock lock(card().mutex);
  bool fits = card().used + static_cast<long>(bytes) <= card().capacity;
  *start = fits ? map_addresses(bytes) : nullptr;
  if (!*start) {
    ++card().failures;
    return out_of_memory();
  }
  card().device_blocks[*start] = bytes;
  card().used += bytes;
  return cudaSuccess;
}

// As on a real card, this waits for all streams.
int cudaFree(char* start) {
  sleep_until(end_of_all());
  Lock lock(card().mutex);
  card().used -= unmap(card().device_blocks, start);
  return cudaSuccess;
}

// The pool of `backend:cudaMallocAsync`. It caches nothing.

int cudaMallocAsync(char** start, size_t bytes) {
  Lock lock(card().mutex);
  if (int error = cudaMalloc(start, bytes)) return error;
  card().pool_used += bytes;
  card().pool_peak = std::max(card().pool_peak, card().pool_used);
  return cudaSuccess;
}

int cudaFreeAsync(char* start) {
  Lock lock(card().mutex);
  long bytes = unmap(card().device_blocks, start);
  card().used -= bytes;
  card().pool_used -= bytes;
  return cudaSuccess;
}

int cudaDeviceGetDefaultMemPool(void** pool) { return new_handle(pool); }

int cudaMemPoolGetAttribute(void* /*pool*/, int which, uint64_t* value) {
  if (which == cudaMemPoolAttrReservedMemHigh || which == cudaMemPoolAttrUsedMemHigh)
    return answer(value, card().pool_peak);
  if (which == cudaMemPoolAttrReservedMemCurrent || which == cudaMemPoolAttrUsedMemCurrent)
    return answer(value, card().pool_used);
  return cudaSuccess;
}

int cudaMemPoolSetAttribute(void* /*pool*/, int which) {
  if (which == cudaMemPoolAttrReservedMemHigh || which == cudaMemPoolAttrUsedMemHigh)
    card().pool_peak = card().pool_used;
  return cudaSuccess;
}

// Pinned memory

int cudaHostRegister(char* start, size_t bytes) {
  sleep_until(now() + bytes / PINNING_RATE);
  Lock lock(card().mutex);
  if (card().pinned_bytes + static_cast<long>(bytes) > card().pinnable) return out_of_memory();
  card().pinned_blocks[start] = bytes;
  card().pinned_bytes += bytes;
  return cudaSuccess;
}

int cudaHostUnregister(char* start) {
  Lock lock(card().mutex);
  if (auto block = card().pinned_blocks.extract(start)) card().pinned_bytes -= block.mapped();
  return cudaSuccess;
}

int cudaHostAlloc(char** start, size_t bytes) {
  *start = map_addresses(bytes);
  if (!*start) return out_of_memory();
  int error = cudaHostRegister(*start, bytes);
  if (error) munmap(*start, bytes);
  return error;
}

int cudaFreeHost(char* start) {
  Lock lock(card().mutex);
  card().pinned_bytes -= unmap(card().pinned_blocks, start);
  return cudaSuccess;
}

int cudaPointerGetAttributes(cudaPointerAttributes* found, const char* address) {
  *found = {};
  if (contains(card().pinned_blocks, address)) found->type = cudaMemoryTypeHost;
  if (contains(card().device_blocks, address)) found->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

// Triton asks for the device's address of each argument.
int cuPointerGetAttribute(uint64_t* value, int /*which*/, uint64_t address) {
  return answer(value, address);
}

// Copies

int cudaMemcpyAsync(char* to, const char* from, size_t bytes, int kind, void* stream) {
  bool is_download = kind == cudaMemcpyDeviceToHost;
  bool is_upload = kind == cudaMemcpyHostToDevice;
  if (!is_download && !is_upload) return enqueue(stream, 2 * bytes / MEMORY_BANDWIDTH);
  {
    Lock lock(card().mutex);
    (is_download ? card().downloaded : card().uploaded) += bytes;
  }
  if (is_download) make_up_values(to, bytes);

  double* link_end = is_download ? &card().download_end : &card().upload_end;
  if (contains(card().pinned_blocks, is_download ? to : from))
    return enqueue(stream, bytes / LINK_BANDWIDTH, link_end);

  // Pageable memory goes through a buffer of the driver's. That takes twice as long, and holds up
  // the host unless the copy is a small upload.
  enqueue(stream, 2 * bytes / LINK_BANDWIDTH, link_end);
  if (is_download || bytes > 64 << 10) sleep_until(end_of(stream));
  return cudaSuccess;
}

int cudaMemcpy(char* to, const char* from, size_t bytes, int kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return wait_until(end_of(nullptr));
}

int cudaMemsetAsync(void* /*start*/, int /*value*/, size_t bytes, void* stream) {
  return enqueue(stream, bytes / MEMORY_BANDWIDTH);
}

}  // extern "C"
}  // namespace nullcard
