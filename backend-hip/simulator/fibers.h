// How a simulated thread meets the others.
#pragma once
#include <cstdint>

// What a thread waits for. When no lane of a wave can go on, those that wait for the first of these do. So two groups
// of 32 that took different branches finish their shuffles, and meet again for what needs the whole wave.
enum class Wait {
  SHUFFLE,       // to read a lane of its own group
  OTHER_GROUP,   // to read a lane of the other group
  ACTIVE_LANES,  // to read whichever lanes come
  WHOLE_WAVE,    // for a matrix instruction, which no lane may miss
  BLOCK,
  ENDED,
  NOTHING,
};

struct Offer {
  union {
    uint32_t word;
    struct {
      float a[16], b[16];
    };
  };
};

// What the lanes of a wave offered at one meeting.
struct Meeting {
  uint64_t present;
  Offer offers[64];
};

int lane_index();
Offer& own_offer();
const Meeting& meet(Wait wait, const void* instruction = nullptr);

// Ends the launch with an error.
[[noreturn]] void fault(const char* problem);
