#include "translator.h"

#include <algorithm>

#include "lanewise.h"

namespace emulator::ptx {

void Translator::unknown() const { fail({"an unknown instruction"}); }

void Translator::begin(const Statement& statement) {
  statement_ = &statement;
  modifiers_.clear();
  std::string_view rest = statement.text;
  name_ = rest.substr(0, rest.find('.'));
  for (size_t dot; (dot = rest.find('.')) != rest.npos;) {
    rest.remove_prefix(dot + 1);
    modifiers_.push_back(rest.substr(0, rest.find('.')));
  }
  used_temporaries_ = taken_operands_ = 0;
  last_result_ = kNoRegister;

  Instruction& instruction = kernel_.instructions.emplace_back();
  instruction.first_op = kernel_.ops.size();
  instruction.line = statement.line;
  instruction.opcode = statement.text;
  if (!statement.guard.text.empty()) instruction.guard = value_of(statement.guard.text);
  instruction.is_guard_negated = statement.guard.is_negated;
}

void Translator::end() {
  if (!modifiers_.empty()) fail({"the unknown modifier .", modifiers_[0]});
  if (__builtin_popcount(taken_operands_) != operand_count()) fail({"too many operands"});
  kernel_.instructions.back().end_op = kernel_.ops.size();
}

bool Translator::has(std::string_view modifier) const {
  return std::find(modifiers_.begin(), modifiers_.end(), modifier) != modifiers_.end();
}

bool Translator::take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  return found != modifiers_.end() && (modifiers_.erase(found), true);
}

int Translator::take_any(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view& modifier : modifiers) {
    if (take(modifier)) return &modifier - modifiers.begin();
  }
  return -1;
}

int Translator::take_required(std::initializer_list<std::string_view> modifiers) {
  const int position = take_any(modifiers);
  if (position < 0) unknown();
  return position;
}

Type Translator::take_type() {
  for (std::string_view modifier : modifiers_) {
    if (const auto type = Type::named(modifier)) return take(modifier), *type;
  }
  unknown();
}

const Operand& Translator::operand(size_t position) {
  if (position >= operand_count()) fail({"too few operands"});
  taken_operands_ |= 1u << position;
  return statement_->operands[position];
}

const Operand* Translator::items(size_t position, size_t count) {
  const Operand& found = operand(position);
  const bool is_list = found.kind == Operand::kList;
  if (count != (is_list ? found.items.size() : 1)) fail({"a vector of the wrong length"});
  return is_list ? found.items.data() : &found;
}

uint64_t Translator::literal(size_t position) {
  if (operand(position).kind != Operand::kNumber) fail({"a name where a number belongs"});
  return literal_bits(operand(position), {Type::kBits, 64});
}

Register Translator::read(const Operand& operand, Type type) {
  if (operand.kind == Operand::kNumber) return constant(literal_bits(operand, type));
  if (operand.kind != Operand::kName) fail({"an operand of the wrong kind"});
  Register value = value_of(operand.text);
  if (operand.is_negated && type.kind != Type::kPredicate) fail({"a negated register"});
  if (operand.is_negated) value = apply(bitwise_xor(), {value, constant(1)});
  return operand.offset ? apply(add(), {value, constant(operand.offset)}) : value;
}

Register Translator::address(const Operand& operand) {
  if (operand.kind != Operand::kAddress) fail({"an operand that is not an address"});
  const bool is_number = operand.text[0] >= '0' && operand.text[0] <= '9';
  return is_number ? constant(literal_bits(operand, {Type::kBits, 64})) : value_of(operand.text);
}

MicroOp& Translator::emit(const MicroOp& op) {
  last_result_ = kNoRegister;
  return kernel_.ops.emplace_back(op);
}

Register Translator::apply(Handler handler, std::initializer_list<Register> inputs) {
  if (!handler) unknown();
  if (used_temporaries_ == temporaries_.size()) temporaries_.push_back(kernel_.register_count++);
  MicroOp& op = emit({handler});
  std::copy(inputs.begin(), inputs.end(), op.inputs);
  return last_result_ = op.outputs[0] = temporaries_[used_temporaries_++];
}

void Translator::write(Register to, Register value) {
  if (value != last_result_) apply(extend({Type::kBits, 64}), {value});
  last_op().outputs[0] = to;
  last_result_ = kNoRegister;
}

void Translator::set_control(Control control, Register operand) {
  kernel_.instructions.back().control = control;
  kernel_.instructions.back().operand = operand;
}

}  // namespace emulator::ptx
