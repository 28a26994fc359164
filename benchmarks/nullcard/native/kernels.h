// Launches: of torch's own kernels through the runtime, and of Triton's through the driver.
#pragma once

#include "card.h"
#include "device.h"

namespace nullcard {

// What stands between `<<<` and `>>>`, on its way to the launch.
struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};
inline thread_local Configuration configuration;

// The first fields of the driver's `CUlaunchConfig`.
struct DriverConfiguration {
  dim3 grid, block;
  unsigned shared_bytes;
  void* stream;
};

// No ATen op tells what a Triton kernel does. It is taken to move 64 bytes for each thread.
inline int launch_triton(void* stream, dim3 grid, unsigned threads_in_block) {
  double threads = 1.0 * grid.x * grid.y * grid.z * threads_in_block;
  return enqueue(stream, 64 * threads / MEMORY_BANDWIDTH);
}

constexpr int REGISTERS_OF_A_KERNEL = 32;

extern "C" {

// Calls that nvcc puts around each kernel.

void** __cudaRegisterFatBinary() {
  static void* binary;
  return &binary;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  configuration = {grid, block, shared_bytes, stream};
  return cudaSuccess;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  return answer(stream, configuration.stream);
}

int __cudaGetKernel(const void** kernel, const void* function) { return answer(kernel, function); }

int __cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, void* stream) {
  return launch(stream);
}

// The runtime

int cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, void* stream) {
  return launch(stream);
}
int cudaLaunchKernelExC(const cudaLaunchConfig_t* config) { return launch(config->stream); }

int cudaFuncGetAttributes(cudaFuncAttributes* found) {
  *found = {};
  found->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  found->numRegs = REGISTERS_OF_A_KERNEL;
  found->ptxVersion = 10 * attribute(cudaDevAttrComputeCapabilityMajor);
  found->binaryVersion = found->ptxVersion;
  return cudaSuccess;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* /*kernel*/,
                                                  int threads) {
  return answer(blocks, attribute(cudaDevAttrMaxThreadsPerMultiProcessor) / threads);
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                           int threads) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads);
}

// The driver

int cuModuleLoad(void** module) { return new_handle(module); }
int cuModuleLoadData(void** module) { return new_handle(module); }
int cuModuleGetFunction(void** function) { return new_handle(function); }

int cuFuncGetAttribute(int* value, int which) {
  constexpr int MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4;  // of `CUfunction_attribute`
  if (which == MAX_THREADS_PER_BLOCK)
    return answer(value, attribute(cudaDevAttrMaxThreadsPerBlock));
  return answer(value, which == NUM_REGS ? REGISTERS_OF_A_KERNEL : 0);
}

int cuLaunchKernel(void* /*function*/, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned /*block_y*/, unsigned /*block_z*/,
                   unsigned /*shared_bytes*/, void* stream) {
  return launch_triton(stream, {grid_x, grid_y, grid_z}, block_x);
}

int cuLaunchKernelEx(const DriverConfiguration* config) {
  return launch_triton(config->stream, config->grid, config->block.x);
}

}  // extern "C"
}  // namespace nullcard
