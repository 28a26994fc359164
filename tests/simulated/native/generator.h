// Random numbers whose state is a seed and an offset, like those of CUDA's Philox generator.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "streams.h"

namespace sim {

struct OffsetGenerator final : GeneratorImpl {
  struct {
    uint64_t seed = default_rng_seed_val, offset = 0;
  } state;
  // On CUDA, setting the seed or the state makes cuDNN's RNNs seed their dropout again.
  bool was_set = true;

  OffsetGenerator() : GeneratorImpl(DEVICE, DispatchKeySet(DispatchKey::PrivateUse1)) {}

  uint64_t current_seed() const override { return state.seed; }
  uint64_t get_offset() const override { return state.offset; }
  void set_offset(uint64_t offset) override { state.offset = offset; }

  void set_current_seed(uint64_t seed) override {
    state = {seed, 0};
    was_set = true;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state.seed;
  }

  void set_state(const TensorImpl& bytes) override {
    memcpy(&state, bytes.data(), sizeof state);
    was_set = true;
  }

  intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, kByte);
    memcpy(bytes.data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }

  OffsetGenerator* clone_impl() const override {
    auto* copy = new OffsetGenerator;
    copy->state = state;
    return copy;
  }
};

inline const at::Generator& default_generator() {
  static auto* generator = new at::Generator(at::make_generator<OffsetGenerator>());
  return *generator;
}

// While one kernel runs, the CPU's generator is seeded from the device's, whose offset moves on.
struct ScopedDraw {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  at::Generator before = host.clone();

  explicit ScopedDraw(at::Generator device) {
    constexpr uint64_t SPREAD = 2654435761;  // keeps the draws of neighboring seeds apart
    host.set_current_seed(device.current_seed() * SPREAD + device.get_offset());
    device.set_offset(device.get_offset() + 4);
  }
  ~ScopedDraw() { host.set_state(before.get_state()); }
};

}  // namespace sim
