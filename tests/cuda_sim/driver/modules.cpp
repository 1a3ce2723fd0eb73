// Loading a cubin or PTX, which here means loading the g++ build of its source.
#include <dlfcn.h>
#include <elf.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <sstream>

#include "driver.h"

namespace sim {

struct Module : Owned {
  std::map<std::string, CUfunction> functions;
};

static Table<Module, CUmodule> modules;
static Table<Kernel, CUfunction> kernels;

std::shared_ptr<Kernel> find_kernel(CUfunction handle) {
  auto kernel = kernels.at(handle);
  kernel->check_alive();
  return kernel;
}

// The API passes no size. A cubin ends with one of its two tables, and PTX with a zero.
static size_t image_size(const void* image) {
  if (strncmp(static_cast<const char*>(image), ELFMAG, SELFMAG))
    return strlen(static_cast<const char*>(image));
  Elf64_Ehdr header;
  memcpy(&header, image, sizeof header);
  return std::max(header.e_shoff + header.e_shnum * header.e_shentsize,
                  header.e_phoff + header.e_phnum * header.e_phentsize);
}

struct MemoryFile {
  int descriptor = memfd_create("cuda-sim", MFD_CLOEXEC);
  ~MemoryFile() { close(descriptor); }
};

// Runs build_kernels.py, whose copy lies beside this library, and returns what it prints.
static std::string build(const void* image) {
  MemoryFile input, output;
  size_t size = image_size(image);
  require(pwrite(input.descriptor, image, size, 0) == ssize_t(size), CUDA_ERROR_INVALID_IMAGE);

  Dl_info self;
  dladdr(reinterpret_cast<void*>(build), &self);
  std::string script = self.dli_fname;
  script.replace(script.rfind('/'), std::string::npos, "/build_kernels.py");
  std::string capability = std::to_string(compute_capability());
  const char* command[] = {SIM_PYTHON, "-I", "-S", script.c_str(), capability.c_str(), nullptr};

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input.descriptor, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, output.descriptor, STDOUT_FILENO);
  pid_t child;
  int status = posix_spawn(&child, command[0], &files, nullptr, const_cast<char**>(command), environ);
  posix_spawn_file_actions_destroy(&files);
  require(status == 0, CUDA_ERROR_UNKNOWN, "cannot start " SIM_PYTHON);
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  require(status == 0, CUDA_ERROR_UNKNOWN, "the kernels could not be built for the simulator");

  std::string text(lseek(output.descriptor, 0, SEEK_END), 0);
  require(pread(output.descriptor, text.data(), text.size(), 0) >= 0, CUDA_ERROR_UNKNOWN);
  return text;
}

// A driver compiles no PTX from a later release of CUDA than its own.
static void check_release(const char* image) {
  const char* release = strncmp(image, ELFMAG, SELFMAG) ? strstr(image, ", release ") : nullptr;
  int major, minor, driver;
  cuDriverGetVersion(&driver);
  if (release && sscanf(release, ", release %d.%d", &major, &minor) == 2)
    require(major * 1000 + minor * 10 <= driver, CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
}

static CUmodule load_module(const void* image) {
  auto module = std::make_shared<Module>();
  require(image, CUDA_ERROR_INVALID_VALUE);
  check_release(static_cast<const char*>(image));
  std::istringstream lines(build(image));
  std::string word, text;
  void* library = nullptr;
  Span library_image{};
  std::shared_ptr<Kernel> kernel;
  while (lines >> word) {
    if (word == "error") {
      int code;
      lines >> code;
      getline(lines >> std::ws, text);
      throw Error{CUresult(code), lines ? text : ""};
    } else if (word == "library") {
      lines >> library_image.size;
      getline(lines >> std::ws, text);
      library = dlopen(text.c_str(), RTLD_NOW);
      if (!library) throw Error{CUDA_ERROR_UNKNOWN, dlerror()};
    } else if (word == "kernel") {
      kernel = std::make_shared<Kernel>();
      lines >> kernel->name >> kernel->max_threads >> kernel->shared_bytes;
      void* entry = dlsym(library, ("entry_" + kernel->name).c_str());
      Dl_info where;
      dladdr(entry, &where);
      library_image.begin = static_cast<char*>(where.dli_fbase);
      kernel->image = library_image;
      kernel->entry = reinterpret_cast<Entry (*)()>(entry)();
      CUfunction& function = module->functions[kernel->name];
      if (function) kernels.at(function)->counted = kernel;
      else function = kernels.add(kernel);
    } else {
      size_t offset, size;
      lines >> offset >> size;
      kernel->shared.push_back({library_image.begin + offset, size});
    }
  }
  CUmodule handle = modules.add(module);
  for (auto& [name, function] : module->functions) kernels.at(function)->module = handle;
  return handle;
}

}  // namespace sim

using namespace sim;

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return api([&] { *handle = load_module(image); });
}

CUresult cuModuleLoadDataEx(CUmodule* handle, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
  for (unsigned i = 0; i < count; ++i) {
    if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
        options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
      values[i] = nullptr;
  }
  return cuModuleLoadData(handle, image);
}

CUresult cuModuleUnload(CUmodule handle) {
  return api([&] {
    auto module = modules.at(handle);
    finish_all(*module->context);
    for (auto& [name, function] : module->functions) {
      kernels.at(function)->unloaded = true;
      kernels.remove(function);
    }
    modules.remove(handle);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return api([&] {
    auto module = modules.at(handle);
    module->check_alive();
    require(module->functions.count(name), CUDA_ERROR_NOT_FOUND);
    *function = module->functions[name];
  });
}

CUresult cuFuncGetModule(CUmodule* module, CUfunction function) {
  return api([&] { *module = find_kernel(function)->module; });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
  return api([&] {
    auto kernel = find_kernel(handle);
    switch (attribute) {
      case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = kernel->max_threads; break;
      case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = kernel->shared_bytes; break;
      default: throw Error{CUDA_ERROR_NOT_SUPPORTED, "this function attribute is not simulated"};
    }
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return api([&] {
    auto kernel = find_kernel(handle);
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_NOT_SUPPORTED,
            "this function attribute is not simulated");
    require(value >= 0 && kernel->shared_bytes + value <= most_shared_bytes(),
            CUDA_ERROR_INVALID_VALUE, "the device does not have that much shared memory");
    kernel->most_dynamic_bytes = value;
  });
}

// pycuda calls this before a launch, although cuLaunchKernel overrides it.
CUresult cuFuncSetBlockShape(CUfunction handle, int, int, int) {
  return api([&] { find_kernel(handle); });
}
