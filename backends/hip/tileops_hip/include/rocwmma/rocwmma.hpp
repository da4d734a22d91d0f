// TileLang includes rocWMMA, of which it needs only this type.
#include <hip/hip_bfloat16.h>
