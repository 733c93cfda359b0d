// The kernels for any processor, on 16-byte vectors.
#include "flaxlap/_src/kernels/runtime/cpu/workers.h"

namespace flaxlap::cpu::portable {

constexpr int kVectorBytes = 16;
constexpr int kTileVectors = 2;

// clang-format off
#include "flaxlap/_src/kernels/runtime/cpu/lane_by_lane.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/kernels.inc.h"
// clang-format on

}  // namespace flaxlap::cpu::portable
