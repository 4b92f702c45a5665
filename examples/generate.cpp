// Continues a prompt with a model in 8-bit weights, on a GPU if there is one. The C++ library takes
// and gives token ids, and leaves the tokenizer to its caller:
//   echo 1 5 9 | generate MODEL_FOLDER

#include <cstdint>
#include <iostream>
#include <iterator>
#include <vector>

#include "narrowgauge/error.h"
#include "narrowgauge/generation.h"

namespace ng = narrowgauge;

int main(int count, char** arguments) {
  const std::vector<std::int32_t> prompt(std::istream_iterator<std::int32_t>(std::cin), {});
  if (count != 2 || !std::cin.eof()) {
    std::cerr << "usage: echo TOKEN_ID... | generate MODEL_FOLDER\n";
    return 2;
  }
  try {
    const ng::Model model = ng::load_model(arguments[1], {.scheme = ng::Scheme::named("w8a16")});
    ng::Context context(model.device());
    ng::Generator generator(model, context, prompt, {.max_tokens = 32});
    while (const auto token = generator.next()) {
      std::cout << *token << ' ' << std::flush;
    }
    std::cout << '\n';
    return 0;
  } catch (const ng::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
