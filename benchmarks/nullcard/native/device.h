// What the card says of itself, to the runtime's callers and to the driver's. Its limits are an
// A100's.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <utility>

#include "card.h"

namespace nullcard {

// The driver numbers its attributes as the runtime does.
inline int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY:
      return 1024;
    case cudaDevAttrMaxBlockDimZ:
      return 64;
    case cudaDevAttrMaxGridDimX:
      return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return 163 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return 164 << 10;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 65536;
    case cudaDevAttrMultiProcessorCount:
      return 108;
    case cudaDevAttrL2CacheSize:
      return 40 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrComputeCapabilityMajor:
      return setting("NULLCARD_ARCH", 8);
    case cudaDevAttrComputeCapabilityMinor:
      return 0;
    default:
      return 1;
  }
}

inline int succeed() { return cudaSuccess; }

extern "C" {

int cudaGetDeviceCount(int* count) { return answer(count, 1); }
int cudaGetDevice(int* device) { return answer(device, 0); }
int cudaDriverGetVersion(int* version) { return answer(version, TORCH_CUDA_VERSION); }
int cudaRuntimeGetVersion(int* version) { return answer(version, TORCH_CUDA_VERSION); }
int cudaDeviceGetAttribute(int* value, int which) { return answer(value, attribute(which)); }

int cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorString(int error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "error";
}
const char* cudaGetErrorName(int error) { return cudaGetErrorString(error); }

int cudaGetDeviceProperties(cudaDeviceProp* found) {
  *found = {};
  std::strcpy(found->name, "Null card");
  found->totalGlobalMem = card().capacity;
  found->major = attribute(cudaDevAttrComputeCapabilityMajor);
  found->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  found->warpSize = attribute(cudaDevAttrWarpSize);
  found->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  found->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  found->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  for (int axis = 0; axis < 3; ++axis) {
    found->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    found->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  found->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  found->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  found->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  found->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  found->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  found->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  found->memoryBusWidth = 384;
  found->unifiedAddressing = 1;
  return cudaSuccess;
}

// torch looks the driver's functions up by name.
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                     unsigned long long /*flags*/, int* status) {
  if (status) *status = cudaDriverEntryPointSuccess;
  void* found = dlsym(RTLD_DEFAULT, name);
  return answer(function, found ? found : reinterpret_cast<void*>(succeed));
}

// NVRTC is the real one. Told that there is no device, it compiles without asking anything more.
int cuInit() { return cudaErrorNoDevice; }
int cuGetExportTable() { return cudaErrorNoDevice; }

int cuCtxGetCurrent(void** context) { return answer(context, &card()); }
int cuCtxGetDevice(int* device) { return cudaGetDevice(device); }
int cuCtxGetLimit(size_t* limit) { return answer(limit, 1 << 20); }
int cuDeviceGet(int* device, int index) { return answer(device, index); }
int cuDeviceGetCount(int* count) { return cudaGetDeviceCount(count); }
int cuDeviceGetAttribute(int* value, int which) { return cudaDeviceGetAttribute(value, which); }
int cuDevicePrimaryCtxRetain(void** context) { return cuCtxGetCurrent(context); }
int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuGetErrorString(int error, const char** text) {
  return answer(text, cudaGetErrorString(error));
}

int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, 1);
}

}  // extern "C"
}  // namespace nullcard
