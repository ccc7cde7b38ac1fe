#include "preheat/files/shared_library.hpp"

#include <dlfcn.h>

namespace preheat {

SharedLibrary::SharedLibrary(const std::string& name) : handle_(::dlopen(name.c_str(), RTLD_LAZY | RTLD_GLOBAL)) {
  if (handle_ == nullptr) error_ = ::dlerror();
}

void* SharedLibrary::address(const char* name) const { return loaded() ? ::dlsym(handle_, name) : nullptr; }

}  // namespace preheat
