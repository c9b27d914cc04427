// What the runtime's entry points need of whatever runs the kernels.
#pragma once
#include <cstdlib>
#include <memory>
#include <string>

struct Grid {
  unsigned blocks[2], threads;
};

struct Kernel {
  virtual ~Kernel() = default;
  // Runs to its end. A failure is a std::runtime_error.
  virtual void run(Grid grid, const void* args) = 0;
};

std::unique_ptr<Kernel> load_host_kernel(const std::string& binary, const std::string& name);
std::unique_ptr<Kernel> load_spirv_kernel(const std::string& binary, const std::string& name);

inline std::string setting(const std::string& name, const char* otherwise = "") {
  const char* value = std::getenv(("HIP_SIMULATOR_" + name).c_str());
  return value ? value : otherwise;
}

inline int wave_size() { return setting("DEVICE").starts_with("gfx9") ? 64 : 32; }

// A runtime is given a binary with no length, so ours start with one.
struct Envelope {
  static constexpr size_t MAGIC = 0x6d6973'2d706968;
  size_t magic, bytes;
};
