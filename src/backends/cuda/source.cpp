#include "backends/cuda/source.h"

#include <algorithm>
#include <array>

#include "core/check.h"

namespace narrowgauge::cuda {
namespace {

std::string declaration(std::string_view name, std::int64_t number) {
  return concat("static constexpr int ", name, " = ", std::to_string(number), ";");
}

std::string declaration(std::string_view name, std::string_view type) {
  return concat("using ", name, " = ", type, ";");
}

std::string declaration(std::string_view name, DType type) {
  // In the order of `DType`.
  constexpr std::array kNames = {"f32", "f16", "bf16", "e4m3", "i8",   "i4",
                                 "u8",  "i32", "i64",  "e5m2", "e2m1", "e8m0"};
  return declaration(name, kNames.at(static_cast<std::size_t>(type)));
}

std::string text_of(const Program& program) {
  std::ostringstream text;
  text << "#include \"numbers.cuh\"\n"
       << "#include \"" << program.header << "\"\n"
       << "namespace narrowgauge::device {\n"
       << "struct Config {\n";
  for (const Program::Constant& constant : program.constants) {
    const auto declare = [&](auto value) { return declaration(constant.name, value); };
    text << "  " << std::visit(declare, constant.value) << "\n";
  }
  text << "};\n"
       << "}\n"
       << "using Chosen = narrowgauge::device::" << program.kernel
       << "<narrowgauge::device::Config>;\n"
       << "extern \"C\" __global__ void __launch_bounds__(Chosen::kThreads, Chosen::kBlocksPerSm)\n"
       << program.kernel << "(const __grid_constant__ Chosen::Params params) {\n"
       << "  Chosen::run(params);\n"
       << "}\n";
  return text.str();
}

void collect_headers(std::string_view text, std::span<const SourceFile> files,
                     std::vector<SourceFile>& headers) {
  for (const SourceFile& file : files) {
    const bool included = text.find(concat("#include \"", file.name, "\"")) != std::string::npos;
    if (included && std::ranges::count(headers, file.name, &SourceFile::name) == 0) {
      headers.push_back(file);
      collect_headers(file.text, files, headers);
    }
  }
}

}  // namespace

Source source_of(const Program& program, std::span<const SourceFile> files) {
  Source source = {.entry = std::string(program.kernel), .text = text_of(program), .headers = {}};
  collect_headers(source.text, files, source.headers);
  return source;
}

}  // namespace narrowgauge::cuda
