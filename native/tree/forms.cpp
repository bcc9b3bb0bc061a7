// The choice among the kernels' forms, and the form that runs anywhere.
#include "kernels.h"

#define FORM kScalar
#define NAME "scalar"
#define LANES 1
#define REGISTERS 16
#include "kernels.inc"

namespace workbench {

std::vector<const Form*> forms() {
  std::vector<const Form*> found;
#if defined(WORKBENCH_X86)
  if (__builtin_cpu_supports("avx512f")) found.push_back(&kAvx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&kAvx2);
#elif defined(WORKBENCH_NEON)
  found.push_back(&kNeon);
#endif
  found.push_back(&kScalar);
  return found;
}

bool is_amd() {
#ifdef WORKBENCH_X86
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace workbench
