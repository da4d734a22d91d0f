#include <cstdint>

extern "C" void rtGetC2cCtrlAddr(uint64_t *address, uint32_t *length);
extern "C" void record_start();
extern "C" void record(const char *name, double value);

template <class T> double number(T value) { return value; }
template <class T> double number(T *pointer) { return uint64_t(pointer); }
