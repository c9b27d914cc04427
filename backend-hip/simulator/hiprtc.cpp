// The entry points of hipRTC and comgr, in front of the script `compile`.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "device.h"

namespace fs = std::filesystem;

namespace {

constexpr int COMPILATION_FAILED = 6;
constexpr const char* ISA_NAMES[] = {
    "amdgcn-amd-amdhsa--gfx900",  "amdgcn-amd-amdhsa--gfx906",  "amdgcn-amd-amdhsa--gfx908",
    "amdgcn-amd-amdhsa--gfx90a",  "amdgcn-amd-amdhsa--gfx942",  "amdgcn-amd-amdhsa--gfx950",
    "amdgcn-amd-amdhsa--gfx1010", "amdgcn-amd-amdhsa--gfx1030", "amdgcn-amd-amdhsa--gfx1100",
    "amdgcn-amd-amdhsa--gfx1151", "amdgcn-amd-amdhsa--gfx1201"};

struct Program {
  fs::path folder;
  std::string log, code;
};

std::string read(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void write(const fs::path& path, const char* text) {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << text;
}

std::string word(const std::string& text) {
  std::string quoted = " '";
  for (const char letter : text) quoted += letter == '\'' ? std::string("'\\''") : std::string{letter};
  return quoted + "'";
}

}  // namespace

extern "C" {

int amd_comgr_get_isa_count(size_t* count) { return *count = std::size(ISA_NAMES), 0; }
int amd_comgr_get_isa_name(size_t index, const char** name) { return *name = ISA_NAMES[index], 0; }
int hiprtcVersion(int* major, int* minor) { return *major = 9, *minor = 0, 0; }

int hiprtcCreateProgram(Program** program, const char* text, const char*, int count, char** texts, char** names) {
  std::string folder = fs::temp_directory_path() / "hip-simulator-XXXXXX";
  if (!mkdtemp(folder.data())) return 1;
  *program = new Program{folder};
  write((*program)->folder / "kernel.cu", text);
  for (int i = 0; i < count; i++) write((*program)->folder / names[i], texts[i]);
  return 0;
}

int hiprtcCompileProgram(Program* program, int count, char** options) {
  std::string command = word(setting("SOURCE") + "/compile") + word(program->folder);
  for (int i = 0; i < count; i++) command += word(options[i]);
  const int status = std::system((command + " >" + word(program->folder / "log") + " 2>&1").c_str());
  program->log = read(program->folder / "log");
  program->code = read(program->folder / "binary");
  if (setting("DEVICE") != "clang") {
    const Envelope envelope{Envelope::MAGIC, program->code.size()};
    program->code.insert(0, reinterpret_cast<const char*>(&envelope), sizeof envelope);
  }
  return status ? COMPILATION_FAILED : 0;
}

int hiprtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size(), 0; }
int hiprtcGetProgramLog(Program* program, char* log) { return std::ranges::copy(program->log, log), 0; }
int hiprtcGetCodeSize(Program* program, size_t* size) { return *size = program->code.size(), 0; }
int hiprtcGetCode(Program* program, char* code) { return std::ranges::copy(program->code, code), 0; }

int hiprtcDestroyProgram(Program** program) {
  fs::remove_all((*program)->folder);
  delete *program;
  return 0;
}
}
