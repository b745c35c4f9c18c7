// PTX text as a syntax tree. Its strings point into the text.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace emulator::ptx {

struct Type {
  enum Kind { kBits, kUnsigned, kSigned, kFloat, kBfloat, kPredicate } kind;
  int bits;
  bool is_pair = false;  // Two values in one register, as in f16x2.

  bool is_float() const { return kind == kFloat || kind == kBfloat; }
  bool is_signed() const { return kind == kSigned; }
  int bytes() const { return bits / 8 * (is_pair ? 2 : 1); }
  static std::optional<Type> named(std::string_view name);
};

constexpr Type kPredicate{Type::kPredicate, 1}, kF32{Type::kFloat, 32}, kF64{Type::kFloat, 64};

struct Operand {
  // kList is {a, b} or (a, b), and kPair is a|b.
  enum Kind { kName, kNumber, kAddress, kList, kPair } kind = kName;
  std::string_view text;
  bool is_negated = false;  // By ! or by -.
  int64_t offset = 0;
  std::vector<Operand> items;
};

// The bits of a literal, as an instruction of this type reads it.
uint64_t literal_bits(const Operand& literal, Type type);

struct Variable {
  std::string_view space, name;
  Type type{};
  size_t alignment = 0, size = 0;
  size_t register_count = 0;  // The 5 of %r<5>.
  bool is_extern = false;
  std::vector<Operand> initial_values;
};

struct Statement {
  enum Kind { kInstruction, kLabel, kBranchTargets, kDeclaration, kBlock } kind = kInstruction;
  int line = 0;
  std::string_view text;  // An opcode with its modifiers, or a label.
  Operand guard;
  std::vector<Operand> operands;
  std::vector<Variable> variables;
  std::vector<Statement> body;
};

struct Function {
  std::string_view name;
  bool is_kernel = false;
  std::vector<Variable> results, parameters;
  size_t most_threads = 1024;
  std::vector<Statement> body;
};

struct Syntax {
  int capability = 0;
  std::vector<Variable> variables;
  std::vector<Function> functions;
};

Syntax parse(std::string_view text);

}  // namespace emulator::ptx
