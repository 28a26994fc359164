// How long the modelled card takes for each ATen op: the bytes of its tensors at the memory's
// bandwidth, or for products, convolutions and attention the arithmetic, if that takes longer.
//
// A launch doesn't say what its kernel does. So this watches ops as the profiler does, and adds the
// op's time to its last kernel. It links to torch, so it is a library apart from the runtime.
#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <string_view>
#include <utility>

#include "model.h"

extern "C" long nullcard_kernels_of_thread();
extern "C" void nullcard_lengthen_last_kernel(double seconds);

namespace nullcard {
namespace {

using Values = c10::ArrayRef<const c10::IValue>;

// How many of this thread's kernels belong to ops that have returned.
thread_local long charged = 0;
// The count of this thread's kernels at which the last attention op began.
thread_local long last_attention = -1;

// What is known of an op when it begins.
struct Op : at::ObserverContext {
  double input_bytes = 0;
  double arithmetic_seconds = 0;
  // A forward convolution's arithmetic depends on the size of its result.
  double seconds_per_output = 0;
  long kernels_before = nullcard_kernels_of_thread();
  long charged_before = charged;
};

double bytes_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda() || !tensor.has_storage() || tensor.is_nested())
    return 0;
  // A wrapper subclass is charged for the ops on what it holds.
  if (tensor.unsafeGetTensorImpl()->is_python_dispatch()) return 0;
  // An expanded tensor has more elements than memory.
  return std::min<double>(tensor.numel() * tensor.itemsize(), tensor.storage().nbytes());
}

double bytes_of(Values values) {
  double total = 0;
  for (const auto& value : values) {
    if (value.isTensor()) total += bytes_of(value.toTensor());
    if (value.isTensorList())
      for (const auto& item : value.toListRef()) total += bytes_of(item.toTensor());
  }
  return total;
}

double rate_of(const at::Tensor& tensor) {
  return tensor.itemsize() > 2 ? SINGLE_FLOPS : HALF_FLOPS;
}

bool is_attention(std::string_view name) { return name.starts_with("aten::_scaled_dot_product_"); }

bool reads_few_elements(std::string_view name) {
  return name == "aten::embedding" || name == "aten::index_select" || name == "aten::gather" ||
         name == "aten::index" || name == "aten::nll_loss_forward";
}

double product_seconds(const at::Tensor& left, const at::Tensor& right) {
  return 2.0 * left.numel() * right.size(-1) / rate_of(left);
}

// Forward takes two products and backward five. A causal mask spares half of each.
double attention_seconds(const at::RecordFunction& call) {
  bool is_backward = std::string_view(call.name()).ends_with("backward");
  Values operands = call.inputs().slice(is_backward ? 1 : 0);
  const auto& query = operands[0].toTensor();
  const auto& key = operands[1].toTensor();
  double flops = (is_backward ? 5 : 2) * 2.0 * query.numel() * key.size(-2);
  auto is_causal = call.operator_schema()->argumentIndexWithName("is_causal");
  if (is_causal && call.inputs()[*is_causal].toBool()) flops /= 2;
  return flops / rate_of(query) / ATTENTION_EFFICIENCY;
}

double convolution_seconds_per_output(const at::Tensor& weight) {
  return 2.0 * weight.numel() / weight.size(0) / rate_of(weight) / CONVOLUTION_EFFICIENCY;
}

// The input's gradient and the weight's each cost what the forward pass does.
double convolution_backward_seconds(Values inputs) {
  bool is_transposed = inputs[7].toBool();
  const auto& output = inputs[is_transposed ? 1 : 0].toTensor();
  auto wanted = inputs.back().toBoolList();
  int gradients = wanted.get(0) + wanted.get(1);
  return gradients * output.numel() * convolution_seconds_per_output(inputs[2].toTensor());
}

std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& call) {
  auto op = std::make_unique<Op>();
  Values inputs = call.inputs();
  op->input_bytes = bytes_of(inputs);
  if (!op->input_bytes) return op;

  std::string_view name = call.name();
  if (name == "aten::mm" || name == "aten::bmm") {
    op->arithmetic_seconds = product_seconds(inputs[0].toTensor(), inputs[1].toTensor());
  } else if (name == "aten::addmm" || name == "aten::addmm_" || name == "aten::baddbmm") {
    op->arithmetic_seconds = product_seconds(inputs[1].toTensor(), inputs[2].toTensor());
  } else if (is_attention(name) && !name.ends_with("math")) {
    op->arithmetic_seconds = attention_seconds(call);
  } else if (name == "aten::cudnn_convolution" || name == "aten::cudnn_convolution_transpose") {
    op->seconds_per_output = convolution_seconds_per_output(inputs[1].toTensor());
  } else if (name == "aten::convolution_backward") {
    op->arithmetic_seconds = convolution_backward_seconds(inputs);
  } else if (reads_few_elements(name)) {
    op->input_bytes = 0;
  }
  return op;
}

void after(const at::RecordFunction& call, at::ObserverContext* context) {
  const auto& op = *static_cast<Op*>(context);
  long kernels = nullcard_kernels_of_thread() - op.kernels_before;
  long kernels_of_inner_ops = charged - op.charged_before;
  long own_kernels = kernels - kernels_of_inner_ops;
  charged += own_kernels;
  if (!kernels) return;

  std::string_view name = call.name();
  if (is_attention(name)) {
    // An inner op launches its kernel, but this one knows the arithmetic. Under a dispatch mode it
    // is seen twice, one call inside the other, and must be charged once.
    if (std::exchange(last_attention, op.kernels_before) == op.kernels_before) return;
  } else if (!own_kernels) {
    return;
  }

  Values outputs(call.outputs().data(), call.outputs().size());
  double moved = 0;
  if (own_kernels) {
    // The result of `copy_` is among its inputs, and is not read.
    moved = op.input_bytes + (name.ends_with("copy_") ? 0 : bytes_of(outputs));
  }
  double arithmetic = op.arithmetic_seconds;
  if (op.seconds_per_output && !outputs.empty())
    arithmetic = op.seconds_per_output * outputs[0].toTensor().numel();
  nullcard_lengthen_last_kernel(std::max(moved / MEMORY_BANDWIDTH, arithmetic));
}

}  // namespace

extern "C" void nullcard_start_costs() {
  at::addGlobalCallback(at::RecordFunctionCallback(before, after)
                            .needsInputs(true)
                            .needsOutputs(true)
                            .scopes({at::RecordScope::FUNCTION}));
}

}  // namespace nullcard
