#include "flags.h"

#include <getopt.h>

#include <algorithm>
#include <iostream>

#include "errors.h"

namespace harness {
namespace {

constexpr const char* kUsage = R"(Usage: harness-run ARTIFACT [OPTIONS]

With no options, it lists the model's inputs and outputs.

  --input NAME=FILE.npy  An input. Repeatable.
  --output-dir OUT       Run once, and write the outputs there as 0.npy, 1.npy, ...
  --verify               Compare with ONNX Runtime's outputs for the bundle's sample.
  --bench                Verify, and then time the model on the inputs, or on the sample.
  --duration SECONDS     How long to time it. Default: 3.
  --sample DIR           Default: sample/ beside ARTIFACT.
  --threads N            For the CPU. Default: one for each core.
  --device N             The GPU. Default: 0.
  --cuda-driver FILE     Default: libcuda.so.1.
  --cache-dir DIR        Where TensorRT engines that are built here are kept.
  --json                 Print the result as JSON.

It exits with 1 for a wrong result, 2 for bad input, and 3 if the machine lacks something.
)";

template <class Number>
Number number_from(const char* flag, const char* given) {
  std::istringstream stream(given);
  Number value;
  if (stream >> value && stream.eof() && value >= 0) return value;
  fail(kInputError, flag, " takes a number that is not negative, not '", given, "'.");
}

}  // namespace

void Flags::parse(int argc, char** argv) {
  as_json = std::count(argv, argv + argc, std::string_view("--json"));
  constexpr option kOptions[] = {{"input", 1, nullptr, 'i'},
                                 {"output-dir", 1, nullptr, 'o'},
                                 {"verify", 0, nullptr, 'v'},
                                 {"bench", 0, nullptr, 'b'},
                                 {"duration", 1, nullptr, 'u'},
                                 {"sample", 1, nullptr, 's'},
                                 {"threads", 1, nullptr, 't'},
                                 {"device", 1, nullptr, 'd'},
                                 {"cuda-driver", 1, nullptr, 'c'},
                                 {"cache-dir", 1, nullptr, 'a'},
                                 {"json", 0, nullptr, 'j'},
                                 {"help", 0, nullptr, 'h'},
                                 {}};
  for (int flag; (flag = getopt_long(argc, argv, ":h", kOptions, nullptr)) != -1;) {
    if (flag == 'i') inputs.push_back(optarg);
    if (flag == 'o') output_folder = optarg;
    if (flag == 'v') verify = true;
    if (flag == 'b') verify = bench = true;
    if (flag == 'u') duration = number_from<double>("--duration", optarg);
    if (flag == 's') sample = optarg;
    if (flag == 't') load.threads = number_from<int>("--threads", optarg);
    if (flag == 'd') load.device = number_from<int>("--device", optarg);
    if (flag == 'c') load.cuda_driver = optarg;
    if (flag == 'a') load.cache_folder = optarg;
    if (flag == 'h') std::cout << kUsage, std::exit(0);
    if (flag == ':') fail(kInputError, argv[optind - 1], " needs a value.");
    if (flag == '?') fail(kInputError, "Unknown option ", argv[optind - 1], ". See --help.");
  }
  if (argc - optind != 1) fail(kInputError, "Give one artifact. See --help.");
  artifact = argv[optind];
  if (sample.empty()) sample = artifact / ".." / "sample";
  if (!inputs.empty() && output_folder.empty() && !bench) {
    fail(kInputError, "--input needs --output-dir or --bench. --verify uses the bundle's sample.");
  }
}

}  // namespace harness
