#include "kernels.h"

#ifdef WORKBENCH_NEON
#define FORM kNeon
#define NAME "neon"
#define LANES 4
#define REGISTERS 32
#include "kernels.inc"
#endif
