// Running a schedule in backward. runtime/activations.py is the reference.
//
// A *turn* is the work for one node, and with it the serving of all the nodes after it that need
// none. Each handle holds its tensor until its node has run, so memory is freed just when the
// schedule says:
//
//     replay addmm; replay gelu; serve node 9; free gelu's result; serve node 8; free addmm's
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include "saves.h"

namespace memfit {

// As in plan/schedule.py.
enum class Event { Approach, Replay, Encode, Decode, DecodeForNode, Run, Send, Fetch };

struct Action {
  Event kind;
  int subject;
  std::vector<int> frees, code_frees, discards, copies;

  explicit Action(py::handle action)
      : kind(static_cast<Event>(field<int>(action, "kind"))),
        subject(field<int>(action, "subject")),
        frees(list_field<int>(action, "frees")),
        code_frees(list_field<int>(action, "code_frees")),
        discards(list_field<int>(action, "discards")),
        copies(list_field<int>(action, "copies")) {}
};

inline bool contains(const std::vector<int>& values, int value) {
  return std::find(values.begin(), values.end(), value) != values.end();
}

struct Turn {
  std::vector<Action> actions;
  // What its replays depend on, and the guards that no later turn needs.
  std::vector<int> settings, guards, last_guards;
};

// Calls with the same plan share one.
struct Schedule {
  std::vector<Turn> turns;
  std::vector<std::vector<int>> packs_by_node;
  std::vector<int> unused_guards;

  Schedule(const Trace& trace, py::list actions_by_turn, py::list packs) {
    for (py::handle each : packs) {
      packs_by_node.push_back(each.cast<std::vector<int>>());
    }
    std::vector<int> last_turn(trace.guards.size(), kNone);
    for (py::handle actions : actions_by_turn) {
      int number = turns.size();
      Turn& turn = turns.emplace_back();
      for (py::handle action : actions) {
        turn.actions.emplace_back(action);
        if (turn.actions.back().kind != Event::Replay) {
          continue;
        }
        const Step& step = trace.steps[turn.actions.back().subject];
        if (!contains(turn.settings, step.settings)) {
          turn.settings.push_back(step.settings);
        }
        for (const Operand& operand : step.operands) {
          if (operand.guard != kNone && std::exchange(last_turn[operand.guard], number) != number) {
            turn.guards.push_back(operand.guard);
          }
        }
      }
    }
    for (size_t guard = 0; guard < last_turn.size(); ++guard) {
      int last = last_turn[guard];
      (last == kNone ? unused_guards : turns[last].last_guards).push_back(guard);
    }
  }
};

inline void retire(Call& call, const std::vector<int>& guards) {
  for (int guard : guards) {
    if (call.guards[guard]) {
      call.guards[guard]->retire();
    }
  }
}

inline Surprise confirm_turn(Call& call, const Turn& turn) {
  for (int group : turn.settings) {
    if (!call.settings_hold(group)) {
      return "a backend flag differs in backward";
    }
  }
  for (int guard : turn.guards) {
    if (call.guards[guard] && !call.guards[guard]->holds()) {
      return "a weight or an input may have changed";
    }
  }
  return nullptr;
}

// The caller holds the GIL. It is released while a kernel runs, as for any op.
class TurnRunner {
 public:
  // With `checks_room`, Python tries each node's allocations before that node is served.
  TurnRunner(Call& call, const Schedule& schedule, bool checks_room)
      : call_(call), schedule_(schedule), checks_room_(checks_room) {}

  void run(const Turn& turn) {
    for (const Action& action : turn.actions) {
      if (action.kind == Event::Replay) {
        replay(action);
      } else if (action.kind == Event::Decode) {
        call_.held[action.subject] = decode(action.subject);
      } else if (action.kind == Event::DecodeForNode) {
        for_node_.emplace_back(action.subject, decode(action.subject));
      } else if (action.kind == Event::Run) {
        serve(action);
      } else if (action.kind == Event::Fetch) {
        call_.ask("start_fetching", action.subject);
      }
      for (int value : action.frees) {
        call_.held[value] = Storage();
        if (call_.trace->values[value].is_guarded) {
          call_.ask("drop_guards", value);
        }
      }
      // If memory runs out before the node is served, Python needs its codes to serve it.
      spent_codes_.insert(spent_codes_.end(), action.code_frees.begin(), action.code_frees.end());
      if (for_node_.empty() && !spent_codes_.empty()) {
        call_.ask("drop_codes", std::exchange(spent_codes_, {}));
      }
    }
    retire(call_, turn.last_guards);
  }

 private:
  Storage decode(int value) { return torch::createStorage(call_.ask("decode", value).ptr()); }

  const Storage& held(int value) const {
    TORCH_INTERNAL_ASSERT(call_.held[value], "memfit's schedule reads a value that is not held");
    return call_.held[value];
  }

  void replay(const Action& action) {
    const Step& step = call_.trace->steps[action.subject];

    // An in-place op takes over its input's storage, or a copy if that must stay.
    Taken taken;
    for (const Operand& operand : step.operands) {
      if (operand.written_to == kNone || find(taken, operand.value)) {
        continue;
      }
      if (contains(action.frees, operand.value)) {
        taken.emplace_back(operand.value, held(operand.value));
        call_.held[operand.value] = Storage();
      } else {
        taken.emplace_back(operand.value, copy_of(held(operand.value)));
      }
    }

    Tensors results = run_kernel(action.subject, taken);
    for (size_t i = 0; i < step.results.size(); ++i) {
      const Result& expected = step.results[i];
      const Tensor& tensor = results[expected.position];
      if (!call_.place_of_result(action.subject, i).has_shape_of(tensor) ||
          !expected.type.is_that_of(tensor)) {
        call_.ask("refuse_result", action.subject, i, to_python(tensor));
      }
      if (!contains(action.discards, expected.value)) {
        call_.held[expected.value] = tensor.storage();
      }
    }
    for (const Operand& operand : step.operands) {
      if (operand.written_to != kNone && !contains(action.discards, operand.written_to)) {
        call_.held[operand.written_to] = *find(taken, operand.value);
      }
    }
  }

  using Taken = c10::SmallVector<std::pair<int, Storage>, 1>;

  static const Storage* find(const Taken& storages, int value) {
    for (const auto& [index, storage] : storages) {
      if (index == value) {
        return &storage;
      }
    }
    return nullptr;
  }

  Tensors run_kernel(size_t index, const Taken& taken) {
    const Step& step = call_.trace->steps[index];
    KeepingMarks marks;
    Tensors operands, results;
    for (size_t i = 0; i < step.operands.size(); ++i) {
      const Operand& operand = step.operands[i];
      if (operand.replayed_from < 0) {  // it is not read, so Python makes one up
        continue;
      }
      const Storage* own = find(taken, operand.replayed_from);
      const Storage& storage = own ? *own : held(operand.replayed_from);
      operands.push_back(tensor_on(storage, operand.type.dtype, call_.place_of_operand(index, i)));
      if (!own) {
        marks.keep(operands.back());
      }
    }

    if (step.replays_in_python) {
      py::list given;
      for (const Tensor& tensor : operands) {
        given.append(to_python(tensor));
      }
      py::object note = step.note == kNone ? py::none() : to_python(held(step.note));
      for (py::handle result : call_.ask("replay", index, given, note)) {
        results.push_back(result.cast<Tensor>());
      }
      return results;
    }
    // Some kernels, the CPU's LSTM for one, give other bits or fewer results under no_grad.
    c10::AutoGradMode grad_mode(step.grad_enabled);
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    py::gil_scoped_release no_gil;
    const Arguments& arguments = call_.arguments_of(index);
    stack_.clear();
    arguments.push(stack_, operands);
    arguments.op.callBoxed(stack_);
    gather_tensors(stack_, results);
    stack_.clear();
    return results;
  }

  void serve(const Action& action) {
    if (checks_room_) {
      call_.ask("check_room", action.subject);
    }
    for (int index : schedule_.packs_by_node[action.subject]) {
      py::object handle = call_.saves[index].handle();
      if (handle.is_none()) {
        continue;
      }
      const Pack& pack = call_.trace->packs[index];
      const Storage* decoded = find(for_node_, pack.served_from);
      const Storage& storage = decoded ? *decoded : held(pack.served_from);
      if (pack.outlives_call) {  // others may have written to it, so Python has more to check
        py::setattr(handle, MEMFIT_NAME(ready), to_python(storage));
        continue;
      }
      Place place = call_.place_of_pack(index);
      if (pack.is_substituted) {
        place.offset = pack.served_offset;
      }
      Tensor tensor = tensor_on(storage, pack.type.dtype, place);
      py::setattr(handle, MEMFIT_NAME(settled), to_python(tensor));
    }
    for_node_.clear();
    // The node may write over what it gets, so later replays read copies.
    for (int value : action.copies) {
      call_.held[value] = copy_of(held(value));
      call_.ask("drop_guards", value);
    }
  }

  Call& call_;
  const Schedule& schedule_;
  const bool checks_room_;
  Taken for_node_;
  std::vector<int> spent_codes_;
  Stack stack_;
};

}  // namespace memfit
