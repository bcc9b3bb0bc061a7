// One form of the kernels. The file that includes this defines FORM and NAME, the LANES of a
// vector, the number of vector REGISTERS, and any TARGET that the compiler must switch on.
#ifdef TARGET
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define SWITCH_ON(set) PRAGMA(clang attribute push(__attribute__((target(set))), apply_to = function))
#else
#define SWITCH_ON(set) PRAGMA(GCC target(set))
#endif
SWITCH_ON(TARGET)
#endif

namespace workbench {
namespace {
// In this order, as each builds on the first.
#include "vectors.inc"
#include "matmul.inc"
#include "layers.inc"
}  // namespace

const Form FORM{NAME, matmul, attend, rms_norm, rms_norm_backward, rotate, swiglu, swiglu_backward};

}  // namespace workbench

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
