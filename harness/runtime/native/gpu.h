// Running on a GPU. An executor captures one call over fixed buffers as a CUDA graph, and replays
// it.
#pragma once

#include "launcher.h"
#include "program.h"

namespace harness {

class GpuProgram : public Program {
 public:
  GpuProgram(const Artifact& artifact, const Build& build, Gpu& gpu, const OpenEngine& open_engine,
             Warn warn);
  ~GpuProgram() override;
  std::unique_ptr<Executor> create_executor(const std::vector<ffi::Tensor>& weights) override;

 private:
  friend class GpuExecutor;
  void load_kernels(const Artifact& artifact, const Kernels& kernels);

  const Build& build_;
  Gpu& gpu_;
  Warn warn_;
  Gpu::Owned module_;
  std::unique_ptr<Library> library_;
  std::vector<Engine> engines_;
};

class GpuExecutor : public Executor {
 public:
  GpuExecutor(const GpuProgram& program, const std::vector<ffi::Tensor>& weights);
  ~GpuExecutor() override;
  void run(Request& request) override;

  // Runs again on the last inputs, and times the GPU's work with no transfers.
  double milliseconds();
  cuda::Handle graph() const { return graph_.get(); }
  // Why there is no graph, if there is none.
  const std::string& capture_obstacle() const { return capture_obstacle_; }

 private:
  // How an input or a result passes between the host and the device.
  struct Port {
    // Made when it is first needed. Where the GPU shares the host's memory, kernels use it
    // directly.
    Gpu::Pinned pinned;
    std::shared_ptr<Spares> host_spares = std::make_shared<Spares>();
    std::shared_ptr<Spares> device_spares = std::make_shared<Spares>();
  };

  void launch(cuda::Handle stream);
  void share_results_with_host();
  void capture();
  void follow(cuda::Handle stream, cuda::Handle earlier);
  bool upload(size_t position, const DLTensor& tensor, cuda::Handle stream);
  void download(size_t position, cuda::Handle stream);
  ffi::Tensor device_result(size_t position, cuda::Handle stream);
  void finish(Request& request);
  char* pinned(Port& port, const Spec& spec);

  const Build& build_;
  Gpu& gpu_;
  const cuda::Driver& cu_;
  Gpu::Owned stream_, done_, handover_;
  bool is_pending_ = false;  // A call returned without waiting, and `done_` marks its end.
  std::vector<Port> input_ports_, result_ports_;
  std::vector<ffi::Tensor> inputs_;
  std::vector<ffi::Tensor> engine_results_;  // Where there is no library.
  std::optional<Launcher> launcher_;
  std::optional<Machine> machine_;
  std::vector<char*> results_;
  Gpu::Owned graph_, instance_;
  std::string capture_obstacle_;
};

}  // namespace harness
