// For any processor: 16-byte vectors.

constexpr int kVectorBytes = 16;
constexpr int kTileVectors = 2;

#include "flaxlap/_src/kernels/runtime/cpu/lane_by_lane.inc.h"
