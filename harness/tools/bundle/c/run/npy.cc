#include "npy.h"

#include <fcntl.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <fstream>

#include "file.h"

namespace harness {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::pair<std::string_view, DLDataType> kTypes[] = {
    {"<f2", {kDLFloat, 16, 1}}, {"<f4", {kDLFloat, 32, 1}}, {"<f8", {kDLFloat, 64, 1}},
    {"|i1", {kDLInt, 8, 1}},    {"<i2", {kDLInt, 16, 1}},   {"<i4", {kDLInt, 32, 1}},
    {"<i8", {kDLInt, 64, 1}},   {"|u1", {kDLUInt, 8, 1}},   {"<u2", {kDLUInt, 16, 1}},
    {"<u4", {kDLUInt, 32, 1}},  {"<u8", {kDLUInt, 64, 1}},  {"|b1", {kDLBool, 8, 1}}};

template <class T>
T load(const char* data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

double from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                      : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                                     : std::ldexp(fraction, -24);
  return bits >> 15 ? -size : size;
}

// The header is a Python dictionary. This gives what lies between two marks after a key.
std::string field(const std::string& header, const char* key, char opening, char closing) {
  const size_t start = header.find(opening, header.find(':', header.find(key)));
  if (start == std::string::npos) throw std::invalid_argument("its header is damaged");
  return header.substr(start + 1, header.find(closing, start + 1) - start - 1);
}

void to_row_major(Array& array) {
  std::string ordered(array.data.size(), '\0');
  for (size_t from = 0, bytes = array.item_bytes(); from < array.size(); ++from) {
    size_t to = 0, rest = from;
    for (const int64_t size : array.shape) to = to * size + rest % size, rest /= size;
    std::memcpy(&ordered[to * bytes], &array.data[from * bytes], bytes);
  }
  array.data = std::move(ordered);
}

Array parse_npy(const std::string& content) {
  if (content.rfind("PK", 0) == 0) throw std::invalid_argument("it is an .npz. Use np.save");
  if (content.size() < 12 || content.rfind(kMagic, 0) != 0) {
    throw std::invalid_argument("it is no .npy file");
  }
  const size_t start = content[6] == 1 ? 10 + size_t(load<uint16_t>(&content[8]))
                                       : 12 + size_t(load<uint32_t>(&content[8]));
  const std::string header = content.substr(0, start), type = field(header, "descr", '\'', '\'');
  const auto known = std::find_if(std::begin(kTypes), std::end(kTypes),
                                  [&](const auto& entry) { return entry.first == type; });
  if (known == std::end(kTypes)) {
    throw std::invalid_argument(text("its type, ", type, ", is no little-endian number"));
  }
  Array array{known->second, {}, content.substr(header.size())};
  std::istringstream sizes(field(header, "shape", '(', ')'));
  size_t bytes = array.item_bytes();
  for (int64_t size; sizes >> size; sizes.ignore(2, ',')) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) bytes = -1;
    array.shape.push_back(size);
  }
  if (bytes != array.data.size()) throw std::invalid_argument("its length does not fit its shape");
  if (header.find("True") != std::string::npos) to_row_major(array);  // 'fortran_order'
  return array;
}

}  // namespace

Array Array::copy_of(const DLTensor& tensor) {
  return {tensor.dtype,
          {tensor.shape, tensor.shape + tensor.ndim},
          {data_of(tensor), ffi::GetDataSize(tensor)}};
}

DLTensor Array::tensor() const {
  return {const_cast<char*>(data.data()),
          {kDLCPU, 0},
          int32_t(shape.size()),
          dtype,
          const_cast<int64_t*>(shape.data()),
          nullptr,
          0};
}

long double Array::operator[](size_t index) const {
  const char* item = &data[index * item_bytes()];
  if (dtype.code == kDLFloat) {
    return dtype.bits == 16   ? from_half(load<uint16_t>(item))
           : dtype.bits == 32 ? load<float>(item)
                              : load<double>(item);
  }
  uint64_t bits = 0;
  std::memcpy(&bits, item, item_bytes());
  if (dtype.code != kDLInt) return bits;
  return int64_t(bits << (64 - dtype.bits)) >> (64 - dtype.bits);
}

Array read_npy(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail(kInputError, "Cannot read ", path.string(), ": ", std::strerror(errno), ".");
  std::ostringstream content;
  content << file.rdbuf();
  try {
    return parse_npy(content.str());
  } catch (const std::invalid_argument& error) {
    fail(kInputError, "Cannot read ", path.string(), ": ", error.what(), ".");
  }
}

void write_npy(const std::filesystem::path& path, const Array& array) {
  const auto known = std::find_if(std::begin(kTypes), std::end(kTypes),
                                  [&](const auto& entry) { return entry.second == array.dtype; });
  if (known == std::end(kTypes)) fail(kInputError, "An .npy file cannot hold ", array.describe());
  std::string header = text("{'descr': '", known->first, "', 'fortran_order': False, 'shape': (");
  for (const int64_t size : array.shape) header += text(size, ", ");
  header += ")}";
  header += std::string(63 - (header.size() + 10) % 64, ' ') + "\n";
  const std::string staging = text(path.string(), ".", getpid(), ".partial");
  try {
    const File file(open(staging.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0666));
    if (!file) fail_to("write " + path.string());
    file.write(text(kMagic, '\1', '\0', char(header.size()), char(header.size() >> 8), header));
    file.write(array.data);
    if (rename(staging.c_str(), path.c_str())) fail_to("write " + path.string());
  } catch (...) {
    unlink(staging.c_str());
    throw;
  }
}

}  // namespace harness
