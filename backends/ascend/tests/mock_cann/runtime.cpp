// Stands for CANN's libruntime, and keeps the last launch as text.
#include <cstdint>
#include <cstdio>

static char launched[1 << 14];
static int used;

extern "C" void rtGetC2cCtrlAddr(uint64_t *address, uint32_t *) { *address = 77; }
extern "C" void record_start() { used = 0; }
extern "C" void record(const char *name, double value) {
  used += snprintf(launched + used, sizeof launched - used, "%s=%.17g ", name, value);
}
extern "C" const char *last_launch() { return launched; }
