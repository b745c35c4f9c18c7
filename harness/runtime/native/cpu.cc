#include "cpu.h"

#include <cstring>

#include "checks.h"

namespace harness {

CpuProgram::CpuProgram(const Artifact& artifact, const Build& build, int threads)
    : build_(build), path_(artifact.path), threads_(threads) {
  std::string content = artifact.file(build.library).read();
  if (artifact.manifest.format_version == 1) {
    format_1_library_ = std::move(content);
    return;
  }
  library_ = std::make_shared<Library>(content, path_, kHost);
  library_->require_described_by(build);
  library_->provide("__TVMBackendParallelLaunch", Team::launch);
  library_->provide("harness_scratch_function", Team::scratch);
  library_->provide("harness_holds_function", Team::holds);
}

std::unique_ptr<Executor> CpuProgram::create_executor(const std::vector<ffi::Tensor>& weights) {
  return std::make_unique<CpuExecutor>(*this, weights);
}

CpuExecutor::CpuExecutor(const CpuProgram& program, const std::vector<ffi::Tensor>& weights)
    : build_(program.build_), library_(program.library_) {
  if (!library_)
    library_ = std::make_shared<Library>(program.format_1_library_, program.path_, kHost);
  for (const Spec& spec : build_.inputs) inputs_.push_back(empty(spec, kHost));
  machine_.emplace(*library_, inputs_, weights);
  slots_.resize(machine_->slot_count());
  if (program.library_) {
    team_.emplace(program.threads_, build_.scratch_bytes);
    return;
  }
  const auto start = library_->symbol<bool(int, size_t)>("harness_start_threads");
  if (!start) damaged(program.path_, "its library is not of format 1");
  set_running_ = library_->symbol<void(bool)>("harness_set_running");
  if (!start(program.threads_, build_.scratch_bytes)) {
    library_->symbol<void()>("harness_stop_threads")();
    fail(kMachineError, "Cannot start ", program.threads_, " threads. Ask for fewer.");
  }
}

CpuExecutor::~CpuExecutor() {
  if (set_running_) library_->symbol<void()>("harness_stop_threads")();
}

template <class Work>
void CpuExecutor::with_threads(Work work) {
  if (team_) {
    const Team::Call call(*team_);
    return work();
  }
  struct Running {
    void (*set)(bool);
    ~Running() { set(false); }
  } running{set_running_};
  running.set(true);
  work();
}

void CpuExecutor::run(Request& request) {
  replace_lent();
  // Kernels need aligned inputs. A copy also keeps another thread from changing checked values.
  for (size_t n = 0; n < inputs_.size(); ++n) {
    if (const size_t bytes = build_.inputs[n].bytes) {
      std::memcpy(inputs_[n].data_ptr(), data_of(*request.inputs[n]), bytes);
    }
    require_valid_input(build_, n, inputs_[n].data_ptr());
  }
  const std::vector<char*>* results = nullptr;
  with_threads([&] { results = &machine_->run(); });
  if (build_.has_status && !build_.ends_in_python) {
    require_passed(build_, *reinterpret_cast<int32_t*>(results->back()));
  }
  for (Output& output : request.outputs) {
    const Spec& spec = build_.results[output.index];
    if (!output.into) {
      output.result = owned(spec, (*results)[output.index]);
    } else if (spec.bytes) {
      std::memcpy(data_of(*output.into), (*results)[output.index], spec.bytes);
    }
  }
}

void CpuExecutor::replace_lent() {
  for (; !lent_.empty(); lent_.pop_back()) {
    Slot& slot = slots_[lent_.back()];
    const Storage spare = slot.spares->take();
    machine_->exchange(lent_.back(), spare.defined() ? spare : allocate(kHost, slot.bytes));
  }
}

// An input, a weight, or a second result in one storage is copied.
ffi::Tensor CpuExecutor::owned(const Spec& spec, const char* data) {
  const auto number = spec.bytes < kWorthLending ? std::nullopt : machine_->slot_at(data);
  if (!number) {
    ffi::Tensor copy = empty(spec, kHost);
    if (spec.bytes) std::memcpy(copy.data_ptr(), data, spec.bytes);
    return copy;
  }
  Slot& slot = slots_[*number];
  if (!slot.spares) slot.spares = std::make_shared<Spares>();
  lent_.push_back(*number);
  Storage storage = machine_->exchange(*number, Storage(nullptr));
  slot.bytes = size_t(storage.numel());
  return slot.spares->lend(spec, std::move(storage), kHost);
}

double CpuExecutor::seconds_of(const std::string& name, const Spec& argument) {
  const ffi::Function function = library_->function(name);
  const ffi::Tensor zeros = empty(argument, kHost);
  std::memset(zeros.data_ptr(), 0, argument.bytes);
  std::chrono::duration<double> taken{};
  for (int round = 0; round < 2; ++round) {  // After a short call, the first runs on one thread.
    with_threads([&] {
      function(zeros);
      const auto start = std::chrono::steady_clock::now();
      function(zeros);
      taken = std::chrono::steady_clock::now() - start;
    });
  }
  return taken.count();
}

}  // namespace harness
