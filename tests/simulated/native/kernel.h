// The device's one kernel, which runs the CPU's kernel of any op in place, on aliases.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "aliases.h"
#include "generator.h"
#include "pinned.h"

namespace sim {

inline std::atomic<int64_t> launches[2];  // on the default stream, and on all others
inline std::atomic<int64_t> copied_bytes[2];  // to the device, and to the host

// Their results, or the sizes of those, have to reach the host.
const std::set<std::string> WAITING_OPS{"aten::_local_scalar_dense", "aten::equal", "aten::nonzero",
                                        "aten::masked_select", "aten::_unique2"};

// These give a stream nothing to do.
const std::set<std::string> LAYOUT_OPS{"aten::empty", "aten::empty_strided", "aten::set_",
                                       "aten::view",  "aten::as_strided",    "aten::_reshape_alias"};

// Under another timing than "at once", hands a side stream's plain copy over to `order`.
inline bool copies_in_its_own_time(const at::Tensor& to, const at::Tensor& from, bool is_download) {
  const at::Tensor &there = is_download ? to : from, &here = is_download ? from : to;
  bool is_plain = to.is_contiguous() && from.is_contiguous() && to.dtype() == from.dtype() &&
                  to.numel() == from.numel() && PinnedAllocator::owns(there.const_data_ptr());
  if (order.timing == Timing::AtOnce || current_stream == 0 || !is_plain) return false;
  order.copy({to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes(), here.storage().data(),
              is_download},
             current_stream);
  return true;
}

template <class Function>
IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), function));
  return list;
}

// Hides the ops that a CPU kernel calls from autograd, autocast and dispatch modes.
struct ScopedKernel {
  bool was_in_kernel = std::exchange(in_kernel, true);
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  impl::ExcludeDispatchKeyGuard unobserved{autocast_dispatch_keyset | python_ks};

  ~ScopedKernel() { in_kernel = was_in_kernel; }
};

inline void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  size_t first = stack->size() - op.schema().arguments().size();
  Aliases aliases;
  at::Generator generator = default_generator();
  for (size_t i = first; i < stack->size(); ++i) {
    IValue& argument = (*stack)[i];
    if (argument.isDevice()) {
      argument = Device(kCPU);
    } else if (argument.isStorage()) {
      argument = aliases.to_host(argument.toStorage());
    } else if (argument.isGenerator()) {
      generator = std::exchange(argument, IValue()).toGenerator();
      TORCH_CHECK(generator.device().type() == SIM, "Expected a 'sim' device type for generator");
    } else {
      argument = map_tensors(argument, [&](const at::Tensor& t) { return aliases.to_host(t); });
    }
  }

  bool is_copy = name == "aten::copy_";
  bool may_mix_devices = is_copy || name.find("index") != std::string::npos;
  TORCH_CHECK(may_mix_devices || !aliases.has_host_input,
              "Expected all tensors to be on the same device, but found sim:0 and cpu in ", name);
  bool is_transfer = is_copy && aliases.tensors.size() == 1;
  bool is_download = is_transfer && !(*stack)[first].toTensor().is_same(aliases.tensors[0].second);
  bool is_blocking_transfer = is_transfer && !stack->back().toBool();
  host_waits += is_blocking_transfer || WAITING_OPS.count(name);
  ++launches[current_stream != 0];
  if (is_transfer) copied_bytes[is_download] += (*stack)[first].toTensor().nbytes();

  if (is_transfer && !is_blocking_transfer &&
      copies_in_its_own_time((*stack)[first].toTensor(), (*stack)[first + 1].toTensor(),
                             is_download)) {
    stack->resize(first + 1);
  } else {
    if (!LAYOUT_OPS.count(name)) {
      order.before_kernel(current_stream);
      for (auto& [device, _] : aliases.storages) order.note_use(device.data(), current_stream);
    }
    if (is_blocking_transfer) order.synchronize(order.now(current_stream));
    std::optional<ScopedDraw> draw;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) draw.emplace(generator);
    ScopedKernel kernel;
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }

  aliases.write_back();
  if (is_download) return;
  for (size_t i = first; i < stack->size(); ++i)
    (*stack)[i] =
        map_tensors((*stack)[i], [&](const at::Tensor& t) { return aliases.to_device(t); });
}

}  // namespace sim
