#include "file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

#include "errors.h"

namespace harness {

void fail_to(const std::string& action) {
  const int number = errno;
  fail(number == ENOMEM ? kMemoryError : kMachineError, "Cannot ", action, ": ",
       std::generic_category().message(number), ".");
}

File::~File() {
  if (*this) close(descriptor_);
}

File File::duplicate() const {
  File copy(fcntl(descriptor_, F_DUPFD_CLOEXEC, 0));
  if (!copy) fail_to("open a file");
  return copy;
}

struct stat File::status() const {
  struct stat status;
  if (fstat(descriptor_, &status)) fail_to("read a file");
  return status;
}

std::string File::read() const {
  std::string content(status().st_size, '\0');
  for (size_t done = 0; done < content.size();) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pread(descriptor_, &content[done], content.size() - done, done));
    if (count < 0) fail_to("read a file");
    if (count == 0) content.resize(done);
    done += count;
  }
  return content;
}

void File::write(std::string_view content) const {
  while (!content.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(descriptor_, content.data(), content.size()));
    if (count < 0) fail_to("write a file");
    content.remove_prefix(count);
  }
}

Mapping::Mapping(const File& file) {
  const size_t size = file.status().st_size;
  if (!size) return;
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file.descriptor(), 0);
  if (start == MAP_FAILED) fail_to("map a file");
  content_ = {static_cast<char*>(start), size};
}

Mapping::~Mapping() {
  if (!content_.empty()) munmap(const_cast<char*>(content_.data()), content_.size());
}

}  // namespace harness
