// Stands in front of the function with which TileLang 0.1.16 asks Z3 for a proof. See prover.py.
#include <dlfcn.h>
#include <stdbool.h>

// bool tvm::arith::Z3Prover::CanProve(const PrimExpr &)
#define CAN_PROVE "_ZN3tvm5arith8Z3Prover8CanProveERKNS_8PrimExprE"
typedef bool CanProve(void *prover, const void *claim);

static __thread bool giving_up;
static __thread CanProve *ask_z3;

void give_up(bool at_once) { giving_up = at_once; }

CanProve can_prove __asm__(CAN_PROVE);

bool can_prove(void *prover, const void *claim) {
  if (giving_up) return false;
  if (!ask_z3) ask_z3 = dlsym(dlopen("libtvm_compiler.so", RTLD_LAZY | RTLD_NOLOAD), CAN_PROVE);
  return ask_z3(prover, claim);
}
