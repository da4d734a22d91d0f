// What a program's host code and the runtime share. TileLang generates that code for TVM's calling
// convention and DLPack's tensors, so these names and layouts are theirs.
#pragma once
#include <stdint.h>

typedef struct {
  void* data;
  struct { int32_t device_type, device_id; } device;
  int32_t ndim;
  struct { uint8_t code, bits; uint16_t lanes; } dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

typedef struct {
  int32_t type_index;
  uint32_t zero_padding;
  union { int64_t v_int64; double v_float64; void* v_ptr; };
} TVMFFIAny;

enum { kTVMFFINone = 0, kTVMFFIDLTensorPtr = 7, kDLCUDA = 2 };

// Renamed, so that a TVM in the same process, of whatever version, never answers these calls.
#define TVMBackendGetFuncFromEnv tileops_find
#define TVMFFIFunctionCall tileops_call
#define TVMFFIErrorSetRaisedFromCStr tileops_raise

#ifdef __cplusplus
extern "C" {
#endif
int tileops_find(void* kernels, const char* name, void** found);
int tileops_call(void* found, TVMFFIAny* arguments, int count, TVMFFIAny* result);
void tileops_raise(const char* kind, const char* message);
#ifdef __cplusplus
}
#endif
