// Writes the results of narrow.cuh for each word of standard input.
#include "narrow.cuh"

#include <cstdio>

int main() {
  for (u32 bits, results[NARROW_RESULTS]; std::fread(&bits, sizeof bits, 1, stdin);) {
    put_narrow_results(results, bits);
    std::fwrite(results, sizeof results, 1, stdout);
  }
}
