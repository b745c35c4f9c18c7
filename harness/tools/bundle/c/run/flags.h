// harness-run's command line.
#pragma once

#include <harness.h>

#include <filesystem>
#include <string>
#include <vector>

namespace harness {

struct Flags {
  std::filesystem::path artifact, output_folder, sample;
  std::vector<std::string> inputs;  // Each is NAME=FILE.
  harness_load_options load = HARNESS_LOAD_OPTIONS_INIT;
  double duration = 3;
  bool verify = false, bench = false, as_json = false;

  // `as_json` is set even if it then throws.
  void parse(int argc, char** argv);
};

}  // namespace harness
