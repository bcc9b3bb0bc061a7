#include "kernels.h"

#ifdef WORKBENCH_X86
#define FORM kAvx512
#define NAME "avx512"
#define LANES 16
#define REGISTERS 32
#define TARGET "avx512f,avx2,fma"
#include "kernels.inc"
#endif
