#include "artifact.h"

#include <fcntl.h>
#include <sys/file.h>

#include <filesystem>
#include <system_error>

#include "sha256.h"

namespace harness {
namespace {

constexpr const char* kManifest = "manifest.json";

// A missing file is left out.
void add_file(Artifact& artifact, const File& folder, const std::string& name) {
  File file(openat(folder.descriptor(), name.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (file) {
    if (S_ISREG(file.status().st_mode)) artifact.files[name] = std::move(file);
  } else if (errno == EMFILE || errno == ENFILE) {
    fail_to("open " + name);
  } else if (const int number = errno; number != ENOENT && number != ENOTDIR) {
    fail(kInputError, "Cannot read ", name, " in ", artifact.path, ": ",
         std::generic_category().message(number), ".");
  }
}

[[noreturn]] void not_an_artifact(const std::string& path) {
  fail(kInputError, path, " is not an artifact: it has no manifest.json. ",
       "Make one with `harness compile`.");
}

File open_folder(const std::string& path) {
  constexpr int kFlags = O_DIRECTORY | O_CLOEXEC;
  if (File folder(::open(path.c_str(), O_PATH | kFlags)); folder) return folder;
  // Where a file system cannot exchange two folders, a build renames twice under this lock.
  std::error_code ignored;
  const auto parent = std::filesystem::weakly_canonical(path, ignored).parent_path();
  const File lock(::open(parent.empty() ? "." : parent.c_str(), O_RDONLY | kFlags));
  if (lock) flock(lock.descriptor(), LOCK_SH);
  if (File folder(::open(path.c_str(), O_PATH | kFlags)); folder) return folder;
  not_an_artifact(path);
}

bool is_current(const File& folder, const std::string& path) {
  struct stat now, opened = folder.status();
  return !stat(path.c_str(), &now) && now.st_dev == opened.st_dev && now.st_ino == opened.st_ino;
}

Artifact open_files(const File& folder, const std::string& path) {
  Artifact artifact{path, {}, {}};
  add_file(artifact, folder, kManifest);
  if (!artifact.holds(kManifest)) not_an_artifact(path);
  const std::string content = artifact.file(kManifest).read();
  artifact.manifest = Manifest::parse(content, path);
  add_file(artifact, folder, "build.json");
  for (const std::string& name : artifact.manifest.needed_files()) add_file(artifact, folder, name);
  for (const Build& build : artifact.manifest.builds) {
    for (const Region& region : build.regions) add_file(artifact, folder, region.engine);
  }
  return artifact;
}

// A build swaps in a new folder, and then deletes the old one. So the files that are opened through
// one descriptor belong together, and none was missed if that folder is still current afterwards.
Artifact open_one_version(const std::string& path) {
  while (true) {
    const File folder = open_folder(path);
    try {
      Artifact artifact = open_files(folder, path);
      if (is_current(folder, path)) return artifact;
    } catch (const ffi::Error&) {
      if (is_current(folder, path)) throw;
    }
  }
}

}  // namespace

Artifact Artifact::open(const std::string& path) {
  Artifact artifact = open_one_version(path);
  for (const std::string& name : artifact.manifest.needed_files()) {
    if (artifact.sha256(name) != artifact.manifest.hashes[name]) {
      damaged(path, name + " does not match its hash");
    }
  }
  return artifact;
}

const File& Artifact::file(const std::string& name) const {
  if (!holds(name)) damaged(path, name + " is missing");
  return files.at(name);
}

std::string Artifact::sha256(const std::string& name) const {
  return harness::sha256(Mapping(file(name)).content());
}

}  // namespace harness
