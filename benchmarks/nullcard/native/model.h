// The speeds of the modelled card.
#pragma once

#include <cstdlib>

namespace nullcard {

inline double setting(const char* variable, double usual) {
  const char* given = std::getenv(variable);
  return given ? std::atof(given) : usual;
}

// In bytes a second. The link's is that of each direction, from pinned memory.
const double MEMORY_BANDWIDTH = setting("NULLCARD_GBPS", 900) * 1e9;
const double LINK_BANDWIDTH = setting("NULLCARD_LINK_GBPS", 25) * 1e9;
constexpr double PINNING_RATE = 3e9;

const double HALF_FLOPS = setting("NULLCARD_TFLOPS", 150) * 1e12;
const double SINGLE_FLOPS = HALF_FLOPS / 3;
// The shares of those that such kernels reach.
constexpr double ATTENTION_EFFICIENCY = 0.8;
constexpr double CONVOLUTION_EFFICIENCY = 0.7;

// What a launch costs the host, and what the shortest kernel costs the card.
constexpr double LAUNCH_SECONDS = 3e-6;
constexpr double KERNEL_SECONDS = 2e-6;
constexpr size_t QUEUE_DEPTH = 1024;

}  // namespace nullcard
