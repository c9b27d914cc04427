// Runs a kernel that was compiled for the host: one block at a time, with a fiber for each thread.
//
// A fiber runs until it must wait for others. Blocks take their threads in opposite orders by turns, and shared memory
// starts as NaN, so that many a missing barrier shows. Nothing runs at the same time, so missing fences do not.
#include "fibers.h"

#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <vector>

#include "builtins.h"
#include "device.h"

namespace {

constexpr size_t STACK_BYTES = (128 << 10) + 320, MOST_THREADS = 1024, SHARED_BYTES = 64 << 10;

// Saves the registers that a call must keep, and returns on another stack.
[[gnu::naked]] void switch_stacks(void** save, void* resume) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

struct Fiber {
  void* stack;
  Wait wait;
  const void* instruction;
  Offer offer;
};

// One for each thread of the host.
struct Block {
  const unsigned wave = wave_size();
  const std::unique_ptr<char[]> stacks{new char[MOST_THREADS * STACK_BYTES]};
  Fiber fibers[MOST_THREADS];
  Meeting meeting;
  void* scheduler;
  void (*entry)(const void*);
  const void* args;
  const char* problem;
  Grid grid;
  unsigned index[2], thread;

  void start_fibers();
  bool release(unsigned first, unsigned end);
  void run_wave(unsigned first, bool backwards);
  void run(bool backwards);
};

[[gnu::tls_model("initial-exec")]] thread_local Block* block;

void yield(Wait wait) {
  Fiber& fiber = block->fibers[block->thread];
  fiber.wait = wait;
  switch_stacks(&fiber.stack, block->scheduler);
}

void run_thread() {
  block->entry(block->args);
  yield(Wait::ENDED);
}

void Block::start_fibers() {
  for (unsigned i = 0; i < grid.threads; i++) {
    void** top = reinterpret_cast<void**>(&stacks[(i + 1) * STACK_BYTES]);
    top[-2] = reinterpret_cast<void*>(run_thread);
    fibers[i].stack = top - 8;
    fibers[i].wait = Wait::NOTHING;
  }
}

// Lets some of a wave's lanes go on, if any wait for less than the whole block.
bool Block::release(unsigned first, unsigned end) {
  uint64_t waiting[int(Wait::NOTHING)] = {};
  for (unsigned i = first; i < end; i++) waiting[int(fibers[i].wait)] |= uint64_t(1) << (i - first);
  const uint64_t matrix = waiting[int(Wait::WHOLE_WAVE)];
  uint64_t within = waiting[int(Wait::SHUFFLE)], across = waiting[int(Wait::OTHER_GROUP)];
  // One shuffle may have lanes of both kinds.
  for (unsigned i = first; across && i < end; i++) {
    const uint64_t lane = within & uint64_t(1) << (i - first);
    if (fibers[i].instruction == fibers[first + std::countr_zero(across)].instruction) within ^= lane, across |= lane;
  }
  meeting.present = within ?: across ?: waiting[int(Wait::ACTIVE_LANES)] ?: matrix;
  if (matrix && meeting.present == matrix && matrix != ~uint64_t(0) >> (64 - wave)) {
    throw std::runtime_error("only part of a wave reached a matrix instruction");
  }
  for (unsigned i = first; i < end; i++) {
    if (!(meeting.present >> (i - first) & 1)) continue;
    if (meeting.present == matrix) {
      meeting.offers[i - first] = fibers[i].offer;
    } else {
      meeting.offers[i - first].word = fibers[i].offer.word;
    }
    fibers[i].wait = Wait::NOTHING;
  }
  return meeting.present;
}

void Block::run_wave(unsigned first, bool backwards) {
  const unsigned end = std::min(first + wave, grid.threads);
  do {
    for (unsigned i = first; i < end; i++) {
      thread = backwards ? first + end - 1 - i : i;
      if (fibers[thread].wait == Wait::NOTHING) switch_stacks(&scheduler, fibers[thread].stack);
      if (problem) throw std::runtime_error(problem);
    }
  } while (release(first, end));
}

void Block::run(bool backwards) {
  start_fibers();
  const unsigned waves = (grid.threads + wave - 1) / wave;
  for (bool waiting = true; waiting;) {
    for (unsigned i = 0; i < waves; i++) run_wave((backwards ? waves - 1 - i : i) * wave, backwards);
    waiting = false;
    for (unsigned i = 0; i < grid.threads; i++) {
      if (fibers[i].wait == Wait::BLOCK) fibers[i].wait = Wait::NOTHING, waiting = true;
    }
  }
}

// A kernel's shared memory is its library's thread-local storage.
size_t shared_bytes_of(const std::string& binary) {
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(binary.data());
  const auto* segments = reinterpret_cast<const Elf64_Phdr*>(&binary[header.e_phoff]);
  const auto* end = segments + header.e_phnum;
  const auto* segment = std::ranges::find(segments, end, Elf64_Word(PT_TLS), &Elf64_Phdr::p_type);
  return segment == end ? 0 : segment->p_memsz;
}

class HostKernel : public Kernel {
 public:
  HostKernel(const std::string& binary, const std::string& name) : name(name), shared_bytes(shared_bytes_of(binary)) {
    if (shared_bytes > SHARED_BYTES + sizeof(SimulatedAnchor))
      throw std::runtime_error(name + " has too much shared memory");
    // The kernel finds its builtins in this library.
    Dl_info self;
    dladdr(reinterpret_cast<void*>(run_thread), &self);
    dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
    std::string path = setting("WORK") + "/kernel-XXXXXX";
    close(mkstemp(path.data()));
    std::ofstream(path, std::ios::binary) << binary;
    library = dlopen(path.c_str(), RTLD_NOW);
    std::filesystem::remove(path);
    if (!library) throw std::runtime_error(dlerror());
    entry = static_cast<const SimulatedEntry*>(dlsym(library, "simulated_entry"));
  }

  ~HostKernel() override { dlclose(library); }

  void run(Grid grid, const void* args) override {
    thread_local const auto own = std::make_unique<Block>();
    block = own.get();
    block->entry = entry->run, block->args = args, block->grid = grid, block->problem = nullptr;
    void* shared;
    entry->allocate_shared();
    dlinfo(library, RTLD_DI_TLS_DATA, &shared);
    try {
      for (size_t i = size_t(grid.blocks[0]) * grid.blocks[1]; i--;) {
        block->index[0] = i % grid.blocks[0], block->index[1] = i / grid.blocks[0];
        std::memset(shared, 0xff, shared_bytes);
        block->run(i % 2);
      }
    } catch (const std::exception& error) {
      throw std::runtime_error(name + ": " + error.what());
    }
  }

 private:
  const std::string name;
  const size_t shared_bytes;
  void* library;
  const SimulatedEntry* entry;
};

}  // namespace

std::unique_ptr<Kernel> load_host_kernel(const std::string& binary, const std::string& name) {
  return std::make_unique<HostKernel>(binary, name);
}

int lane_index() { return block->thread & (block->wave - 1); }
Offer& own_offer() { return block->fibers[block->thread].offer; }

const Meeting& meet(Wait wait, const void* instruction) {
  block->fibers[block->thread].instruction = instruction;
  return yield(wait), block->meeting;
}

void fault(const char* problem) {
  block->problem = problem;
  yield(Wait::ENDED);
  std::abort();
}

unsigned __builtin_amdgcn_workitem_id_x() { return block->thread; }
unsigned __builtin_amdgcn_workgroup_id_x() { return block->index[0]; }
unsigned __builtin_amdgcn_workgroup_id_y() { return block->index[1]; }
unsigned short __builtin_amdgcn_workgroup_size_x() { return block->grid.threads; }
unsigned __builtin_amdgcn_grid_size_x() { return block->grid.blocks[0] * block->grid.threads; }
unsigned __builtin_amdgcn_grid_size_y() { return block->grid.blocks[1]; }
void __builtin_amdgcn_s_barrier() { yield(Wait::BLOCK); }
