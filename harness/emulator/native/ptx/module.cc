// Translates a module's kernels: scopes, variables and control flow. Device functions are inlined.
#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "translator.h"

namespace emulator::ptx {
namespace {

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// What a name stands for.
struct Symbol {
  enum Kind { kRegister, kVariable, kLabel, kBranchTargets } kind;
  uint64_t value;  // A register, an address or a label's number.
  size_t register_count = 0;
  const Statement* targets = nullptr;
  bool is_predicate = false;
};
using Scope = std::unordered_map<std::string_view, Symbol>;

// NVRTC declares thousands of variables that nothing uses, so each gets memory at its first use.
class ModuleScope {
 public:
  ModuleScope(const Syntax& syntax, Module& module) : syntax_(syntax), module_(module) {
    for (const Variable& variable : syntax.variables) variables_[variable.name] = {&variable, 0};
  }

  const Variable& variable(std::string_view name) const {
    const auto found = variables_.find(name);
    if (found == variables_.end()) fail({"the unknown name ", name});
    return *found->second.first;
  }

  const Function& function(std::string_view name) const {
    for (const Function& function : syntax_.functions) {
      if (function.name == name && !function.is_kernel) return function;
    }
    fail({"a call of ", name, ", which the PTX does not define"});
  }

  uint64_t address_of(const Variable& variable) {
    uint64_t& address = variables_[variable.name].second;
    if (address) return address;
    const size_t element_size = variable.type.bytes();
    if (variable.is_extern || variable.initial_values.size() * element_size > variable.size) {
      fail({"the incomplete variable ", variable.name});
    }
    module_.variables.push_back(std::make_unique<char[]>(variable.size + variable.alignment));
    address =
        round_up(reinterpret_cast<uint64_t>(module_.variables.back().get()), variable.alignment);
    char* place = reinterpret_cast<char*>(address);
    for (const Operand& value : variable.initial_values) {
      const uint64_t bits = literal_bits(value, variable.type);
      std::memcpy(place, &bits, element_size);
      place += element_size;
    }
    return address;
  }

 private:
  const Syntax& syntax_;
  Module& module_;
  std::unordered_map<std::string_view, std::pair<const Variable*, uint64_t>> variables_;
};

class KernelTranslator final : public Translator {
 public:
  KernelTranslator(Kernel& kernel, ModuleScope& module) : Translator(kernel), module_(module) {}

  void translate(const Function& entry) {
    kernel_.name = entry.name;
    kernel_.most_threads = entry.most_threads;
    try {
      scopes_.emplace_back();
      for (const Variable& parameter : entry.parameters) {
        declare(parameter);
        kernel_.parameters.push_back({scopes_.back().at(parameter.name).value, parameter.size});
      }
      block(entry.body);
    } catch (const Fault& fault) {
      if (!statement_) fail({fault.message, ", in kernel ", entry.name});
      fail({fault.message, ", in kernel ", entry.name, " (line ", std::to_string(statement_->line),
            " of the PTX: ", statement_->text, ")"});
    }
    Instruction& last = kernel_.instructions.emplace_back();  // A kernel may end with no `ret`.
    last.control = Control::kExit;
    last.opcode = "ret";
    resolve_labels();
  }

  Register constant(uint64_t value) override {
    Register& place = constants_[value];
    if (!place) kernel_.constants.push_back({place = kernel_.register_count++, value});
    return place;
  }

  Register destination(const Operand& operand) override {
    if (operand.text == "_") return kDiscard;
    const auto symbol = find(operand.text);
    if (operand.kind != Operand::kName || !symbol || symbol->kind != Symbol::kRegister) {
      fail({"a destination that is not a register"});
    }
    return symbol->value;
  }

  bool is_predicate(const Operand& operand) const override {
    const auto symbol = find(operand.text);
    return symbol && symbol->is_predicate;
  }

 private:
  struct Call {
    const Function* function;
    uint32_t return_label;
  };

  ModuleScope& module_;
  std::vector<Scope> scopes_;
  std::vector<Call> calls_;
  std::vector<uint32_t> label_positions_;
  std::unordered_map<uint64_t, Register> constants_;
  std::unordered_map<const Variable*, uint64_t> addresses_;

  std::optional<Symbol> find(std::string_view name) const {
    const size_t digits = name.find_last_not_of("0123456789") + 1;
    size_t number = 0;
    for (char digit : name.substr(digits)) number = number * 10 + digit - '0';
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      auto found = scope->find(name);
      if (found != scope->end() && !found->second.register_count) return found->second;
      found = scope->find(name.substr(0, digits));
      if (found != scope->end() && digits < name.size() && number < found->second.register_count) {
        Symbol symbol = found->second;
        symbol.value += number;
        return symbol;
      }
    }
    return std::nullopt;
  }

  Symbol find(std::string_view name, Symbol::Kind kind) const {
    const auto symbol = find(name);
    if (!symbol || symbol->kind != kind) fail({"the unknown name ", name});
    return *symbol;
  }

  Register value_of(std::string_view name) override {
    if (const auto symbol = find(name)) {
      if (symbol->kind == Symbol::kRegister) return symbol->value;
      return constant(find(name, Symbol::kVariable).value);
    }
    static constexpr std::pair<std::string_view, Register> kVectors[] = {{"%tid.", kThreadIndex},
                                                                         {"%ntid.", kBlockSize},
                                                                         {"%ctaid.", kBlockIndex},
                                                                         {"%nctaid.", kGridSize}};
    for (const auto& [prefix, x] : kVectors) {
      const unsigned axis = name.back() - 'x';
      if (name.substr(0, name.size() - 1) == prefix && axis < 3) return x + axis;
    }
    if (name == "%laneid") return kLaneIndex;
    if (name == "WARP_SZ") return constant(kWarpSize);
    return constant(static_address(module_.variable(name)));
  }

  // Of a variable that exists once, however often its function is inlined.
  uint64_t static_address(const Variable& variable) {
    uint64_t& address = addresses_[&variable];
    if (address) return address;
    if (variable.space != "shared") {
      kernel_.global_variables.push_back({address = module_.address_of(variable), variable.size});
    } else if (variable.is_extern) {
      address = kDynamicSharedStart;
    } else {
      const size_t offset = round_up(kernel_.static_shared_bytes, variable.alignment);
      address =
          kDynamicSharedStart + (kernel_.shared_variables.size() + 1) * kSharedSpacing + offset;
      kernel_.shared_variables.push_back({address, variable.size});
      kernel_.static_shared_bytes = offset + variable.size;
    }
    return address;
  }

  void declare(const Variable& variable) {
    Symbol symbol{Symbol::kVariable};
    if (variable.space == "reg") {
      symbol = {Symbol::kRegister, kernel_.register_count, variable.register_count};
      symbol.is_predicate = variable.type.kind == Type::kPredicate;
      kernel_.register_count += std::max<size_t>(variable.register_count, 1);
    } else if (variable.space == "local" || variable.space == "param") {
      size_t& used = variable.space == "local" ? kernel_.local_bytes : kernel_.parameter_bytes;
      symbol.value = round_up(used, variable.alignment);
      used = symbol.value + variable.size;
    } else if (variable.space == "shared") {
      symbol.value = static_address(variable);
    } else {
      fail({"the unknown directive .", variable.space});
    }
    scopes_.back()[variable.name] = symbol;
  }

  uint32_t new_label() { return label_positions_.push_back(0), label_positions_.size() - 1; }

  void resolve_labels() {
    for (Instruction& instruction : kernel_.instructions) {
      for (uint32_t& target : instruction.targets) {
        target = label_positions_[target];
        kernel_.instructions[target].is_branch_target = true;
      }
    }
  }

  void block(const std::vector<Statement>& body) {
    scopes_.emplace_back();
    for (const Statement& statement : body) {
      if (statement.kind == Statement::kLabel) {
        scopes_.back()[statement.text] = {Symbol::kLabel, new_label()};
      } else if (statement.kind == Statement::kBranchTargets) {
        scopes_.back()[statement.text] = {Symbol::kBranchTargets, 0, 0, &statement};
      }
    }
    for (const Statement& statement : body) {
      statement_ = &statement;
      for (const Variable& variable : statement.variables) declare(variable);
      if (statement.kind == Statement::kBlock) block(statement.body);
      if (statement.kind == Statement::kInstruction) instruction(statement);
      if (statement.kind == Statement::kLabel) {
        label_positions_[scopes_.back().at(statement.text).value] = kernel_.instructions.size();
      }
    }
    scopes_.pop_back();
  }

  void instruction(const Statement& statement) {
    begin(statement);
    if (name() == "call") return call();
    if (!control_flow() && !translate_data_movement(*this) && !translate_memory_access(*this) &&
        !translate_collective(*this) && !translate_conversion(*this) &&
        !translate_comparison(*this)) {
      const Type type = take_type();
      const auto arithmetic =
          type.is_float() ? translate_float_arithmetic : translate_integer_arithmetic;
      if (!arithmetic(*this, type)) unknown();
    }
    end();
  }

  void branch_to(uint32_t label, Register index = kNoRegister) {
    set_control(Control::kBranch, index);
    kernel_.instructions.back().targets.push_back(label);
  }

  bool control_flow() {
    if (name() == "bra") {
      branch_to(find(operand(0).text, Symbol::kLabel).value);
    } else if (name() == "brx" && take("idx")) {
      for (const Operand& label : find(operand(1).text, Symbol::kBranchTargets).targets->operands) {
        branch_to(find(label.text, Symbol::kLabel).value, read(0));
      }
    } else if (name() == "ret" && !calls_.empty()) {
      branch_to(calls_.back().return_label);
    } else if (name() == "ret" || name() == "exit") {
      set_control(Control::kExit);
    } else if (name() == "trap") {
      emit({[](const MicroOp&, Warp&) { fail({"a trap"}); }});
    } else {
      return false;
    }
    take("uni");
    return true;
  }

  // The callee's parameters become other names for the caller's arguments.
  void bind(const std::vector<Variable>& parameters, size_t position, Scope& scope) {
    const Operand* arguments = items(position, parameters.size());
    for (const Variable& parameter : parameters) {
      scope[parameter.name] = find((arguments++)->text, Symbol::kVariable);
    }
  }

  void call() {
    take("uni");
    const size_t position = operand(0).kind == Operand::kList;
    const Function& callee = module_.function(operand(position).text);
    for (const Call& outer : calls_) {
      if (outer.function == &callee) fail({"a recursive call, which is not emulated"});
    }
    std::vector<Scope> scopes(1);
    if (position) bind(callee.results, 0, scopes[0]);
    if (position + 1 < operand_count()) bind(callee.parameters, position + 1, scopes[0]);
    calls_.push_back({&callee, new_label()});
    if (Instruction& call = kernel_.instructions.back(); call.guard) {
      call.is_guard_negated = !call.is_guard_negated;  // The other lanes jump over the body.
      branch_to(calls_.back().return_label);
    }
    end();
    scopes_.swap(scopes);
    block(callee.body);
    scopes_.swap(scopes);
    label_positions_[calls_.back().return_label] = kernel_.instructions.size();
    calls_.pop_back();
  }
};

}  // namespace

Module::Module(const char* ptx) : text(ptx) {
  const Syntax syntax = parse(text);
  capability = syntax.capability;
  ModuleScope scope(syntax, *this);
  for (const Function& function : syntax.functions) {
    if (function.is_kernel) KernelTranslator(kernels.emplace_back(), scope).translate(function);
  }
}

}  // namespace emulator::ptx
