// example ARTIFACT: runs the model once on zeros, into buffers of our own.
#include <harness.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

void check(harness_status status) {
  if (status == HARNESS_OK) return;
  std::fprintf(stderr, "error: %s\n", harness_last_error());
  std::exit(status);
}

struct Tensors {
  std::vector<std::vector<char>> buffers;
  std::vector<DLTensor> tensors;

  void add(const harness_tensor_info& info) {
    size_t bytes = info.dtype.bits / 8;
    for (int axis = 0; axis < info.ndim; ++axis) bytes *= info.shape[axis];
    int64_t* shape = const_cast<int64_t*>(info.shape);
    void* data = buffers.emplace_back(bytes).data();
    tensors.push_back({data, {kDLCPU, 0}, info.ndim, info.dtype, shape, nullptr, 0});
  }
};

int main(int argc, char** argv) {
  harness_model* model;
  check(harness_load(argc > 1 ? argv[1] : "artifact", nullptr, &model));

  Tensors inputs, outputs;
  harness_tensor_info info = HARNESS_TENSOR_INFO_INIT;
  for (size_t n = 0; n < harness_input_count(model); ++n) {
    check(harness_input_info(model, 0, n, &info));
    inputs.add(info);  // A real program fills inputs.buffers[n] here.
  }
  for (size_t n = 0; n < harness_output_count(model); ++n) {
    check(harness_output_info(model, 0, n, &info));
    outputs.add(info);
  }

  check(harness_run(model, inputs.tensors.data(), inputs.tensors.size(), outputs.tensors.data(),
                    outputs.tensors.size(), nullptr));

  for (size_t n = 0; n < outputs.tensors.size(); ++n) {
    check(harness_output_info(model, 0, n, &info));
    std::printf("%s: %zu bytes", info.name, outputs.buffers[n].size());
    if (info.dtype.code == kDLFloat && info.dtype.bits == 32 && !outputs.buffers[n].empty()) {
      std::printf(", starting with %g", *static_cast<float*>(outputs.tensors[n].data));
    }
    std::puts("");
  }
  harness_free(model);
}
