// cuBLAS and cuDNN. Each product, convolution and batch norm is one launch.
#pragma once

#include <cudnn_version.h>
#include <library_types.h>

#include <cstdint>

#include "card.h"

namespace nullcard {

// torch sets it before each call.
inline thread_local void* library_stream = nullptr;

extern "C" {

// cuBLAS

int cublasCreate_v2(void** handle) { return new_handle(handle); }
int cublasLtMatmulDescCreate(void** handle) { return new_handle(handle); }
int cublasLtMatmulPreferenceCreate(void** handle) { return new_handle(handle); }
int cublasLtMatrixLayoutCreate(void** handle) { return new_handle(handle); }

int cublasLtMatmul() { return launch(library_stream); }
int cublasGemmEx() { return launch(library_stream); }
int cublasGemmStridedBatchedEx() { return launch(library_stream); }
int cublasSgemm_v2() { return launch(library_stream); }
int cublasSgemmStridedBatched() { return launch(library_stream); }
int cublasSgemmEx() { return launch(library_stream); }
int cublasSgemv_v2() { return launch(library_stream); }

size_t cublasLtGetVersion() { return 10 * TORCH_CUDA_VERSION; }

int cublasSetStream_v2(void* /*handle*/, void* stream) { return answer(&library_stream, stream); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* algorithms_found) {
  return answer(algorithms_found, 1);
}

// cuDNN

int cudnnCreate(void** handle) { return new_handle(handle); }
int cudnnCreateTensorDescriptor(void** handle) { return new_handle(handle); }
int cudnnCreateFilterDescriptor(void** handle) { return new_handle(handle); }
int cudnnCreateConvolutionDescriptor(void** handle) { return new_handle(handle); }
int cudnnBackendCreateDescriptor(int /*type*/, void** handle) { return new_handle(handle); }

int cudnnBackendExecute() { return launch(library_stream); }
int cudnnBatchNormalizationBackwardEx() { return launch(library_stream); }
int cudnnBatchNormalizationForwardInference() { return launch(library_stream); }
int cudnnBatchNormalizationForwardTrainingEx() { return launch(library_stream); }

int cudnnSetStream(void* /*handle*/, void* stream) { return answer(&library_stream, stream); }
int cudnnGetStream(void* /*handle*/, void** stream) { return answer(stream, library_stream); }
size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return TORCH_CUDA_VERSION; }
const char* cudnnGetErrorString() { return "error"; }
void cudnnGetLastErrorString(char* text) { *text = 0; }

int cudnnGetProperty(int which, int* value) {
  if (which == MAJOR_VERSION) return answer(value, CUDNN_MAJOR);
  return answer(value, which == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL);
}

// Each convolution has one engine, with no notes, no knobs and no workspace.
int cudnnBackendGetAttribute(void* /*descriptor*/, int name, int type, int64_t room, int64_t* count,
                             void* value) {
  // Of `cudnnBackendAttributeType_t` and `cudnnBackendAttributeName_t`.
  constexpr int TYPE_INT64 = 3, TYPE_INT32 = 23, TYPE_CHAR = 24;
  constexpr int KNOB_CHOICES = 302, ENGINE_GLOBAL_COUNT = 802;
  constexpr int ENGINE_KNOB_INFO = 1302, ENGINE_BEHAVIOR_NOTE = 1305;

  bool is_list_of_engine = name >= ENGINE_KNOB_INFO && name <= ENGINE_BEHAVIOR_NOTE;
  if (count) *count = is_list_of_engine || name == KNOB_CHOICES ? 0 : 1;
  if (!value || !room) return cudaSuccess;
  if (type == TYPE_INT64) *static_cast<int64_t*>(value) = name == ENGINE_GLOBAL_COUNT ? 1 : 0;
  if (type == TYPE_INT32) *static_cast<int32_t*>(value) = 0;
  if (type == TYPE_CHAR) *static_cast<char*>(value) = 0;
  return cudaSuccess;
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void*, int, int, void*, void*, void*,
                                                             void*, void*, size_t* bytes) {
  return answer(bytes, 0);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void*, int, int, void*, void*, void*, void*,
                                                      void*, void*, void*, size_t* bytes) {
  return answer(bytes, 0);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void*, int, int, void*, void*,
                                                         size_t* bytes) {
  return answer(bytes, 0);
}

}  // extern "C"
}  // namespace nullcard
