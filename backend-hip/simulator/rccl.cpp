// The entry points of RCCL, for processes of one machine that meet in shared memory. As over NVLink or xGMI, a rank
// that is lost gives no error: the others wait until they are aborted.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <random>

struct UniqueId {
  char name[128];
};

namespace {

enum Status { SUCCESS, SYSTEM_ERROR = 2, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE };
enum Type { UINT8 = 1, FLOAT32 = 7 };

constexpr int MOST_RANKS = 8, SUM = 0;
constexpr size_t SLOT_BYTES = 256 << 10;

struct Slot {
  Type type;
  size_t total_bytes;
  alignas(float) char bytes[SLOT_BYTES];
};

struct Board {
  std::atomic<size_t> arrivals;
  Slot slots[MOST_RANKS];
};

struct Communicator {
  Board* board;
  int rank, size;
  size_t barriers;
  std::atomic<bool> aborted;

  bool barrier() {
    board->arrivals++, barriers++;
    while (board->arrivals < barriers * size && !aborted) usleep(100);
    return !aborted;
  }

  // Posts this rank's bytes a slot at a time, and calls `take` with the offset and length of each.
  template <class Take>
  int exchange(const char* from, size_t bytes, Type type, Take take) {
    Slot& own = board->slots[rank];
    const auto is_alike = [&](const Slot& slot) { return slot.type == type && slot.total_bytes == bytes; };
    for (size_t at = 0; at < bytes; at += SLOT_BYTES) {
      const size_t length = std::min(SLOT_BYTES, bytes - at);
      own.type = type, own.total_bytes = bytes;
      std::memcpy(own.bytes, from + at, length);
      if (!barrier()) return INTERNAL_ERROR;
      if (!std::all_of(board->slots, board->slots + size, is_alike)) return INVALID_USAGE;
      take(at, length);
      if (!barrier()) return INTERNAL_ERROR;
    }
    return SUCCESS;
  }
};

}  // namespace

extern "C" {

int ncclGetUniqueId(UniqueId* id) {
  return std::snprintf(id->name, sizeof id->name, "/rccl-%d-%u", getpid(), std::random_device()()), SUCCESS;
}

int ncclCommInitRank(Communicator** made, int size, UniqueId id, int rank) {
  if (size > MOST_RANKS || rank >= size) return INVALID_ARGUMENT;
  const int file = shm_open(id.name, O_CREAT | O_RDWR, 0600);
  if (file < 0 || ftruncate(file, sizeof(Board))) return SYSTEM_ERROR;
  void* board = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (close(file) || board == MAP_FAILED) return SYSTEM_ERROR;
  *made = new Communicator{static_cast<Board*>(board), rank, size};
  (*made)->barrier();
  return shm_unlink(id.name), SUCCESS;
}

int ncclCommDestroy(Communicator* ranks) { return munmap(ranks->board, sizeof(Board)), delete ranks, SUCCESS; }
int ncclCommAbort(Communicator* ranks) { return ranks->aborted = true, SUCCESS; }
int ncclCommGetAsyncError(Communicator*, int* status) { return *status = SUCCESS; }
const char* ncclGetErrorString(int status) { return status == INVALID_USAGE ? "invalid usage" : "simulated error"; }

int ncclAllReduce(const char* from, char* to, size_t count, Type type, int op, Communicator* ranks, void*) {
  if (type != FLOAT32 || op != SUM) return INVALID_ARGUMENT;
  return ranks->exchange(from, count * sizeof(float), type, [&](size_t at, size_t length) {
    float* sums = static_cast<float*>(std::memset(to + at, 0, length));
    for (int rank = 0; rank < ranks->size; rank++) {
      const float* term = reinterpret_cast<float*>(ranks->board->slots[rank].bytes);
      for (size_t i = 0; i < length / sizeof(float); i++) sums[i] += term[i];
    }
  });
}

int ncclAllGather(const char* from, char* to, size_t count, Type type, Communicator* ranks, void*) {
  if (type != UINT8) return INVALID_ARGUMENT;
  return ranks->exchange(from, count, type, [&](size_t at, size_t length) {
    for (int rank = 0; rank < ranks->size; rank++) {
      std::memcpy(to + rank * count + at, ranks->board->slots[rank].bytes, length);
    }
  });
}
}
