#include "runtime/expression.h"

#include <algorithm>
#include <charconv>
#include <vector>

#include "device/error.h"

namespace jaxconv {
namespace {

constexpr std::string_view kVersion = "1";
// No valid one is half as long.
constexpr size_t kMostBytes = 8192;

struct Spelling {
  std::string_view name;
  size_t operands;
};

#define JAXCONV_ROW(kind, name, operands, value) {name, operands},
constexpr Spelling kSpellings[] = {JAXCONV_OPERATIONS(JAXCONV_ROW)};
#undef JAXCONV_ROW

using Words = std::vector<std::string_view>;

// Without empty parts.
Words split(std::string_view text, char separator) {
  Words parts;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    if (end) parts.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

class Parser {
 public:
  Parser(int coefficients, bool is_backward) : is_backward_(is_backward) {
    program_.coefficients = coefficients;
  }

  Program parse(const Words& statements) {
    for (size_t i = 1; i < statements.size(); ++i) {
      const Words words = split(statement_ = statements[i], ' ');
      expect(!words.empty(), "it is empty");
      i + 1 < statements.size() ? add_step(words) : set_results(words);
    }
    return program_;
  }

 private:
  template <class... Parts>
  void expect(bool condition, const Parts&... parts) const {
    if (condition) return;
    // It may hold any bytes, and the message must be text.
    std::string shown(statement_.substr(0, 40));
    std::replace_if(shown.begin(), shown.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
    fail("'expression' is malformed at '", shown, "': ", parts...);
  }

  uint32_t number(std::string_view word) const {
    uint32_t value = 0;
    const auto [end, error] = std::from_chars(word.begin(), word.end(), value);
    expect(error == std::errc() && end == word.end(), "an operand must be a 32-bit number");
    return value;
  }

  int value(std::string_view word) const {
    const int64_t n = number(word);
    const bool is_input = n == kZ || (n == kDy && is_backward_) ||
                          (n >= kFirstCoefficient && n < kFirstCoefficient + program_.coefficients);
    expect(is_input || (n >= kFirstStep && n < kFirstStep + program_.size), "there is no value ",
           n);
    return int(n);
  }

  void add_step(const Words& words) {
    const Spelling* found = std::find_if(std::begin(kSpellings), std::end(kSpellings),
                                         [&](const Spelling& s) { return s.name == words[0]; });
    expect(found != std::end(kSpellings), "the operation is unknown");
    int bytes = int(found - kSpellings);
    const bool is_constant = Operation(bytes) == Operation::kConstant;
    const size_t operands = found->operands + is_constant;
    expect(words.size() == 1 + operands, "it must have ", operands, " operands");
    if (is_constant) {
      require(constants_ < kMaxConstants, "'expression' has over ", kMaxConstants, " constants");
      program_.constants[constants_] = int(number(words[1]));
      bytes |= constants_++ << 8;
    }
    for (size_t i = 1; i <= found->operands; ++i) bytes |= value(words[i]) << 8 * i;
    program_.steps[program_.size++] = {bytes};
  }

  void set_results(const Words& words) {
    const size_t count = 1 + is_backward_ * program_.coefficients;
    expect(words[0] == "return" && words.size() == 1 + count, "it must return ", count, " values");
    for (size_t i = 0; i < count; ++i) program_.results[i] = value(words[1 + i]);
  }

  const bool is_backward_;
  Program program_{};
  int constants_ = 0;
  std::string_view statement_;
};

}  // namespace

Program parse_expression(std::string_view text, int coefficients, bool is_backward) {
  require(text.size() <= kMostBytes, "'expression' has ", text.size(), " bytes, over ", kMostBytes);
  const Words statements = split(text, ';');
  require(!statements.empty() && statements[0] == kVersion, "'expression' must be of version ",
          kVersion, "; a later release of jaxconv may have written it");
  const int steps = std::max(int(statements.size()) - 2, 0);
  require(0 < steps && steps <= kMaxSteps, "'expression' must have 1 to ", kMaxSteps,
          " steps, got ", steps);
  return Parser(coefficients, is_backward).parse(statements);
}

}  // namespace jaxconv
