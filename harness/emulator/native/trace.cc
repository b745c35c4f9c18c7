#include "trace.h"

#include <map>
#include <sstream>

namespace emulator {

// The names come from PTX, whose words hold nothing that JSON would have to escape.
std::string trace_line(const ptx::Launch& launch, const ptx::Counters& counters,
                       const Context& context) {
  const ptx::Kernel& kernel = *launch.kernel;
  std::ostringstream line;
  line << R"({"kernel": ")" << kernel.name << '"';
  const std::pair<const char*, uint64_t> numbers[] = {
      {"position", context.position},
      {"depth", context.depth},
      {"blocks", uint64_t{launch.grid[0]} * launch.grid[1] * launch.grid[2]},
      {"threads", launch.thread_count()},
      {"shared_bytes", kernel.static_shared_bytes + launch.dynamic_shared_bytes},
      {"bytes_read", context.footprint.byte_count(Footprint::kRead)},
      {"bytes_written", context.footprint.byte_count(Footprint::kWrite)},
      {"load_sectors", counters.traffic.load_sectors},
      {"store_sectors", counters.traffic.store_sectors},
      {"shared_wavefronts", counters.traffic.shared_wavefronts},
      {"bank_conflicts", counters.traffic.bank_conflicts},
  };
  for (const auto& [key, number] : numbers) line << ", \"" << key << "\": " << number;

  std::map<std::string_view, uint64_t> opcodes;
  for (size_t index = 0; index < kernel.instructions.size(); ++index) {
    if (const uint64_t count = counters.executions[index])
      opcodes[kernel.instructions[index].opcode] += count;
  }
  line << R"(, "instructions": {)";
  const char* separator = "";
  for (const auto& [opcode, count] : opcodes) {
    line << separator << '"' << opcode << "\": " << count;
    separator = ", ";
  }
  line << "}}\n";
  return line.str();
}

}  // namespace emulator
