// Functions of ours that a library's VM and host code call by name.
#pragma once

#include <tvm/ffi/extra/module.h>

#include <map>

#include "errors.h"

namespace harness {

class FunctionTable final : public ffi::ModuleObj {
 public:
  const char* kind() const override { return "harness"; }
  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) override {
    const auto found = functions_.find(name);
    return found == functions_.end() ? ffi::Optional<ffi::Function>() : found->second;
  }

  template <class Body>
  void add(const std::string& name, Body body) {
    functions_[name] =
        ffi::Function::FromPacked([body](ffi::PackedArgs arguments, ffi::Any* result) {
          if constexpr (std::is_void_v<decltype(body(arguments))>) {
            body(arguments);
          } else {
            *result = body(arguments);
          }
        });
  }

 private:
  std::map<std::string, ffi::Function> functions_;
};

}  // namespace harness
