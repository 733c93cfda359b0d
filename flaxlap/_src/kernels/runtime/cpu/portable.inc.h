// The portable code has vectors of 16 bytes, which the compiler can build on any processor.

constexpr int kVectorBytes = 16;
constexpr int kTileVectors = 2;

#include "flaxlap/_src/kernels/runtime/cpu/lane_by_lane.inc.h"
