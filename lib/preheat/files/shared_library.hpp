#pragma once

#include <string>

namespace preheat {

/// A library that is loaded at run time. It is never closed, since those that Preheat loads start threads of their own.
class SharedLibrary {
 public:
  /// `name` is a path, or a name for the dynamic linker to find.
  explicit SharedLibrary(const std::string& name);

  bool loaded() const { return handle_ != nullptr; }
  /// Why it is not loaded.
  const std::string& error() const { return error_; }

  /// Null if the library or the function is absent.
  template <class Signature>
  Signature* function(const char* name) const {
    return reinterpret_cast<Signature*>(address(name));
  }

 private:
  void* address(const char* name) const;

  void* handle_;
  std::string error_;
};

}  // namespace preheat
