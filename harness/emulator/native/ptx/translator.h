// Translates one PTX instruction to micro-ops.
#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "../fault.h"
#include "program.h"
#include "syntax.h"

namespace emulator::ptx {

// What an instruction's translation works with. Each modifier and each operand must be taken, so
// that nothing unknown is ignored.
class Translator {
 public:
  std::string_view name() const { return name_; }
  std::string_view opcode() const { return statement_->text; }
  size_t operand_count() const { return statement_->operands.size(); }
  [[noreturn]] void unknown() const;

  bool has(std::string_view modifier) const;
  bool take(std::string_view modifier);
  // Returns the position of the modifier that was there, or -1.
  int take_any(std::initializer_list<std::string_view> modifiers);
  int take_required(std::initializer_list<std::string_view> modifiers);
  Type take_type();
  const Operand& operand(size_t position);
  // The items of an operand in braces. A lone operand counts as one item.
  const Operand* items(size_t position, size_t count);
  uint64_t literal(size_t position);

  Register read(const Operand& operand, Type type = {Type::kBits, 64});
  Register read(size_t position, Type type = {Type::kBits, 64}) {
    return read(operand(position), type);
  }
  virtual Register constant(uint64_t value) = 0;
  virtual Register destination(const Operand& operand) = 0;
  virtual bool is_predicate(const Operand& operand) const = 0;
  // Returns a temporary register with the handler's result.
  Register apply(Handler handler, std::initializer_list<Register> inputs);
  void write(Register to, Register value);
  void write(const Operand& to, Register value) { write(destination(to), value); }
  void write_result(Register value) { write(operand(0), value); }

  MicroOp& emit(const MicroOp& op);
  MicroOp& last_op() { return kernel_.ops.back(); }
  void set_control(Control control, Register operand = kNoRegister);
  // Returns the base of an operand in brackets.
  Register address(const Operand& operand);

 protected:
  explicit Translator(Kernel& kernel) : kernel_(kernel) {}
  ~Translator() = default;
  void begin(const Statement& statement);
  void end();
  // The register that holds a name's value: for a variable, its address.
  virtual Register value_of(std::string_view name) = 0;

  Kernel& kernel_;
  const Statement* statement_ = nullptr;

 private:
  std::string_view name_;
  std::vector<std::string_view> modifiers_;
  std::vector<Register> temporaries_;
  size_t used_temporaries_ = 0;
  uint32_t taken_operands_ = 0;
  Register last_result_ = kNoRegister;
};

// Each returns whether the instruction is one of its own.
bool translate_data_movement(Translator& t);
bool translate_memory_access(Translator& t);
bool translate_collective(Translator& t);
bool translate_conversion(Translator& t);
bool translate_comparison(Translator& t);
bool translate_integer_arithmetic(Translator& t, Type type);
bool translate_float_arithmetic(Translator& t, Type type);

}  // namespace emulator::ptx
