#include "ops/cases.h"

#include <cctype>

namespace narrowgauge::test {

std::string case_name(const std::vector<std::string>& parts) {
  std::string name;
  for (const std::string& part : parts) {
    for (const char character : part + " ") {
      if (std::isalnum(character) != 0) {
        name += character;
      } else if (!name.empty() && name.back() != '_') {
        name += '_';
      }
    }
  }
  name.pop_back();
  return name;
}

Preparation prepare_every_case(const Hardware& hardware) {
  Preparation preparation(hardware);
  const auto add = [&](const auto& table) {
    for (const auto& entry : table) {
      prepare_case(preparation, entry, hardware);
    }
  };
  add(prologue_cases());
  add(quantize_cases());
  add(dequantize_cases());
  add(matmul_cases());
  add(cache_append_cases());
  add(cache_move_cases());
  add(attention_cases());
  add(embedding_cases());
  add(sampling_cases());
  add(group_norm_cases());
  add(route_cases());
  add(narrow_routes_cases());
  add(combine_cases());
  add(measure_columns_cases());
  add(add_products_cases());
  add(gather_symmetric_cases());
  add(factor_rows_cases());
  add(score_rounding_cases());
  add(round_inputs_cases());
  return preparation;
}

}  // namespace narrowgauge::test
