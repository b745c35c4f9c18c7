// One whole version of an artifact, with its files held open.
#pragma once

#include <map>
#include <string>

#include "file.h"
#include "manifest.h"

namespace harness {

struct Artifact {
  std::string path;
  Manifest manifest;
  std::map<std::string, File> files;

  // Checks the files against their hashes. Python opens artifacts in the same way, in store.py.
  static Artifact open(const std::string& path);

  bool holds(const std::string& name) const { return files.count(name); }
  const File& file(const std::string& name) const;
  std::string sha256(const std::string& name) const;
};

}  // namespace harness
