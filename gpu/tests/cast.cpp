// cast SOURCE DESTINATION: converts standard input to standard output with ggml_cuda_cast.
#include <cstdio>
#include <string>

#include "cast.cuh"

// Calls use(value) with a value of the named type, which is one of these three.
template <class Half, class Brain, class Wide, class Use>
void with_type(const std::string& name, Use use) {
  if (name == "f16") use(Half{});
  if (name == "bf16") use(Brain{});
  if (name == "f32") use(Wide{});
}

template <class... Types>
void convert(const char* source, const char* destination) {
  with_type<Types...>(source, [&](auto value) {
    with_type<Types...>(destination, [&](auto result) {
      while (std::fread(&value, sizeof value, 1, stdin)) {
        result = ggml_cuda_cast<decltype(result)>(value);
        std::fwrite(&result, sizeof result, 1, stdout);
      }
    });
  });
}

// A third argument asks for pairs.
int main(int count, char** arguments) {
  if (count > 3) {
    convert<f16x2, bf16x2, f32x2>(arguments[1], arguments[2]);
  } else {
    convert<f16, bf16, f32>(arguments[1], arguments[2]);
  }
}
