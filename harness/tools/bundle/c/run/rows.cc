#include "rows.h"

#include <cmath>
#include <functional>

namespace harness {
namespace {

class Ranking {
 public:
  Ranking(std::vector<RankedOutput>& outputs, size_t rows, const Array& scores, size_t number)
      : outputs_(outputs), rows_(rows), scores_(scores), number_(number) {}

  void match() {
    // However near-ties fall, the n-th best score stays where it is.
    for (size_t row = 0; row < rows_; ++row) {
      if (!is_near(&RankedOutput::actual, row, row, true)) return;
    }
    const std::vector<int> owners = assignment();
    std::vector<int> partners(rows_, -1);
    for (size_t got = 0; got < rows_; ++got) {
      if (owners[got] >= 0) partners[owners[got]] = got;
    }
    // A row may lose a near-tie for the last place. If most need that excuse, none gets it.
    if (2 * size_t(std::count(partners.begin(), partners.end(), -1)) > rows_) return;
    for (size_t row = 0; row < rows_; ++row) {
      if (partners[row] < 0 && !ties_for_last(&RankedOutput::expected, row)) return;
      if (owners[row] < 0 && !ties_for_last(&RankedOutput::actual, row)) return;
    }
    for (RankedOutput& output : outputs_) {
      const size_t bytes = width(output) * output.actual.item_bytes(), first = number_ * rows_;
      const std::string before = output.actual.data.substr(first * bytes, rows_ * bytes);
      for (size_t row = 0; row < rows_; ++row) {
        const size_t at = (first + row) * bytes;
        const char* from =
            partners[row] < 0 ? &output.expected.data[at] : &before[partners[row] * bytes];
        std::copy_n(from, bytes, &output.actual.data[at]);
      }
    }
  }

 private:
  size_t width(const RankedOutput& output) const {
    return output.expected.size() / scores_.shape.at(0) / rows_;
  }
  bool is_score(size_t column) const { return scores_[number_ * scores_.shape.at(1) + column]; }

  // Whether that row of `source` lies within the limits of the expected row `wanted`.
  bool is_near(Array RankedOutput::* source, size_t row, size_t wanted, bool scores_only) const {
    size_t column = 0;
    for (const RankedOutput& output : outputs_) {
      for (size_t n = 0, count = width(output); n < count; ++n, ++column) {
        if (scores_only && !is_score(column)) continue;
        const size_t at = (number_ * rows_ + wanted) * count + n;
        const long double value = (output.*source)[(number_ * rows_ + row) * count + n];
        if (!(std::abs(value - output.expected[at]) <= output.largest[at])) return false;
      }
    }
    return true;
  }

  bool ties_for_last(Array RankedOutput::* source, size_t row) const {
    for (int64_t column = 0; column < scores_.shape.at(1); ++column) {
      if (is_score(column)) return is_near(source, row, rows_ - 1, true);
    }
    return false;
  }

  // A largest matching, by augmenting paths: the expected row of each actual one, or -1.
  std::vector<int> assignment() const {
    std::vector<int> owners(rows_, -1);
    std::vector<bool> seen;
    const std::function<bool(size_t)> place = [&](size_t wanted) {
      for (size_t offset = 0; offset < rows_; ++offset) {
        const size_t got = (wanted + offset) % rows_;
        if (seen[got] || !is_near(&RankedOutput::actual, got, wanted, false)) continue;
        seen[got] = true;
        if (owners[got] < 0 || place(owners[got])) return owners[got] = wanted, true;
      }
      return false;
    };
    for (size_t wanted = 0; wanted < rows_; ++wanted) seen.assign(rows_, false), place(wanted);
    return owners;
  }

  std::vector<RankedOutput>& outputs_;
  const size_t rows_;
  const Array& scores_;
  const size_t number_;
};

}  // namespace

void match_rows(std::vector<RankedOutput>& outputs, size_t rows, const Array& scores) {
  for (int64_t number = 0; number < scores.shape.at(0); ++number) {
    Ranking(outputs, rows, scores, number).match();
  }
}

}  // namespace harness
