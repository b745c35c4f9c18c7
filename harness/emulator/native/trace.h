// A record of each launch, which trace.py reads.
#pragma once

#include <string>

#include "graph.h"
#include "ptx/launch.h"

namespace emulator {

// One line of JSON.
std::string trace_line(const ptx::Launch& launch, const ptx::Counters& counters,
                       const Context& context);

}  // namespace emulator
