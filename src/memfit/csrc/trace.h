// A trace as the follower reads it. lowering.py writes it, and says what each field means.
#pragma once

#include "arguments.h"

namespace memfit {

constexpr int kNone = -1;

template <typename Field>
Field field(py::handle record, const char* name) {
  return record.attr(name).cast<Field>();
}

template <typename Item>
std::vector<Item> list_field(py::handle record, const char* name) {
  std::vector<Item> items;
  for (py::handle item : record.attr(name)) {
    if constexpr (std::is_arithmetic_v<Item>) {
      items.push_back(item.cast<Item>());
    } else {
      items.emplace_back(item);
    }
  }
  return items;
}

struct Value {
  int buffer;
  int64_t nbytes;
  bool is_source, is_untouched, is_marked, is_keepable, is_final, is_guarded;

  explicit Value(py::handle record)
      : buffer(field<int>(record, "buffer")),
        nbytes(field<int64_t>(record, "nbytes")),
        is_source(field<bool>(record, "is_source")),
        is_untouched(field<bool>(record, "is_untouched")),
        is_marked(field<bool>(record, "is_marked")),
        is_keepable(field<bool>(record, "is_keepable")),
        is_final(field<bool>(record, "is_final")),
        is_guarded(field<bool>(record, "is_guarded")) {}
};

struct Operand {
  int value, replayed_from, guard, written_to;
  bool requires_grad, is_written, covers_storage;
  TensorType type;
  Place place;

  explicit Operand(py::handle record)
      : value(field<int>(record, "value")),
        replayed_from(field<int>(record, "replayed_from")),
        guard(field<int>(record, "guard")),
        written_to(field<int>(record, "written_to")),
        requires_grad(field<bool>(record, "requires_grad")),
        is_written(field<bool>(record, "is_written")),
        covers_storage(field<bool>(record, "covers_storage")),
        type(record.attr("layout")),
        place(record.attr("layout"), field<int64_t>(record, "offset")) {}

  bool is_copied() const { return replayed_from >= 0 && replayed_from != value; }
};

struct Result {
  int position, value;
  TensorType type;
  Place place;

  explicit Result(py::handle record)
      : position(field<int>(record, "position")),
        value(field<int>(record, "value")),
        type(record.attr("layout")),
        place(record.attr("layout"), 0) {}
};

struct Release {
  int value;
  std::vector<int> packs;
  bool is_held, is_encoded;

  explicit Release(py::handle record)
      : value(field<int>(record, "value")),
        packs(list_field<int>(record, "packs")),
        is_held(field<bool>(record, "is_held")),
        is_encoded(field<bool>(record, "is_encoded")) {}
};

struct Step {
  std::shared_ptr<Arguments> arguments;
  std::vector<Operand> operands;
  std::vector<Result> results;
  std::vector<Release> releases;
  size_t returned, packs_before;
  int settings, note;
  uint64_t varying;
  std::optional<c10::Stream> stream;
  bool grad_enabled, can_rerun, is_trusted, reads_operands, writes;
  bool runs_in_python, shares_rerun, resizes_in_python, replays_in_python;

  explicit Step(py::handle record)
      : arguments(field<std::shared_ptr<Arguments>>(record, "arguments")),
        operands(list_field<Operand>(record, "operands")),
        results(list_field<Result>(record, "results")),
        releases(list_field<Release>(record, "releases")),
        returned(field<size_t>(record, "returned")),
        packs_before(field<size_t>(record, "packs_before")),
        settings(field<int>(record, "settings")),
        note(field<int>(record, "note")),
        varying(field<uint64_t>(record, "varying")),
        grad_enabled(field<bool>(record, "grad_enabled")),
        can_rerun(field<bool>(record, "can_rerun")),
        is_trusted(field<bool>(record, "is_trusted")),
        reads_operands(field<bool>(record, "reads_operands")),
        writes(field<bool>(record, "writes")),
        runs_in_python(field<bool>(record, "runs_in_python")),
        shares_rerun(field<bool>(record, "shares_rerun")),
        resizes_in_python(field<bool>(record, "resizes_in_python")),
        replays_in_python(field<bool>(record, "replays_in_python")) {
    if (!record.attr("stream").is_none()) {
      stream = field<c10::Stream>(record, "stream");
    }
  }
};

struct Pack {
  size_t steps_before;
  py::object saved;
  int buffer, served_from;
  int64_t served_offset = 0;
  bool is_input, is_held_itself, outlives_call, is_substituted = false;
  TensorType type;
  Place place;

  explicit Pack(py::handle record)
      : steps_before(field<size_t>(record, "steps_before")),
        saved(record.attr("saved")),
        buffer(field<int>(record, "buffer")),
        served_from(field<int>(record, "served_from")),
        is_input(field<bool>(record, "is_input")),
        is_held_itself(field<bool>(record, "is_held_itself")),
        outlives_call(field<bool>(record, "outlives_call")) {
    if (!saved.is_none()) {
      served_offset = field<int64_t>(saved, "offset");
      is_substituted = !saved.attr("instead_of").is_none();
      type = TensorType(saved.attr("layout"));
      place = Place(saved.attr("layout"), field<int64_t>(saved, "own_offset"));
    }
  }
};

struct GuardedRead {
  int value;
  bool is_native, is_weight, is_repeated;

  explicit GuardedRead(py::handle record)
      : value(field<int>(record, "value")),
        is_native(field<bool>(record, "is_native")),
        is_weight(field<bool>(record, "is_weight")),
        is_repeated(field<bool>(record, "is_repeated")) {}
};

// Calls on several threads share one, and never change it.
struct Trace {
  std::vector<Value> values;
  std::vector<Step> steps;
  std::vector<Pack> packs;
  std::vector<GuardedRead> guards;
  std::vector<Release> last_releases, surviving_saves;
  std::vector<int> unused_packs, passing, repeated_copies;
  size_t settings_count;
  std::vector<std::vector<int>> guards_by_value;

  explicit Trace(py::handle record)
      : values(list_field<Value>(record, "values")),
        steps(list_field<Step>(record, "steps")),
        packs(list_field<Pack>(record, "packs")),
        guards(list_field<GuardedRead>(record, "guards")),
        last_releases(list_field<Release>(record, "last_releases")),
        surviving_saves(list_field<Release>(record, "surviving_saves")),
        unused_packs(list_field<int>(record, "unused_packs")),
        passing(list_field<int>(record, "passing")),
        repeated_copies(list_field<int>(record, "repeated_copies")),
        settings_count(py::len(record.attr("settings"))),
        guards_by_value(values.size()) {
    for (size_t guard = 0; guard < guards.size(); ++guard) {
      guards_by_value[guards[guard].value].push_back(guard);
    }
  }
};

}  // namespace memfit
