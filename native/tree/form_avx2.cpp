#include "kernels.h"

#ifdef WORKBENCH_X86
#define FORM kAvx2
#define NAME "avx2"
#define LANES 8
#define REGISTERS 16
#define TARGET "avx2,fma"
#include "kernels.inc"
#endif
