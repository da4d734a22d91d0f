// The runtime's side that faces Python: describe a call's tensors, and launch a program on them.
//
// One binary serves every Python and every PyTorch, since it uses only CPython's stable ABI and
// DLPack's exchange table. Both are declared here, so that building needs no Python.h.
#include "driver.h"

typedef struct PyObject PyObject;
typedef PyObject* Function(PyObject* self, PyObject* argument);
typedef struct { const char* name; Function* function; int flags; const char* doc; } PyMethodDef;
enum { METH_VARARGS = 1, METH_O = 8 };
extern PyObject _Py_NoneStruct, _Py_TrueStruct, *PyExc_RuntimeError;
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* PyBytes_FromStringAndSize(const char*, intptr_t);
PyObject* PyObject_GetAttr(PyObject*, PyObject*);
PyObject* PyObject_Type(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, intptr_t);
PyObject* PyUnicode_InternFromString(const char*);
char* PyBytes_AsString(PyObject*);
intptr_t PyTuple_Size(PyObject*);
void PyErr_Clear(void), PyErr_SetString(PyObject*, const char*);
void Py_IncRef(PyObject*), Py_DecRef(PyObject*);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void*);

typedef struct {
  uint32_t major, minor;
  void* unused[4];
  int (*view)(PyObject* tensor, DLTensor* seen);
  int (*stream)(int32_t device_type, int32_t device, void** stream);
} Exchange;

static const Exchange* exchange;
static PyObject *tensor_type, *parameter_type, *requires_grad;

static PyObject* none(void) {
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

static int64_t dtype_of(const DLTensor* seen) {
  uint32_t bits;
  memcpy(&bits, &seen->dtype, sizeof bits);
  return bits;
}

// As `describe` in tileops_core/plans.py, but in bytes.
static PyObject* describe(PyObject* self, PyObject* tensors) {
  intptr_t count = PyTuple_Size(tensors), used = 1;
  int64_t words[512];
  words[0] = 0;
  for (intptr_t at = 0; at < count; at++) {
    PyObject* tensor = PyTuple_GetItem(tensors, at);
    DLTensor seen = {0};
    if (used == 512) return none();
    if (tensor == &_Py_NoneStruct) {
      words[used++] = -1;
      continue;
    }
    PyObject* type = PyObject_Type(tensor);
    Py_DecRef(type);
    if (type != tensor_type && type != parameter_type) return none();
    PyObject* tracked = PyObject_GetAttr(tensor, requires_grad);
    if (!tracked) return NULL;
    words[0] |= tracked == &_Py_TrueStruct;
    Py_DecRef(tracked);
    if (exchange->view(tensor, &seen)) {  // It has no data, or a dtype that DLPack lacks.
      PyErr_Clear();
      return none();
    }
    if (used + 2 + 2 * seen.ndim > 512) return none();
    int aligned = ((uintptr_t)seen.data + seen.byte_offset) % 16 == 0;
    words[used++] = dtype_of(&seen) << 16 | seen.ndim << 1 | aligned;
    words[used++] = (int64_t)seen.device.device_type << 32 | (uint32_t)seen.device.device_id;
    for (int axis = 0; axis < seen.ndim; axis++) {
      words[used++] = seen.shape[axis];
      words[used++] = seen.strides[axis];
    }
  }
  return count < 0 ? NULL : PyBytes_FromStringAndSize((char*)words, used * sizeof(int64_t));
}

// `self` holds 64-bit words, which `Library.bind` has written: the host function, the device and the
// number of arguments. Each argument is then a type and a value. A tensor's value is its place among
// `tensors`, and a rank follows: -1 for the whole tensor, or a view's, with its dtype, its offset in
// bytes, its shape and its strides.
static PyObject* run(PyObject* self, PyObject* tensors) {
  int64_t* word = (int64_t*)PyBytes_AsString(self);
  int (*host)(void*, TVMFFIAny*, int, TVMFFIAny*) = (void*)*word++;
  int device = *word++, count = *word++;
  TVMFFIAny arguments[count + 1];
  DLTensor views[count + 1];
  for (int at = 0; at < count; at++, word += 2) {
    arguments[at] = (TVMFFIAny){.type_index = word[0], .v_int64 = word[1]};
    if (word[0] != kTVMFFIDLTensorPtr) continue;
    DLTensor* view = arguments[at].v_ptr = &views[at];
    PyObject* tensor = PyTuple_GetItem(tensors, word[1]);
    if (!tensor || exchange->view(tensor, view)) return NULL;
    view->data = (char*)view->data + view->byte_offset;
    view->byte_offset = 0;
    view->device.device_type = kDLCUDA;
    view->device.device_id = device;
    int64_t rank = word++[2];
    if (rank < 0) continue;
    memcpy(&view->dtype, &word[2], sizeof view->dtype);
    view->data = (char*)view->data + word[3];
    view->ndim = rank;
    view->shape = &word[4];
    view->strides = &word[4 + rank];
    word += 2 + 2 * rank;
  }
  void* stream = NULL;
  if (exchange->stream(kDLCUDA, device, &stream)) return NULL;
  current.device = device;
  current.stream = stream;

  void* thread = PyEval_SaveThread();  // A launch waits while the device's queue is full.
  CUcontext before;
  int status = enter(device, &before) || host(NULL, arguments, count, &arguments[count]);
  leave(device, before);
  PyEval_RestoreThread(thread);
  if (!status) return none();
  PyErr_SetString(PyExc_RuntimeError, current.error);
  return NULL;
}

// Gives the function `describe`.
PyObject* tileops_start(const Driver* functions, const Exchange* table, PyObject* tensor, PyObject* parameter) {
  static PyMethodDef definition = {"describe", describe, METH_O};
  driver = *functions, exchange = table, tensor_type = tensor, parameter_type = parameter;
  requires_grad = PyUnicode_InternFromString("requires_grad");
  return PyCFunction_NewEx(&definition, NULL, NULL);
}

PyObject* tileops_bind(PyObject* words) {
  static PyMethodDef definition = {"launch", run, METH_VARARGS};
  return PyCFunction_NewEx(&definition, words, NULL);
}

int64_t tileops_dtype(PyObject* tensor) {
  DLTensor seen;
  return exchange->view(tensor, &seen) ? -1 : dtype_of(&seen);
}
