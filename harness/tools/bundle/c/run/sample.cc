// tools/verify/compare.py makes the same comparison, and docs/verification.md gives the reasons.
#include "sample.h"

#include <cmath>
#include <fstream>

#include "rows.h"

namespace harness {
namespace {

// The mean bias, error of scale and error of each group of elements.
struct Means {
  double sums[3] = {};
  size_t count = 0;

  void add(double error, long double expected) {
    sums[0] += error, sums[1] += error * ((expected > 0) - (expected < 0));
    sums[2] += std::abs(error), ++count;
  }
};

// The slice that an element lies in. `kept` has the output's shape, with 1 where it is averaged.
size_t slice_of(size_t element, const std::vector<int64_t>& shape,
                const std::vector<int64_t>& kept) {
  size_t slice = 0, stride = 1;
  for (size_t axis = shape.size(); axis--; element /= shape[axis]) {
    slice += element % shape[axis] % kept.at(axis) * stride;
    stride *= kept[axis];
  }
  return slice;
}

}  // namespace

Sample::Sample(const std::filesystem::path& folder) : folder_(folder) {
  std::ifstream file(folder / "sample.json");
  if (!file) fail(kInputError, folder.string(), " holds no sample. Give a bundle's with --sample.");
  index_ = Json::parse(text(file.rdbuf()));
}

Array Sample::array(const char* kind, size_t number) const {
  return read_npy(folder_ / text(kind, "-", number, ".npy"));
}

std::vector<Array> Sample::inputs() const {
  std::vector<Array> arrays;
  for (size_t n = 0; n < index_["inputs"].items().size(); ++n) arrays.push_back(array("input", n));
  return arrays;
}

std::vector<std::string> Sample::warnings() const {
  std::vector<std::string> found;
  for (const Json& item : index_["warnings"].items()) found.push_back(item.string());
  return found;
}

std::vector<Comparison> Sample::compare(const std::vector<Array>& outputs) const {
  if (outputs.size() != index_["outputs"].items().size()) {
    fail(kInputError, "The sample in ", folder_.string(), " is another model's.");
  }
  std::vector<Comparison> results;
  for (size_t n = 0; n < outputs.size(); ++n) results.push_back(compare(n, outputs[n]));
  const std::vector<Json> groups = index_["ranked"].items();
  for (size_t group = 0; group < groups.size(); ++group) {
    const std::vector<int64_t> members = groups[group]["outputs"].integers();
    std::vector<RankedOutput> ranked;
    bool is_wrong = false, has_shapes = true;
    for (const int64_t n : members) {
      ranked.push_back({outputs.at(n), array("output", n), array("largest", n)});
      is_wrong |= !results[n].fault.empty();
      has_shapes &= ranked.back().expected.describe() == outputs[n].describe();
    }
    if (!is_wrong || !has_shapes) continue;
    match_rows(ranked, groups[group]["rows"].integer(), array("scores", group));
    std::vector<Comparison> matched;
    for (size_t n = 0; n < members.size(); ++n) {
      if (Comparison one = compare(members[n], ranked[n].actual); one.fault.empty()) {
        matched.push_back(one);
      }
    }
    for (size_t n = 0; matched.size() == members.size() && n < members.size(); ++n) {
      results[members[n]] = matched[n];
    }
  }
  return results;
}

Comparison Sample::compare(size_t output, const Array& actual) const {
  Comparison result{index_["outputs"].items()[output]["name"].string()};
  const Array expected = array("output", output), largest = array("largest", output);
  if (actual.describe() != expected.describe() || largest.shape != expected.shape) {
    result.fault = text("is ", actual.describe(), ", and should be ", expected.describe());
    return result;
  }
  std::vector<double> errors(expected.size());
  size_t off = 0, worst = 0, nans = 0;
  for (size_t n = 0; n < errors.size(); ++n) {
    const long double got = actual[n], wanted = expected[n];
    nans += std::isnan(wanted);
    if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
    errors[n] = got - wanted;
    constexpr double kHuge = std::numeric_limits<float>::max();  // JSON has no infinity.
    const double error = std::fmin(std::abs(errors[n]), kHuge);
    const double share = std::fmin(error / largest[n], kHuge);
    off += share > 1, result.max_error = std::max(result.max_error, error);
    if (share > result.tolerance_used) result.tolerance_used = share, worst = n;
  }
  if (off) {
    result.fault = text(off, " of ", errors.size(), " values are off; element ", worst, " is ",
                        actual[worst], " for ", expected[worst]);
  } else if (nans && nans == errors.size()) {
    result.fault = "the reference is all NaN, so there is nothing to match";
  } else if (result.max_error > 0) {
    result.fault = systematic_error(output, expected, errors);
  }
  return result;
}

// Rounding scatters, so errors that each pass may still be too many, or all on one side.
std::string Sample::systematic_error(size_t output, const Array& expected,
                                     const std::vector<double>& errors) const {
  const Json facts = index_["outputs"].items()[output];
  const Array unit = array("unit", output), classes = array("classes", output);
  const Array limits = array("means", output);
  if (unit.shape != expected.shape || classes.shape != expected.shape) {
    fail(kInputError, "The sample in ", folder_.string(), " is damaged.");
  }
  std::vector<Means> groups(limits.size() / 3);
  for (size_t n = 0; n < errors.size(); ++n) {
    if (classes[n] >= 0) groups.at(classes[n]).add(errors[n] / unit[n], expected[n]);
  }
  for (const Json& slicing : facts["slicings"].items()) {
    const std::vector<int64_t> kept = slicing["shape"].integers();
    const size_t first = slicing["first"].integer();
    for (size_t n = 0; n < errors.size(); ++n) {
      groups.at(first + slice_of(n, expected.shape, kept)).add(errors[n] / unit[n], expected[n]);
    }
  }
  constexpr const char* kKinds[] = {"bias", "error of scale", "mean error"};
  for (size_t n = 0; n < limits.size(); ++n) {
    const Means& group = groups[n % groups.size()];
    const size_t kind = n / groups.size();
    if (const double mean = std::abs(group.sums[kind]) / group.count; mean > limits[n]) {
      return text("the ", kKinds[kind], " in a group of ", group.count, " values is ",
                  std::round(100 * mean / limits[n]), "% of what rounding explains");
    }
  }
  if (!facts["is_noisy"].integer()) return "";
  double error = 0, size = 0;
  for (size_t n = 0; n < errors.size(); ++n) {
    if (std::isfinite(expected[n])) error += std::abs(errors[n]), size += std::abs(expected[n]);
  }
  return 2 * error > size ? "the errors are over half of the values, which is no match" : "";
}

}  // namespace harness
