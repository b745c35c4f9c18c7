#include "syntax.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "../fault.h"
#include "bits.h"

namespace emulator::ptx {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_word_character(char c) {
  return is_digit(c) || ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '_' || c == '$' || c == '%';
}

template <class Number, class... Base>
Number number_from(std::string_view text, Base... base) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value, base...);
  if (result.ptr != end || result.ec != std::errc()) fail({"the malformed number '", text, "'"});
  return value;
}

uint64_t integer_from(std::string_view text) {
  if (!text.empty() && text.back() == 'U') text.remove_suffix(1);
  if (text.size() < 2 || text[0] != '0') return number_from<uint64_t>(text, 10);
  if ((text[1] | 32) == 'x') return number_from<uint64_t>(text.substr(2), 16);
  if ((text[1] | 32) == 'b') return number_from<uint64_t>(text.substr(2), 2);
  return number_from<uint64_t>(text, 8);
}

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}
  int line() const { return line_; }

  Syntax module() {
    Syntax syntax;
    next();
    if (token_ != ".version") fail({"an image that is not PTX text"});
    while (!token_.empty()) {
      if (accept(".version") || accept(".file")) {
        skip_line();
      } else if (accept(".target")) {
        for (char c : next()) {
          if (is_digit(c)) syntax.capability = syntax.capability * 10 + c - '0';
        }
      } else if (accept(".address_size")) {
        expect("64");
      } else {
        definition(syntax);
      }
    }
    return syntax;
  }

 private:
  std::string_view text_, token_;
  size_t position_ = 0;
  int line_ = 1, previous_line_ = 1;

  char peek(size_t ahead = 0) const {
    return position_ + ahead < text_.size() ? text_[position_ + ahead] : '\0';
  }

  void skip_past(std::string_view end) {
    const size_t stop =
        std::min(text_.find(end, position_), text_.size() - end.size()) + end.size();
    for (; position_ < stop; ++position_) line_ += text_[position_] == '\n';
  }

  void skip_blanks() {
    while (true) {
      if (peek() == '/' && (peek(1) == '/' || peek(1) == '*')) {
        skip_past(peek(1) == '/' ? "\n" : "*/");
      } else if (std::isspace(static_cast<unsigned char>(peek()))) {
        line_ += text_[position_++] == '\n';
      } else {
        return;
      }
    }
  }

  // Returns the current token, and reads the next. An opcode keeps its dots, but a directive ends
  // at one, since inline PTX may say ".reg.b32".
  std::string_view next() {
    const std::string_view current = token_;
    previous_line_ = line_;
    skip_blanks();
    const size_t start = position_;
    const char first = peek();
    if (first) ++position_;
    if (first == '"') skip_past("\"");
    while (first == '.' || is_word_character(first)) {
      if (peek() == ':' && peek(1) == ':') position_ += 2;
      if (!is_word_character(peek()) && (peek() != '.' || first == '.')) break;
      ++position_;
    }
    token_ = text_.substr(start, position_ - start);
    return current;
  }

  // For the few directives that end with their line.
  void skip_line() {
    for (const int line = previous_line_; line_ == line && !token_.empty();) next();
  }

  bool accept(std::string_view token) { return token_ == token && (next(), true); }
  [[noreturn]] void unexpected() const {
    if (token_.empty()) fail({"PTX that ends too soon"});
    fail({"the unexpected '", token_, "'"});
  }
  void expect(std::string_view token) {
    if (!accept(token)) unexpected();
  }
  bool at_directive() const { return !token_.empty() && token_[0] == '.'; }
  std::string_view word() {
    if (token_.empty() || !is_word_character(token_[0])) unexpected();
    return next();
  }
  uint64_t integer() { return integer_from(word()); }

  void definition(Syntax& syntax) {
    const bool is_extern = accept(".extern");
    accept(".visible") || accept(".weak") || accept(".common");
    if (token_ == ".entry" || token_ == ".func") return function(syntax);
    if (token_ != ".global" && token_ != ".const" && token_ != ".shared") unexpected();
    for (Variable& variable : declaration()) {
      variable.is_extern = is_extern;
      syntax.variables.push_back(std::move(variable));
    }
  }

  void function(Syntax& syntax) {
    Function function;
    function.is_kernel = next() == ".entry";
    function.results = parameters();
    function.name = word();
    function.parameters = parameters();
    while (at_directive()) {
      if (accept(".maxntid")) {
        for (function.most_threads = integer(); accept(",");) function.most_threads *= integer();
      } else if (accept(".minnctapersm") || accept(".maxnreg")) {
        integer();
      } else {
        expect(".noreturn");
      }
    }
    if (accept(";")) return;  // Only a prototype.
    expect("{");
    function.body = block();
    syntax.functions.push_back(std::move(function));
  }

  std::vector<Variable> parameters() {
    std::vector<Variable> found;
    if (!accept("(") || accept(")")) return found;
    do found.push_back(declarator(attributes()));
    while (accept(","));
    expect(")");
    return found;
  }

  Variable attributes() {
    Variable variable;
    if (!at_directive()) unexpected();
    variable.space = next().substr(1);
    bool is_pointer = false;
    while (at_directive()) {
      if (accept(".align")) {
        const size_t alignment = integer();
        if (!is_pointer) variable.alignment = alignment;  // After .ptr it is the pointee's.
      } else if (accept(".ptr")) {
        is_pointer = true;
        accept(".global");
      } else if (const auto type = Type::named(token_.substr(1))) {
        variable.type = *type;
        next();
      } else {
        unexpected();
      }
    }
    variable.size = variable.type.bytes();
    variable.alignment = std::max<size_t>({variable.alignment, variable.size, 1});
    return variable;
  }

  Variable declarator(Variable variable) {
    variable.name = word();
    if (accept("<")) {
      variable.register_count = integer();
      expect(">");
    }
    for (; accept("["); expect("]")) variable.size *= token_ == "]" ? 0 : integer();
    if (accept("=")) {
      Operand value = operand();
      if (value.kind == Operand::kList) {
        variable.initial_values = std::move(value.items);
      } else {
        variable.initial_values.push_back(std::move(value));
      }
    }
    return variable;
  }

  std::vector<Variable> declaration() {
    const Variable common = attributes();
    std::vector<Variable> variables;
    do variables.push_back(declarator(common));
    while (accept(","));
    expect(";");
    return variables;
  }

  std::vector<Statement> block() {
    std::vector<Statement> body;
    while (!accept("}")) {
      if (accept(".loc")) {
        skip_line();
      } else if (accept(".pragma")) {
        next();
      } else if (!accept(";")) {
        body.push_back(statement());
      }
    }
    return body;
  }

  Statement statement() {
    Statement statement;
    statement.line = line_;
    if (accept("{")) {
      statement.kind = Statement::kBlock;
      statement.body = block();
    } else if (at_directive()) {
      statement.kind = Statement::kDeclaration;
      statement.variables = declaration();
    } else {
      if (accept("@")) statement.guard = operand();
      statement.text = word();
      if (accept(":")) {
        statement.kind = accept(".branchtargets") ? Statement::kBranchTargets : Statement::kLabel;
      }
      if (statement.kind != Statement::kLabel) statement.operands = operands(";");
    }
    return statement;
  }

  std::vector<Operand> operands(std::string_view end) {
    std::vector<Operand> found;
    if (accept(end)) return found;
    do found.push_back(operand());
    while (accept(","));
    expect(end);
    return found;
  }

  Operand operand() {
    Operand found;
    if (token_ == "{" || token_ == "(") {
      found.kind = Operand::kList;
      found.items = operands(next() == "{" ? "}" : ")");
      return found;
    }
    if (accept("[")) {
      found = operand();
      found.kind = Operand::kAddress;
      expect("]");
      return found;
    }
    found.is_negated = accept("!") || accept("-");
    found.text = word();
    if (is_digit(found.text[0])) found.kind = Operand::kNumber;
    if (accept("+")) found.offset = accept("-") ? -integer() : integer();
    if (!accept("|")) return found;
    Operand pair;
    pair.kind = Operand::kPair;
    pair.items.push_back(std::move(found));
    pair.items.push_back(operand());
    return pair;
  }
};

}  // namespace

std::optional<Type> Type::named(std::string_view name) {
  static constexpr std::pair<std::string_view, Type> kTypes[] = {
      {"b8", {kBits, 8}},
      {"b16", {kBits, 16}},
      {"b32", {kBits, 32}},
      {"b64", {kBits, 64}},
      {"u8", {kUnsigned, 8}},
      {"u16", {kUnsigned, 16}},
      {"u32", {kUnsigned, 32}},
      {"u64", {kUnsigned, 64}},
      {"s8", {kSigned, 8}},
      {"s16", {kSigned, 16}},
      {"s32", {kSigned, 32}},
      {"s64", {kSigned, 64}},
      {"f16", {kFloat, 16}},
      {"f32", {kFloat, 32}},
      {"f64", {kFloat, 64}},
      {"bf16", {kBfloat, 16}},
      {"u16x2", {kUnsigned, 16, true}},
      {"s16x2", {kSigned, 16, true}},
      {"f16x2", {kFloat, 16, true}},
      {"bf16x2", {kBfloat, 16, true}},
      {"pred", {kPredicate, 1}},
  };
  for (const auto& [known, type] : kTypes) {
    if (name == known) return type;
  }
  return std::nullopt;
}

uint64_t literal_bits(const Operand& literal, Type type) {
  const std::string_view text = literal.text;
  const char prefix = text.size() > 2 && text[0] == '0' ? text[1] | 32 : 0;
  double value;
  if (prefix == 'f' || prefix == 'd') {
    const auto bits = number_from<uint64_t>(text.substr(2), 16);
    if (type.bytes() == (prefix == 'f' ? 4 : 8) && !literal.is_negated) return bits;
    value = prefix == 'f' ? from_bits<float>(bits) : from_bits<double>(bits);
  } else if (text.find('.') != text.npos) {
    value = number_from<double>(text);
  } else if (type.is_float()) {
    fail({"the integer ", text, " where a float belongs"});
  } else {
    return literal.is_negated ? -integer_from(text) : integer_from(text);
  }
  if (type.bits < 32) fail({"the float ", text, " where 16 bits belong"});
  if (literal.is_negated) value = -value;
  return type.bits == 64 ? to_bits(value) : to_bits(static_cast<float>(value));
}

Syntax parse(std::string_view text) {
  Parser parser(text);
  try {
    return parser.module();
  } catch (const Fault& fault) {
    fail({fault.message, " (line ", std::to_string(parser.line()), " of the PTX)"});
  }
}

}  // namespace emulator::ptx
