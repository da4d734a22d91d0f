// Lets g++ check a program against the chip's own instruction templates. Nothing here runs.
#include "no_format.h"

#include <cmath>
#include <cstdint>

// The wheel's cost model declares most of the intrinsics that CANN's compiler has built in.
#define __COSTMODEL
#define __NPU_ARCH__ 2201
#define PTO_COMM_NOT_SUPPORTED
#include <pto/pto-inst.hpp>

enum { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE, DSB_DDR };
int64_t get_block_idx();
void dcci(void *, int);
void set_intra_block(int, int), wait_intra_block(int, int);
void rtGetC2cCtrlAddr(uint64_t *, uint32_t *);
namespace pto {
template <SyncCoreType> void SYNCALL();
// The chip has these, and the cost model leaves them out.
template <> struct PadValueMap<bfloat16_t, PadValue::Zero> { static constexpr uint16_t value = 0; };
template <> struct PadValueMap<bfloat16_t, PadValue::Min> { static constexpr uint16_t value = 0xff80; };
}

#define float32_t float  // In C++23 it is also a name in std.

// The chip's templates that the cost model leaves out.
#include <pto/npu/a2a3/TBitwiseSOp.hpp>
#include <pto/npu/a2a3/TColExpand.hpp>
#include <pto/npu/a2a3/TExpandS.hpp>
#include <pto/npu/a2a3/TFillPad.hpp>
#include <pto/npu/a2a3/TRowExpandAdd.hpp>
#include <pto/npu/a2a3/TRowExpandDiv.hpp>
#include <pto/npu/a2a3/TRowExpandMul.hpp>
#include <pto/npu/a2a3/TRowExpandSub.hpp>

#define __CCE_AICORE__
#include "tl_templates/pto/common.h"
