// Follows chip.h, in place of the simulator: times the first block by the wheel's cost model.
#include <map>
#include <string>

int64_t get_block_idx() { return 0; }
void rtGetC2cCtrlAddr(uint64_t *, uint32_t *) {}

namespace pto {
void store_scalar(auto &, auto, auto) {}  // The model has no on-chip memory.
}

namespace machine {

static bool on_cube;
static std::string totals;

static bool is_cube() { return on_cube; }

static void launch(int, auto kernel) {
  totals.clear();
  for (std::string core : {"cube", "vector"}) {
    on_cube = core == "cube";
    pto::mocker::ResetTrace();
    kernel();
    std::map<std::string, uint64_t> cycles;
    for (auto &run : pto::mocker::GetTrace().executed_pto) cycles[run.name] += run.total_cycles;
    for (auto &[name, sum] : cycles) totals += core + " " + name + " " + std::to_string(sum) + "\n";
  }
}

}  // namespace machine

// A line for each core and instruction of the last launch.
extern "C" const char *machine_cycles() { return machine::totals.c_str(); }
