// Runs SPIR-V on an OpenCL device that shares the host's memory, as pocl's CPU does.
#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>

#include "device.h"

namespace {

using Object = void*;

// Calls OpenCL. The arguments' types must be those of its header.
template <class Result, class... Arguments>
Result call(const char* name, Arguments... arguments) {
  static void* const library = dlopen(setting("OPENCL", "libOpenCL.so.1").c_str(), RTLD_NOW);
  if (!library) throw std::runtime_error("there is no OpenCL library");
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

void check(const char* name, int status) {
  if (status) throw std::runtime_error(name + (" gave " + std::to_string(status)));
}

template <class... Arguments>
void act(const char* name, Arguments... arguments) {
  check(name, call<int>(name, arguments...));
}

template <class... Arguments>
Object create(const char* name, Arguments... arguments) {
  int status = 0;
  const Object object = call<Object>(name, arguments..., &status);
  return check(name, status), object;
}

struct Queue {
  Object device, context, queue;

  Queue() {
    constexpr uint64_t CPU = 2;
    Object platform;
    act("clGetPlatformIDs", 1u, &platform, nullptr);
    act("clGetDeviceIDs", platform, CPU, 1u, &device, nullptr);
    context = create("clCreateContext", nullptr, 1u, &device, nullptr, nullptr);
    queue = create("clCreateCommandQueueWithProperties", context, device, nullptr);
  }
};

class SpirvKernel : public Kernel {
 public:
  SpirvKernel(const std::string& binary, const std::string& name)
      : name(name), argument_bytes(std::stoi(binary.substr(binary.size() - SIZE_DIGITS))) {
    program = create("clCreateProgramWithIL", shared().context, binary.data(), binary.size() - SIZE_DIGITS);
    if (call<int>("clBuildProgram", program, 0u, nullptr, "", nullptr, nullptr)) {
      constexpr unsigned BUILD_LOG = 0x1183;
      std::string log(1 << 16, 0);
      act("clGetProgramBuildInfo", program, shared().device, BUILD_LOG, log.size(), log.data(), nullptr);
      throw std::runtime_error(name + ": " + log);
    }
  }

  ~SpirvKernel() override { call<int>("clReleaseProgram", program); }

  void run(Grid grid, const void* args) override {
    const Object kernel = create("clCreateKernel", program, name.c_str());
    act("clSetKernelArg", kernel, 0u, argument_bytes, args);
    const size_t all[] = {size_t(grid.blocks[0]) * grid.threads, grid.blocks[1]}, block[] = {grid.threads, 1};
    act("clEnqueueNDRangeKernel", shared().queue, kernel, 2u, nullptr, all, block, 0u, nullptr, nullptr);
    act("clFinish", shared().queue);
    act("clReleaseKernel", kernel);
  }

 private:
  static constexpr int SIZE_DIGITS = 8;
  const std::string name;
  const size_t argument_bytes;
  Object program;

  static const Queue& shared() {
    static const Queue queue;
    return queue;
  }
};

}  // namespace

std::unique_ptr<Kernel> load_spirv_kernel(const std::string& binary, const std::string& name) {
  return std::make_unique<SpirvKernel>(binary, name);
}
