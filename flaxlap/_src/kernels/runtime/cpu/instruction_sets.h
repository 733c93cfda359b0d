// Compiles the file that FLAXLAP_KERNEL names once for each instruction set, in a namespace of that name.
// The file defines Run(call, tasks), and includes no standard header.
#include "flaxlap/_src/kernels/runtime/cpu/handler.h"

// clang-format off
namespace flaxlap::cpu::portable {
#include "flaxlap/_src/kernels/runtime/cpu/portable.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/simd.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/product.inc.h"
#include FLAXLAP_KERNEL
}

#ifdef FLAXLAP_HAS_AVX_KERNELS
#include <immintrin.h>

#define FLAXLAP_PRAGMA(words) _Pragma(#words)
#ifdef __clang__
#define FLAXLAP_BEGIN_TARGET(features) \
  FLAXLAP_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FLAXLAP_END_TARGET FLAXLAP_PRAGMA(clang attribute pop)
#else
#define FLAXLAP_BEGIN_TARGET(features) FLAXLAP_PRAGMA(GCC push_options) FLAXLAP_PRAGMA(GCC target(features))
#define FLAXLAP_END_TARGET FLAXLAP_PRAGMA(GCC pop_options)
#endif

FLAXLAP_BEGIN_TARGET("avx2,fma")
namespace flaxlap::cpu::avx2 {
#include "flaxlap/_src/kernels/runtime/cpu/avx2.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/simd.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/product.inc.h"
#include FLAXLAP_KERNEL
}
FLAXLAP_END_TARGET

#ifdef FLAXLAP_EMULATE_AVX512
FLAXLAP_BEGIN_TARGET("avx2,fma")
#else
FLAXLAP_BEGIN_TARGET("avx512f,avx512dq,avx512vl,avx2,fma")
#endif
namespace flaxlap::cpu::avx512 {
#include "flaxlap/_src/kernels/runtime/cpu/avx512.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/simd.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/product.inc.h"
#include FLAXLAP_KERNEL
}
FLAXLAP_END_TARGET

#else
namespace flaxlap::cpu {
namespace avx2 = portable;
namespace avx512 = portable;
}
#endif  // FLAXLAP_HAS_AVX_KERNELS
// clang-format on
