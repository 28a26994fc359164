// Hearing each op of a call, from a fallback on the dispatch key `Fake`.
//
// That key lies just above the kernels, and torch itself does not use it. So the listener sees the
// ops that really run, after autograd, autocast, dispatch modes and tensor subclasses. Unlike a
// dispatch mode, it does not make torch's composite ops take other routes.
//
// In torch 2.11 the key lies above dispatch modes. A mode that the model enters could then change
// what an op computes, unheard. So at that point the recorder becomes a mode itself, below that
// one.
//
// An op goes one of three ways:
//
//     a view                       straight to its kernel: it shows in the next op's operands
//     an op that the trace has     through the follower, with no Python unless the step needs it
//     any other                    to the Python recorder
//
// The Python handlers are dispatch modes. One is pushed for just that op, so that torch converts
// the arguments as it does for any mode.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/PyInterpreter.h>

#include "forward.h"

namespace memfit {

using c10::DispatchKey;
using c10::DispatchKeySet;
using Mode = std::shared_ptr<c10::impl::PyObject_TorchDispatchMode>;

constexpr DispatchKey kKey = DispatchKey::Fake;
constexpr bool kIsAboveModes = kKey > DispatchKey::Python;
constexpr DispatchKeySet kBelowKey(DispatchKeySet::FULL_AFTER, kKey);

// An op on its way through the dispatcher.
struct Dispatch {
  const c10::OperatorHandle& op;
  DispatchKeySet keys;
  Stack& stack;

  Values arguments() const { return top_of(stack, op.schema().arguments().size()); }

  void run_kernel() const { op.redispatchBoxed(keys & kBelowKey, &stack); }

  void run_in(const Mode& mode) const {
    using Modes = c10::impl::TorchDispatchModeTLS;
    Modes::push_non_infra_mode_onto_stack(mode);
    auto pop = c10::make_scope_exit([] { Modes::pop_stack(); });
    DispatchKeySet python({DispatchKey::Python, DispatchKey::PythonTLSSnapshot});
    op.redispatchBoxed((keys & kBelowKey) | python, &stack);
  }
};

// Sets a variable until the end of the scope.
template <typename Variable>
auto scoped(Variable& variable, Variable value) {
  Variable before = std::exchange(variable, std::move(value));
  return c10::make_scope_exit([&variable, before] { variable = before; });
}

class Listener : public std::enable_shared_from_this<Listener> {
 public:
  // The ops whose schemas mislead as to whether they are views. Set as the module is loaded.
  static inline std::unordered_map<std::string, bool> is_view_by_name;

  Listener(py::object recorder, py::object python_pack, py::object become_a_mode)
      : recorder_(as_mode(recorder)),
        python_pack_(std::move(python_pack)),
        become_a_mode_(std::move(become_a_mode)) {}

  // `delegate` runs the steps that need Python, and `server` is what handles ask in backward.
  void follow(std::shared_ptr<Call> call, py::object delegate, py::object server) {
    call_ = std::move(call);
    delegate_ = as_mode(delegate);
    server_ = std::move(server);
  }

  // A mode that sees each op before the recorder or the follower, from this step of the trace on.
  void put_in_front(py::object mode, size_t first_step) {
    front_ = as_mode(mode);
    front_from_ = first_step;
  }

  // Calls `function`, and hears its ops. Autograd's threads inherit both the key and the listener.
  py::object run(py::function function) {
    auto before = Objects::contains(name()) ? Objects::get(name()) : nullptr;
    Objects::set(name(), std::make_shared<Attachment>(shared_from_this()));
    auto restore = c10::make_scope_exit([&] { Objects::set(name(), before); });
    modes_outside_ = c10::impl::TorchDispatchModeTLS::stack_len();
    c10::impl::IncludeDispatchKeyGuard hearing(kKey);
    return function();
  }

  // For the mode in front: runs one op so that it reaches the recorder or the follower.
  py::object pass_on(py::function run_op) {
    auto past_front = scoped(is_past_front_, true);
    return hearing(run_op);
  }

  // For a mode's handler, whose own ops are not heard otherwise.
  py::object hearing(py::function function) {
    c10::impl::ForceDispatchKeyGuard restore_keys;
    c10::impl::tls_set_dispatch_key_excluded(kKey, false);
    return function();
  }

  // From now on it hears nothing, and holds nothing.
  void close() {
    is_closed_ = true;
    recorder_ = delegate_ = front_ = nullptr;
    call_ = nullptr;
    server_ = become_a_mode_ = py::none();
  }

  py::object pack_hook(py::handle object) {
    bool is_subclass = THPVariable_Unpack(object.ptr()).key_set().has(DispatchKey::Python);
    if (is_following() && !is_subclass) {
      py::object packed = pack(*call_, object, server_);
      if (!packed.is_none()) {
        return packed;
      }
    }
    return python_pack_(object);
  }

  // A custom Function that is one step comes through no dispatcher. A schema stands for all of them.
  static std::shared_ptr<Arguments> capture_function(const std::vector<Tensor>& inputs,
                                                     const std::string& name) {
    return std::make_shared<Arguments>(function_op(), Stack{inputs, name});
  }

  // Calls `run` unless it returns a surprise. `run` has to call `finish_step`.
  Surprise follow_function(const std::vector<Tensor>& inputs, const std::string& name,
                           py::function run) {
    if (has_failed_) {
      return "an op has failed";
    }
    Tensors operands;
    {
      c10::impl::ExcludeDispatchKeyGuard not_our_own_ops(DispatchKeySet{kKey, DispatchKey::Python});
      if (Surprise surprise = start_step(function_op(), Stack{inputs, name}, operands)) {
        return surprise;
      }
    }
    std::optional<KeepingMarks> marks;
    keep_marks(marks, operands);
    auto delegated = scoped<const Tensors*>(delegated_operands_, &operands);
    run();
    return nullptr;
  }

  // For the delegate, once it has run the kernel of the step that it was given.
  Surprise finish_step(const std::vector<Tensor>& results) {
    return confirm_results(*call_, *delegated_operands_, Tensors(results.begin(), results.end()));
  }

  static void fallback(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    Dispatch dispatch{op, keys, *stack};
    // Whoever hides an op from dispatch modes means to hide it from us too.
    bool is_hidden = c10::impl::tls_is_dispatch_key_excluded(DispatchKey::Python);
    auto* attachment = is_hidden || !Objects::contains(name())
                           ? nullptr
                           : static_cast<Attachment*>(Objects::get(name()).get());
    if (attachment == nullptr || attachment->listener->is_closed_) {
      return dispatch.run_kernel();
    }
    if (kIsAboveModes && attachment->listener->yields_to_a_mode()) {
      return dispatch.run_kernel();
    }
    c10::impl::ExcludeDispatchKeyGuard not_the_kernels_own_ops(kKey);
    attachment->listener->hear(dispatch);
  }

  // Those of the op that the recorder is being given.
  std::shared_ptr<Arguments> arguments;
  // Whether the mode in front has to see views too.
  bool front_sees_views = false;

 private:
  using Objects = at::impl::ThreadLocalPythonObjects;

  // torch passes these objects on to other threads. A plain `thread_local` would stay behind.
  struct Attachment : c10::SafePyObject {
    explicit Attachment(std::shared_ptr<Listener> listener)
        : SafePyObject(Py_NewRef(Py_None), getPyInterpreter()), listener(std::move(listener)) {}
    std::shared_ptr<Listener> listener;
  };

  static const std::string& name() {
    static const std::string name = "memfit";
    return name;
  }

  static Mode as_mode(py::object mode) {
    using Object = c10::impl::PyObject_TorchDispatchMode;
    return std::make_shared<Object>(mode.release().ptr(), getPyInterpreter());
  }

  static const c10::OperatorHandle& function_op() {
    static auto op = c10::Dispatcher::singleton().findSchemaOrThrow("memfit::function", "");
    return op;
  }

  bool is_following() const { return call_ && call_->is_active; }

  bool yields_to_a_mode() {
    if (c10::impl::TorchDispatchModeTLS::stack_len() <= modes_outside_) {
      return false;
    }
    py::gil_scoped_acquire gil;
    py::object become_a_mode = become_a_mode_;  // which closes this listener
    become_a_mode("the model has entered a dispatch mode");
    return true;
  }

  void hear(const Dispatch& dispatch) {
    bool is_for_front = front_ && !std::exchange(is_past_front_, false) &&
                        (!is_following() || call_->steps_done >= front_from_);
    bool is_view = touches_no_data(dispatch.op) && !c10::InferenceMode::is_enabled();
    if (is_view && !(is_for_front && front_sees_views)) {
      run_view(dispatch);
    } else if (is_for_front) {
      record(dispatch, front_);
    } else if (is_following()) {
      follow_step(dispatch);
    } else {
      record(dispatch, recorder_);
    }
  }

  // `OpInfo.is_view` is the reference.
  static bool touches_no_data(const c10::OperatorHandle& op) {
    const std::string& name = op.operator_name().name;
    if (auto known = is_view_by_name.find(name); known != is_view_by_name.end()) {
      return known->second;
    }
    bool aliases = false, writes = false;
    for (const c10::Argument& argument : op.schema().arguments()) {
      if (const c10::AliasInfo* alias = argument.alias_info()) {
        aliases = true;
        writes |= alias->isWrite();
      }
    }
    return aliases && name.starts_with("aten::") && (!writes || op.hasTag(at::Tag::inplace_view));
  }

  // On a backend with a generic fallback, even a view asks for a writable pointer.
  static void run_view(const Dispatch& dispatch) {
    KeepingMarks marks;
    const IValue& base = dispatch.arguments().front();
    if (base.isTensor() && base.toTensor().has_storage()) {
      marks.keep(base.toTensor());
    }
    dispatch.run_kernel();
  }

  void record(const Dispatch& dispatch, Mode mode) {
    auto captured = std::make_shared<Arguments>(dispatch.op, dispatch.arguments());
    auto showing = scoped(arguments, std::move(captured));
    dispatch.run_in(mode);
  }

  void deoptimize(Surprise surprise) {
    py::gil_scoped_acquire gil;
    call_->ask("deoptimize", surprise);
  }

  void follow_step(const Dispatch& dispatch) {
    Surprise surprise = has_failed_ ? "an op has failed" : nullptr;
    if (!surprise && call_->thread != std::this_thread::get_id()) {
      surprise = "an op runs on another thread";
    }
    if (!surprise) {
      // It stays set if anything throws. The model may catch the error and go on.
      has_failed_ = true;
      surprise = try_step(dispatch);
      has_failed_ = false;
    }
    if (surprise) {
      deoptimize(surprise);
      record(dispatch, recorder_);
    }
  }

  Surprise start_step(const c10::OperatorHandle& op, Values values, Tensors& operands) {
    if (Surprise surprise = confirm_operands(*call_, op, values, operands)) {
      return surprise;
    }
    return hold_operands(*call_, call_->trace->steps[call_->steps_done], operands);
  }

  // A Function may update a statistic, which its replay does not read and so is not told of.
  void keep_marks(std::optional<KeepingMarks>& marks, const Tensors& operands) {
    const Step& step = call_->trace->steps[call_->steps_done];
    if (!step.is_trusted) {
      return;
    }
    marks.emplace();
    bool is_function = step.arguments->op == function_op();
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!is_function || step.operands[i].replayed_from >= 0) {
        marks->keep(operands[i]);
      }
    }
  }

  bool needs_python(size_t index) const {
    const Step& step = call_->trace->steps[index];
    // In the handler of the mode in front, autocast is off whatever the model has set.
    if (step.shares_rerun && !(front_ && index >= front_from_)) {
      py::gil_scoped_acquire gil;
      return !call_->ask("has_same_autocast", index).cast<bool>();
    }
    return step.runs_in_python || (step.resizes_in_python && call_->own_steps[index]);
  }

  // After a surprise the op has had no effect, and its arguments are on the stack.
  Surprise try_step(const Dispatch& dispatch) {
    Call& call = *call_;
    Tensors operands;
    if (Surprise surprise = start_step(dispatch.op, dispatch.arguments(), operands)) {
      return surprise;
    }
    const size_t index = call.steps_done;
    const Step& step = call.trace->steps[index];
    std::optional<KeepingMarks> marks;
    keep_marks(marks, operands);
    if (needs_python(index)) {
      auto delegated = scoped<const Tensors*>(delegated_operands_, &operands);
      record(dispatch, delegate_);
      return nullptr;
    }

    size_t bottom = dispatch.stack.size() - dispatch.arguments().size();
    Surprise surprise = nullptr;
    try {
      dispatch.run_kernel();
      Tensors results;
      gather_tensors(Values(dispatch.stack).slice(bottom), results);
      surprise = confirm_results(call, operands, results);
      if (!surprise) {
        return nullptr;
      }
    } catch (const c10::Error&) {
      if (step.writes) {
        throw;
      }
      surprise = "an op has failed";  // the recorder may find room for it
    } catch (const py::error_already_set& error) {  // from a kernel that is written in Python
      py::gil_scoped_acquire gil;
      if (step.writes || !call.ask("make_room", error.value()).cast<bool>()) {
        throw;
      }
      surprise = "an op has failed";
    }
    if (step.writes) {
      // It can't run twice. Its tensors have lost their marks, so the recorder will save them.
      deoptimize(surprise);
      return nullptr;
    }
    dispatch.stack.resize(bottom);
    call.arguments_of(index).push(dispatch.stack, operands);
    return surprise;
  }

  Mode recorder_, delegate_, front_;
  size_t front_from_ = 0;
  std::shared_ptr<Call> call_;
  py::object python_pack_, become_a_mode_, server_;
  int64_t modes_outside_ = 0;
  const Tensors* delegated_operands_ = nullptr;
  bool is_past_front_ = false, has_failed_ = false, is_closed_ = false;
};

}  // namespace memfit
