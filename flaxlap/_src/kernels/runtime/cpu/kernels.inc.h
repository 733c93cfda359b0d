// Every kernel, for the instruction set in whose namespace this is included.

// clang-format off
#include "flaxlap/_src/kernels/runtime/cpu/simd.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/product.inc.h"
#include "flaxlap/_src/kernels/elementwise/cpu.inc.h"
#include "flaxlap/_src/kernels/dense/cpu.inc.h"
#include "flaxlap/_src/kernels/grouped/cpu.inc.h"
#include "flaxlap/_src/kernels/inner/cpu.inc.h"
#include "flaxlap/_src/kernels/row_sums/cpu.inc.h"
#include "flaxlap/_src/kernels/norm/cpu.inc.h"
#include "flaxlap/_src/kernels/attention/cpu.inc.h"
#include "flaxlap/_src/kernels/slogdet/cpu.inc.h"
// clang-format on

template <class T>
constexpr KernelsFor<T> kKernelsFor(Kernel<DenseCall<T>>{Run}, Kernel<ElementwiseCall<T>>{Run},
                                    Kernel<NormCallOf<T, true>>{Run}, Kernel<NormCallOf<T, false>>{Run},
                                    Kernel<AttentionCall<T>>{Run}, Kernel<SlogdetCall<T>>{Run},
                                    Kernel<GroupedCall<T>>{Run}, Kernel<InnerCall<T>>{Run},
                                    Kernel<RowSumsCall<T>>{Run});

// A constant, so that loading the library runs none of this instruction set's code.
constexpr Kernels kKernels(kKernelsFor<float>, kKernelsFor<double>);
