// The entry points of the HIP runtime, for GPUs whose memory is the host's. All work is done as it is queued.
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#include "device.h"

namespace {

enum Status { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 100, INVALID_IMAGE = 200, LAUNCH_FAILURE = 719 };

constexpr size_t MEMORY_BYTES = size_t(8) << 30, PAGE = 4096, ALIGNMENT = 256, MOST_POISON = 64 << 20;

using Clock = std::chrono::steady_clock;

struct Module {
  std::string binary;
  std::unique_ptr<Kernel> kernel;
};

struct Mapping {
  char* start;
  size_t bytes;
  int device;
};

std::mutex mappings_lock;
std::map<void*, Mapping> mappings;
std::map<int, size_t> mapped_bytes;
thread_local int current_device;

int rocm() { return std::stoi(setting("ROCM", "6")); }
int device_count() { return std::stoi(setting("GPUS", "1")); }
size_t round_up(size_t bytes, size_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

int describe(char* properties, size_t bytes, size_t architecture_offset) {
  std::memset(properties, 0, bytes);
  const std::string name = setting("DEVICE") == "spirv" ? "gfx1010" : setting("DEVICE");
  std::strcpy(properties + architecture_offset, (name + (wave_size() == 64 ? ":sramecc+:xnack-" : "")).c_str());
  return SUCCESS;
}

template <class Work>
int reporting(Status failure, Work work) {
  try {
    return work(), SUCCESS;
  } catch (const std::exception& error) {
    return std::fprintf(stderr, "HIP simulator: %s\n", error.what()), failure;
  }
}

}  // namespace

extern "C" {

int hipRuntimeGetVersion(int* version) { return *version = rocm() * 10'000'000 + 200'000, SUCCESS; }
int hipInit(unsigned) { return setting("DEVICE") == "clang" ? NO_DEVICE : SUCCESS; }
int hipGetDeviceCount(int* count) { return *count = device_count(), SUCCESS; }
int hipSetDevice(int index) { return index < device_count() ? (current_device = index, SUCCESS) : INVALID_VALUE; }
int hipDeviceTotalMem(size_t* bytes, int) { return *bytes = MEMORY_BYTES, SUCCESS; }
int hipDeviceGetName(char* name, int size, int) { return std::snprintf(name, size, "Simulated GPU"), SUCCESS; }
int hipGetDeviceProperties(char* properties, int) { return describe(properties, 792, 396); }
int hipGetDevicePropertiesR0600(char* properties, int) {
  return rocm() < 6 ? INVALID_VALUE : describe(properties, 1472, 1160);
}

const char* hipGetErrorName(int status) {
  if (status == OUT_OF_MEMORY) return "hipErrorOutOfMemory";
  if (status == INVALID_IMAGE) return "hipErrorInvalidImage";
  return status == LAUNCH_FAILURE ? "hipErrorLaunchFailure" : "hipErrorInvalidValue";
}

int hipDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int MULTIPROCESSORS = 63, WAVE = 87;
  if (attribute != MULTIPROCESSORS && attribute != WAVE) return INVALID_VALUE;
  return *value = attribute == WAVE ? wave_size() : std::stoi(setting("UNITS", "6")), SUCCESS;
}

int hipMemGetInfo(size_t* free, size_t* total) {
  const std::lock_guard guard(mappings_lock);
  return *free = MEMORY_BYTES - mapped_bytes[current_device], *total = MEMORY_BYTES, SUCCESS;
}

// New memory reads as NaN, and ends at a page that faults.
int hipMalloc(void** pointer, size_t bytes) {
  const std::lock_guard guard(mappings_lock);
  const size_t usable = round_up(bytes, PAGE);
  if (usable + PAGE > MEMORY_BYTES - mapped_bytes[current_device]) return OUT_OF_MEMORY;
  void* pages = mmap(nullptr, usable + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED || mprotect(pages, usable, PROT_READ | PROT_WRITE)) return OUT_OF_MEMORY;
  std::memset(pages, 0xff, std::min(usable, MOST_POISON));
  *pointer = static_cast<char*>(pages) + usable - round_up(bytes, ALIGNMENT);
  mappings[*pointer] = {static_cast<char*>(pages), usable + PAGE, current_device};
  return mapped_bytes[current_device] += usable + PAGE, SUCCESS;
}

int hipFree(void* pointer) {
  const std::lock_guard guard(mappings_lock);
  const auto entry = mappings.extract(pointer);
  if (!entry) return INVALID_VALUE;
  munmap(entry.mapped().start, entry.mapped().bytes);
  return mapped_bytes[entry.mapped().device] -= entry.mapped().bytes, SUCCESS;
}

int hipHostMalloc(void** pointer, size_t bytes, unsigned) { return hipMalloc(pointer, bytes); }
int hipHostFree(void* pointer) { return hipFree(pointer); }
int hipHostRegister(void*, size_t, unsigned) { return SUCCESS; }
int hipHostUnregister(void*) { return SUCCESS; }
int hipMemsetAsync(void* to, int value, size_t bytes, void*) { return std::memset(to, value, bytes), SUCCESS; }
int hipMemcpyAsync(void* to, const void* from, size_t bytes, int, void*) {
  return std::memcpy(to, from, bytes), SUCCESS;
}

int hipModuleLoadData(Module** module, const char* image) {
  Envelope envelope;
  std::memcpy(&envelope, image, sizeof envelope);
  if (envelope.magic != Envelope::MAGIC) return INVALID_IMAGE;
  return *module = new Module{{image + sizeof envelope, envelope.bytes}}, SUCCESS;
}

int hipModuleGetFunction(Kernel** kernel, Module* module, const char* name) {
  return reporting(INVALID_IMAGE, [&] {
    module->kernel = (setting("DEVICE") == "spirv" ? load_spirv_kernel : load_host_kernel)(module->binary, name);
    *kernel = module->kernel.get();
  });
}

int hipModuleUnload(Module* module) { return delete module, SUCCESS; }

int hipModuleLaunchKernel(Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                          unsigned threads_z, unsigned shared_bytes, int* stream, void** args, void** extra) {
  return reporting(LAUNCH_FAILURE, [&] {
    if (z != 1 || threads_y != 1 || threads_z != 1 || shared_bytes || extra) {
      throw std::runtime_error("only grids of two dimensions, blocks of one, and static shared memory are simulated");
    }
    if (!x || !y || y > 65536 || !threads || threads > 1024 || size_t(x) * threads >> 32) {
      throw std::runtime_error("a launch is empty or too large");
    }
    if (*stream != current_device) throw std::runtime_error("a launch is on another GPU's stream");
    kernel->run({{x, y}, threads}, args[0]);
  });
}

// A stream is the index of its GPU.
int hipStreamCreateWithFlags(int** stream, unsigned) { return *stream = new int(current_device), SUCCESS; }
int hipStreamSynchronize(int*) { return SUCCESS; }
int hipStreamWaitEvent(int*, Clock::time_point*, unsigned) { return SUCCESS; }
int hipStreamDestroy(int* stream) { return delete stream, SUCCESS; }

int hipEventCreate(Clock::time_point** event) { return *event = new Clock::time_point, SUCCESS; }
int hipEventRecord(Clock::time_point* event, int*) { return *event = Clock::now(), SUCCESS; }
int hipEventSynchronize(Clock::time_point*) { return SUCCESS; }
int hipEventDestroy(Clock::time_point* event) { return delete event, SUCCESS; }
int hipEventElapsedTime(float* milliseconds, Clock::time_point* start, Clock::time_point* end) {
  return *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count(), SUCCESS;
}
}
