// The follower's Python bindings. runtime/native/__init__.py says how the parts fit together.

#include <torch/library.h>

#include "backward.h"
#include "listener.h"
#include "tally.h"

namespace memfit {
namespace {

// Turns torch's errors and warnings into Python's.
template <typename Function>
auto translating(Function function) {
  HANDLE_TH_ERRORS
  return function();
  END_HANDLE_TH_ERRORS_PYBIND
}

py::list places_to_python(const std::vector<Place>& places) {
  py::list found;
  for (const Place& place : places) {
    found.append(place.to_python());
  }
  return found;
}

void install(py::object handle_type, py::object passthrough_type, py::object python_unpack,
             py::object hash_function, py::object notes_name, py::dict is_view_by_name) {
  python_side = {handle_type.release(), passthrough_type.release(), python_unpack.release()};
  Guard::hash_function = hash_function.release();
  Guard::notes_name = notes_name.release();
  Listener::is_view_by_name = is_view_by_name.cast<std::unordered_map<std::string, bool>>();
  // Never destroyed: ops may still run while the process ends.
  auto* library = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&Listener::fallback>());
  auto* own = new torch::Library(torch::Library::FRAGMENT, "memfit", {}, __FILE__, __LINE__);
  own->def("function(Tensor[] inputs, str name) -> ()");
}

// What Python reads when it takes a call over, or hands a surviving tensor to the caller.
void bind_state(py::class_<Call, std::shared_ptr<Call>>& call) {
  call.def_readwrite("is_active", &Call::is_active)
      .def_readonly("steps_done", &Call::steps_done)
      .def_readonly("packs_done", &Call::packs_done)
      .def_readonly("is_resized", &Call::is_resized)
      .def("nbytes_of", &Call::nbytes_of)
      .def("storage_for", [](Call& call, int value) { return to_python(call.storage_for(value)); })
      .def("hold",
           [](Call& call, int value, py::handle storage) {
             call.held.at(value) =
                 storage.is_none() ? Storage() : torch::createStorage(storage.ptr());
           })
      .def("held", [](Call& call, int value) { return to_python(call.held.at(value)); })
      .def("held_values",
           [](Call& call) {
             py::list values;
             for (size_t value = 0; value < call.held.size(); ++value) {
               if (call.held[value]) {
                 values.append(value);
               }
             }
             return values;
           })
      .def("all_nbytes",
           [](Call& call) {
             py::tuple all(call.held.size());
             for (size_t value = 0; value < call.held.size(); ++value) {
               all[value] = call.nbytes_of(value);
             }
             return all;
           })
      .def("own_step",
           [](Call& call, size_t index) -> py::object {
             const auto& own = call.own_steps.at(index);
             if (!own) {
               return py::none();
             }
             return py::make_tuple(places_to_python(own->operands), places_to_python(own->results),
                                   own->arguments);
           })
      .def("own_place",
           [](Call& call, size_t pack) -> py::object {
             const auto& place = call.saves.at(pack).own_place;
             return place ? py::object(place->to_python()) : py::none();
           })
      .def("take_saved",
           [](Call& call, size_t pack) {
             Saved& saved = call.saves.at(pack);
             py::object tensor = to_python(std::exchange(saved.tensor, Tensor()));
             return py::make_tuple(tensor, saved.version, saved.sequence, saved.handle);
           })
      .def("has_handles",
           [](Call& call) {
             auto is_alive = [](const Saved& saved) {
               return saved.handle && !saved.handle().is_none();
             };
             return std::any_of(call.saves.begin(), call.saves.end(), is_alive);
           })
      .def("holds_of",
           [](Call& call, py::handle object) {
             // The source that lies in this storage, and how many references the call has to it.
             StorageImpl* storage = torch::createStorage(object.ptr()).unsafeGetStorageImpl();
             auto source = call.sources.find(storage);
             if (source == call.sources.end() || !call.held[source->second]) {
               return std::pair(kNone, 0);
             }
             int count = 1;
             for (int guard : call.trace->guards_by_value[source->second]) {
               count += call.guards[guard] != nullptr;
             }
             return std::pair(source->second, count);
           })
      .def("take_guards", [](Call& call) {
        py::list found;
        for (size_t index = 0; index < call.guards.size(); ++index) {
          std::shared_ptr<Guard> guard = std::move(call.guards[index]);
          if (guard && !guard->is_handed_over()) {
            bool is_intact = guard->hash() || guard->holds();
            found.append(py::make_tuple(index, guard->tensor(), guard->hash(), is_intact));
          }
        }
        return found;
      });
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.attr("has_pointer_hook") = bool(MEMFIT_HAS_POINTER_HOOK);
  module.def("install", &install);
  module.def("unpack", &unpack);

  py::class_<Arguments, std::shared_ptr<Arguments>>(module, "Arguments", py::module_local())
      .def("number_at", &Arguments::number_at);
  py::class_<Trace, std::shared_ptr<Trace>>(module, "Trace", py::module_local())
      .def(py::init<py::handle>());
  py::class_<Schedule>(module, "Schedule", py::module_local())
      .def(py::init<const Trace&, py::list, py::list>());

  py::class_<Call, std::shared_ptr<Call>> call(module, "Call", py::module_local());
  call.def(py::init<std::shared_ptr<Trace>, py::object, py::handle>())
      .def("pack", &pack)
      .def("confirm_end", [](Call& call) { return translating([&] { return confirm_end(call); }); })
      .def("start", [](Call& call, Schedule& schedule) { retire(call, schedule.unused_guards); })
      .def("confirm_turn", [](Call& call, const Schedule& schedule,
                              size_t turn) { return confirm_turn(call, schedule.turns.at(turn)); })
      .def("run_turn", [](Call& call, const Schedule& schedule, size_t turn, bool checks_room) {
        translating([&] { TurnRunner(call, schedule, checks_room).run(schedule.turns.at(turn)); });
      });
  bind_state(call);

  py::class_<Listener, std::shared_ptr<Listener>>(module, "Listener", py::module_local())
      .def(py::init<py::object, py::object, py::object>())
      .def_readonly("arguments", &Listener::arguments)
      .def_readwrite("front_sees_views", &Listener::front_sees_views)
      .def("follow", &Listener::follow)
      .def("put_in_front", &Listener::put_in_front)
      .def("run", &Listener::run)
      .def("pass_on", &Listener::pass_on)
      .def("hearing", &Listener::hearing)
      .def("close", &Listener::close)
      .def("pack", &Listener::pack_hook)
      .def_static("capture_function", &Listener::capture_function)
      .def("follow_function",
           [](Listener& listener, const std::vector<Tensor>& inputs, const std::string& name,
              py::function run) {
             return translating([&] { return listener.follow_function(inputs, name, run); });
           })
      .def("finish_step", &Listener::finish_step);

  py::class_<Tally>(module, "Tally", py::module_local())
      .def(py::init<>())
      .def("is_open", &Tally::is_open)
      .def("count_this_thread", &Tally::count_this_thread)
      .def("read", &Tally::read)
      .def("close", &Tally::close);
}

}  // namespace memfit
