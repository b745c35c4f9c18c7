#include "gpu.h"

#include <cstring>

#include "checks.h"

namespace harness {

GpuProgram::GpuProgram(const Artifact& artifact, const Build& build, Gpu& gpu,
                       const OpenEngine& open_engine, Warn warn)
    : build_(build), gpu_(gpu), warn_(std::move(warn)) {
  const Gpu::Scope scope(gpu);
  if (build.kernels) load_kernels(artifact, *build.kernels);
  if (!build.library.empty()) library_ = load_for_gpu(artifact, build, gpu, module_.get());
  for (const Region& region : build.regions) engines_.push_back(open_engine(artifact, region, gpu));
}

GpuProgram::~GpuProgram() {
  const Gpu::Scope scope(gpu_, std::nothrow);
  engines_.clear();
}

// A cubin runs on later GPUs of its own generation, Jetsons apart. PTX runs on any later one.
void GpuProgram::load_kernels(const Artifact& artifact, const Kernels& kernels) {
  const std::string arch = text("sm_", gpu_.capability);
  if (kernels.arch.size() > 3 && gpu_.capability < std::atoi(&kernels.arch[3])) {
    fail(kInputError, "The kernels are built for ", kernels.arch, " and later, and this GPU is ",
         arch, ". Compile again with --arch ", arch, ".");
  }
  if (gpu_.cuda_version / 1000 < kernels.cuda_version) {
    fail(kMachineError, "The kernels need a driver for CUDA ", kernels.cuda_version,
         ", and this one serves CUDA ", gpu_.cuda_version / 1000,
         ". Compile again with --cuda-version 12, or update the driver.");
  }
  cuda::Handle module = nullptr;
  const auto& load = gpu_.cu.load_module;
  const int status = load.attempt(&module, artifact.file(kernels.cubin).read().c_str());
  if (status == cuda::kNoBinaryForGpu) {
    warn_(text("The kernels are built for ", kernels.arch, ", so the driver compiles them for ",
               gpu_.name, ". Compile with --arch ", arch, " to skip that."));
    load(&module, artifact.file(kernels.ptx).read().c_str());
  } else if (status) {
    gpu_.cu.self.raise(load.name, status);
  }
  module_ = gpu_.own(module, gpu_.cu.unload_module);
}

std::unique_ptr<Executor> GpuProgram::create_executor(const std::vector<ffi::Tensor>& weights) {
  const Gpu::Scope scope(gpu_);
  return std::make_unique<GpuExecutor>(*this, weights);
}

GpuExecutor::GpuExecutor(const GpuProgram& program, const std::vector<ffi::Tensor>& weights)
    : build_(program.build_),
      gpu_(program.gpu_),
      cu_(gpu_.cu),
      stream_(gpu_.create_stream()),
      done_(gpu_.create_event()),
      handover_(gpu_.create_event()),
      input_ports_(build_.inputs.size()),
      result_ports_(build_.results.size()),
      capture_obstacle_(build_.capture_obstacle) {
  for (size_t n = 0; n < build_.inputs.size(); ++n) {
    const Spec& spec = build_.inputs[n];
    pinned(input_ports_[n], spec);
    const cuda::Address shared = input_ports_[n].pinned.address;
    inputs_.push_back(shared ? view(spec, shared, gpu_.vm_device, nullptr)
                             : empty(spec, gpu_.vm_device));
  }
  for (size_t n = 0; n < build_.results.size(); ++n) pinned(result_ports_[n], build_.results[n]);
  std::vector<Enqueue> contexts;
  for (const Engine& engine : program.engines_) contexts.push_back(engine());
  launcher_.emplace(gpu_, std::move(contexts));
  if (program.library_) {
    machine_.emplace(*program.library_, inputs_, weights);
  } else {
    for (const Spec& spec : build_.regions.at(0).outputs) {
      engine_results_.push_back(empty(spec, gpu_.vm_device));
    }
  }
  if (!capture_obstacle_.empty()) return;
  // A first run lets engines set themselves up, which a capture forbids.
  for (size_t n = 0; n < inputs_.size(); ++n) {
    if (const size_t bytes = build_.inputs[n].bytes) {
      cu_.fill(inputs_[n].data_ptr(), 0, bytes, stream_.get());
    }
  }
  launch(stream_.get());
  cu_.synchronise_stream(stream_.get());
  if (gpu_.shares_host_memory && machine_) {
    share_results_with_host();
    launch(stream_.get());  // The VM frees its last results now, and not during the capture.
    cu_.synchronise_stream(stream_.get());
  }
  try {
    capture();
  } catch (const ffi::Error& error) {
    capture_obstacle_ = error.message();
    program.warn_("Calls use plain launches, since a CUDA graph failed: " + capture_obstacle_);
  }
}

GpuExecutor::~GpuExecutor() {
  const Gpu::Scope scope(gpu_, std::nothrow);
  if (is_pending_) cu_.synchronise_event.attempt(done_.get());
  instance_.reset(), graph_.reset();
  launcher_.reset();  // TensorRT needs the GPU to be current.
}

char* GpuExecutor::pinned(Port& port, const Spec& spec) {
  if (!port.pinned.host) port.pinned = gpu_.allocate_pinned(spec.bytes);
  return static_cast<char*>(port.pinned.host.get());
}

// Puts each result's storage in pinned memory, where the host reads it with no transfer.
void GpuExecutor::share_results_with_host() {
  for (size_t n = 0; n < results_.size(); ++n) {
    const auto slot = machine_->slot_at(results_[n]);
    if (!slot) continue;  // It is an input, a weight, or another result's view.
    const int64_t bytes = machine_->exchange(*slot, Storage(nullptr)).numel();
    const cuda::Address address = (result_ports_[n].pinned = gpu_.allocate_pinned(bytes)).address;
    machine_->exchange(*slot, view({&bytes, 1}, kByte, address, gpu_.vm_device, nullptr));
  }
}

void GpuExecutor::capture() {
  const std::lock_guard lock(gpu_.capture_mutex);
  cuda::Handle graph = nullptr, instance = nullptr;
  cu_.begin_capture(stream_.get(), cuda::kCaptureThisThread);
  try {
    launch(stream_.get());
  } catch (...) {
    if (!cu_.end_capture.attempt(stream_.get(), &graph)) cu_.destroy_graph.attempt(graph);
    throw;
  }
  cu_.end_capture(stream_.get(), &graph);
  Gpu::Owned owned = gpu_.own(graph, cu_.destroy_graph);
  cu_.instantiate(&instance, graph, 0);
  graph_ = std::move(owned), instance_ = gpu_.own(instance, cu_.destroy_instance);
}

void GpuExecutor::launch(cuda::Handle stream) {
  if (instance_) return cu_.launch_graph(instance_.get(), stream);
  const Launcher::Pass pass(*launcher_, stream);
  if (machine_) {
    results_ = machine_->run();
    return;
  }
  // A region with no outputs works on its inputs in place.
  std::vector<void*> addresses;
  for (const auto* tensors : {&inputs_, &engine_results_}) {
    for (const ffi::Tensor& tensor : *tensors) addresses.push_back(tensor.data_ptr());
  }
  launcher_->enqueue_engine(0, addresses);
  results_.clear();
  for (const ffi::Tensor& tensor : engine_results_.empty() ? inputs_ : engine_results_) {
    results_.push_back(static_cast<char*>(tensor.data_ptr()));
  }
}

void GpuExecutor::follow(cuda::Handle stream, cuda::Handle earlier) {
  cu_.record_event(handover_.get(), earlier);
  cu_.wait_for_event(stream, handover_.get(), 0);
}

// A graph keeps its addresses, so even a tensor that is on the GPU is copied. Returns whether the
// host's memory is involved, so that the call must wait.
bool GpuExecutor::upload(size_t position, const DLTensor& tensor, cuda::Handle stream) {
  const Spec& spec = build_.inputs[position];
  void *host = pinned(input_ports_[position], spec), *to = inputs_[position].data_ptr();
  if (!spec.bytes) return false;
  if (is_on_host(tensor)) {
    if (std::exchange(is_pending_, false)) cu_.synchronise_event(done_.get());
    std::memcpy(host, data_of(tensor), spec.bytes);
    require_valid_input(build_, position, host);
    if (!gpu_.shares_host_memory) cu_.upload(to, host, spec.bytes, stream);
    return true;
  }
  cu_.copy(to, data_of(tensor), spec.bytes, stream);
  const bool is_checked = std::any_of(build_.checks.begin(), build_.checks.end(),
                                      [&](const Check& check) { return check.input == position; });
  if (is_checked && !gpu_.shares_host_memory) cu_.download(host, to, spec.bytes, stream);
  return is_checked;
}

void GpuExecutor::download(size_t position, cuda::Handle stream) {
  const Spec& spec = build_.results[position];
  Port& port = result_ports_[position];
  void* host = pinned(port, spec);
  if (spec.bytes && port.pinned.address != results_[position]) {
    cu_.download(host, results_[position], spec.bytes, stream);
  }
}

// The caller's kernels may still be reading a result that it has dropped.
ffi::Tensor GpuExecutor::device_result(size_t position, cuda::Handle stream) {
  const Spec& spec = build_.results[position];
  Spares& spares = *result_ports_[position].device_spares;
  Storage storage = spares.take();
  if (!storage.defined()) {
    storage = allocate(gpu_.vm_device, spec.bytes);
  } else if (gpu_.forget_other_reader(storage.data_ptr())) {
    // The reader may have destroyed its stream, so no event can be recorded there.
    const std::lock_guard lock(gpu_.capture_mutex);
    cu_.synchronise_context();
  } else {
    follow(stream, nullptr);
  }
  if (stream != stream_.get()) gpu_.note_other_reader(storage.data_ptr());
  return spares.lend(spec, std::move(storage), {kDLCUDA, gpu_.index});
}

void GpuExecutor::run(Request& request) {
  const Gpu::Scope scope(gpu_);
  const cuda::Handle stream = request.stream ? request.stream : stream_.get();
  const bool checks_status = build_.has_status && !build_.ends_in_python;
  bool must_wait = !request.stream || checks_status;
  try {
    if (is_pending_) cu_.wait_for_event(stream, done_.get(), 0);
    if (request.after) follow(stream, request.after);
    for (size_t n = 0; n < inputs_.size(); ++n) must_wait |= upload(n, *request.inputs[n], stream);
    launch(stream);
    for (Output& output : request.outputs) {
      if (output.into ? is_on_host(*output.into) : !output.is_on_device) {
        download(output.index, stream), must_wait = true;
        continue;
      }
      if (!output.into) output.result = device_result(output.index, stream);
      void* to = output.into ? data_of(*output.into) : output.result.data_ptr();
      if (const size_t bytes = build_.results[output.index].bytes) {
        cu_.copy(to, results_[output.index], bytes, stream);
      }
    }
    if (checks_status) download(results_.size() - 1, stream);
    if (!must_wait) {
      cu_.record_event(done_.get(), stream);
      is_pending_ = true;
      return;
    }
  } catch (...) {
    cu_.synchronise_stream.attempt(stream);  // The caller may free its tensors.
    throw;
  }
  cu_.synchronise_stream(stream);
  is_pending_ = false;
  finish(request);
}

// The host's part, once the stream is done.
void GpuExecutor::finish(Request& request) {
  for (size_t n = 0; n < inputs_.size(); ++n) {
    if (is_on_host(*request.inputs[n])) continue;
    require_valid_input(build_, n, input_ports_[n].pinned.host.get());
  }
  if (build_.has_status && !build_.ends_in_python) {
    require_passed(build_, *static_cast<int32_t*>(result_ports_.back().pinned.host.get()));
  }
  for (Output& output : request.outputs) {
    if (output.into ? !is_on_host(*output.into) : output.is_on_device) continue;
    const Spec& spec = build_.results[output.index];
    Port& port = result_ports_[output.index];
    if (!output.into) {
      const Storage spare = port.host_spares->take();
      output.result = port.host_spares->lend(
          spec, spare.defined() ? spare : allocate(kHost, spec.bytes), kHost);
    }
    void* to = output.into ? data_of(*output.into) : output.result.data_ptr();
    if (spec.bytes) std::memcpy(to, port.pinned.host.get(), spec.bytes);
  }
}

double GpuExecutor::milliseconds() {
  const Gpu::Scope scope(gpu_);
  const Gpu::Owned start = gpu_.create_event(0), stop = gpu_.create_event(0);
  if (std::exchange(is_pending_, false)) cu_.synchronise_event(done_.get());
  cu_.record_event(start.get(), stream_.get());
  launch(stream_.get());
  cu_.record_event(stop.get(), stream_.get());
  cu_.synchronise_stream(stream_.get());
  float elapsed = 0;
  cu_.elapsed(&elapsed, start.get(), stop.get());
  return elapsed;
}

}  // namespace harness
