// The native part of one call's state. forward.h and backward.h work on it.
#pragma once

#include <thread>

#include "guards.h"
#include "settings.h"
#include "trace.h"

namespace memfit {

// Why the follower can't go on, or null if it can. It goes to the log.
using Surprise = const char*;

// How one step of this call differs from the trace's. The lists are empty where it doesn't.
struct OwnStep {
  std::vector<Place> operands, results;
  std::shared_ptr<Arguments> arguments;
};

// A tensor that autograd has saved, and that was made in the call.
struct Saved {
  // Held until the model lets go of its storage, so that `.data = other` can't go unseen.
  Tensor tensor;
  std::optional<Place> own_place;
  int64_t version = 0;
  uint64_t sequence = 0;
  // A weak reference to the `Handle` that autograd holds in its place.
  py::object handle;
};

struct Call : std::enable_shared_from_this<Call> {
  // `delegate` is a weak reference to the Python half, which owns this one.
  Call(std::shared_ptr<const Trace> shared, py::object delegate, py::handle plan)
      : trace(std::move(shared)),
        kept(flags_for(plan.attr("choices").attr("kept"))),
        coded(flags_for(plan.attr("choices").attr("coded"))),
        stops(trace->steps.size() + 1),
        buffers(trace->values.size(), WeakStorage(c10::intrusive_ptr<StorageImpl>())),
        nbytes(trace->values.size(), kNone),
        held(trace->values.size()),
        own_steps(trace->steps.size()),
        saves(trace->packs.size()),
        guards(trace->guards.size()),
        delegate_(std::move(delegate)),
        confirmed_at_(trace->settings_count, 0) {
    // What goes to the host is held like any other value, until Python takes it at a stop.
    for (py::handle value : plan.attr("choices").attr("offloaded")) {
      kept.at(value.cast<size_t>()) = true;
    }
    for (py::handle step : plan.attr("timetable").attr("stops")) {
      stops.at(step.cast<size_t>()) = true;
    }
    if (!plan.attr("limits").is_none()) {
      limits = list_field<int64_t>(plan, "limits");
    }
  }

  // Calls a method of the Python half. The caller holds the GIL.
  template <typename... Args>
  py::object ask(const char* method, Args&&... args) const {
    return delegate_().attr(method)(std::forward<Args>(args)...);
  }

  bool settings_hold(int group) {
    if (group == kNone) {
      return true;
    }
    uint64_t epoch = settings_.epoch();
    if (confirmed_at_[group] != epoch) {
      py::gil_scoped_acquire gil;
      if (!ask("settings_hold", group).cast<bool>()) {
        return false;
      }
      confirmed_at_[group] = epoch;
    }
    return true;
  }

  const Arguments& arguments_of(size_t step) const {
    const auto& own = own_steps[step];
    return own && own->arguments ? *own->arguments : *trace->steps[step].arguments;
  }

  const Place& place_of_operand(size_t step, size_t operand) const {
    const auto& own = own_steps[step];
    bool differs = own && !own->operands.empty();
    return differs ? own->operands[operand] : trace->steps[step].operands[operand].place;
  }

  const Place& place_of_result(size_t step, size_t result) const {
    const auto& own = own_steps[step];
    bool differs = own && !own->results.empty();
    return differs ? own->results[result] : trace->steps[step].results[result].place;
  }

  const Place& place_of_pack(size_t pack) const {
    return saves[pack].own_place ? *saves[pack].own_place : trace->packs[pack].place;
  }

  OwnStep& own_step(size_t step) {
    if (!own_steps[step]) {
      own_steps[step] = std::make_unique<OwnStep>();
    }
    return *own_steps[step];
  }

  int64_t nbytes_of(int value) const {
    int buffer = trace->values[value].buffer;
    return nbytes[buffer] == kNone ? trace->values[buffer].nbytes : nbytes[buffer];
  }

  // The storage in which the forward pass has this value, if that is still alive.
  Storage storage_for(int value) const {
    return Storage(buffers[trace->values[value].buffer].lock());
  }

  const std::shared_ptr<const Trace> trace;
  const std::thread::id thread = std::this_thread::get_id();

  // The plan, by value. Without limits, a value may have any size.
  std::vector<bool> kept, coded;
  // By step: whether a copy to or from the host starts or lands just before it.
  std::vector<bool> stops;
  std::vector<int64_t> limits;

  // False once Python has taken the call over.
  bool is_active = true;
  size_t steps_done = 0, packs_done = 0;
  bool is_resized = false;

  // A buffer goes by the index of its first value. A weak reference keeps its address from being
  // used again, so comparing addresses is enough.
  std::vector<WeakStorage> buffers;
  std::vector<int64_t> nbytes;
  std::unordered_map<StorageImpl*, int> sources;

  // By value: what backward will find at hand.
  std::vector<Storage> held;
  std::vector<std::unique_ptr<OwnStep>> own_steps;
  std::vector<Saved> saves;
  std::vector<std::shared_ptr<Guard>> guards;

 private:
  std::vector<bool> flags_for(py::handle values) const {
    std::vector<bool> flags(trace->values.size());
    for (py::handle value : values) {
      flags.at(value.cast<size_t>()) = true;
    }
    return flags;
  }

  py::object delegate_;
  SettingsWatch settings_;
  std::vector<uint64_t> confirmed_at_;
};

}  // namespace memfit
