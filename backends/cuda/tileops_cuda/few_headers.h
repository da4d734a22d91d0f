// Goes in front of every program, and about halves nvcc's time on a small one.
//
// TileLang's headers include much that only host code could use. Such a header is kept out by
// defining its include guard, and only for a moment, so a program can still include it.
#include <iosfwd>

#define _GLIBCXX_ALGORITHM
#define _GLIBCXX_FUNCTIONAL
#define _GLIBCXX_IOMANIP
#define _GLIBCXX_IOSTREAM
#define _GLIBCXX_MUTEX
#define _GLIBCXX_STDEXCEPT
#define _GLIBCXX_VECTOR
#include <cute/numeric/numeric_types.hpp>
#include <cutlass/arch/synclog.hpp>
#undef _GLIBCXX_ALGORITHM
#undef _GLIBCXX_FUNCTIONAL
#undef _GLIBCXX_IOMANIP
#undef _GLIBCXX_IOSTREAM
#undef _GLIBCXX_MUTEX
#undef _GLIBCXX_STDEXCEPT
#undef _GLIBCXX_VECTOR

// The tensor cores' instructions include fast_math.h, which needs only `swap` of <cuda/std/utility>.
#if __has_include(<cuda/std/__utility/swap.h>)
#include <cuda/std/__utility/swap.h>
#define _CUDA_STD_UTILITY
#include <cutlass/fast_math.h>
#undef _CUDA_STD_UTILITY
#endif

// As with CUDA 12, functions such as `asin` of 16-bit floats then go through float32.
#include <cuda/std/version>
#pragma push_macro("CCCL_VERSION")
#undef CCCL_VERSION
#include <tl_templates/cuda/common.h>
#pragma pop_macro("CCCL_VERSION")
