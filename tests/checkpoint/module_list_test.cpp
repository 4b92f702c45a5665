#include "checkpoint/module_list.h"

#include "checkpoint/files.h"
#include "core/check.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

bool matches(std::string_view pattern, std::string_view text) {
  std::int64_t budget = 1'000'000;
  return Regex(pattern).matches(text, budget);
}

ModuleList list_of(std::string_view entries, NameSyntax syntax) {
  return {Json::parse(concat(R"({"list": [)", entries, "]}"), "config.json")["list"], syntax};
}

TEST(Regex, MatchesTheStartOfATextAsPythonDoes) {
  constexpr std::string_view kName = "model.layers.12.mlp.gate_proj";
  for (const char* pattern :
       {"", "model", R"(.*mlp\.gate)", R"(.*\.(gate|up)_proj$)", R"(^\w+\.layers\.\d{1,2}\.)",
        R"(.*\.(?:[0-9]|1[0-5])\.)", "(?!.*attn).*proj", "(?=m)[^.]+[.]l", ".*?gate_?proj\\Z",
        R"(x|.*\b12\b)", "(?P<a>m)o{,3}d+", "[]m-]", "(|x)(m*)*odel", R"(\D{2,}12)"}) {
    EXPECT_TRUE(matches(pattern, kName)) << pattern;
  }
  for (const char* pattern : {"layers", R"(.*mlp\.gate$)", R"(.*\.\d\.)", "(?!.*mlp).*proj", "m{2}",
                              R"(.*\b2)", "m^", "[^m]", "m{x", R"(\s)", ".{30}"}) {
    EXPECT_FALSE(matches(pattern, kName)) << pattern;
  }
}

TEST(Regex, RefusesWhatIsMalformed) {
  for (const char* pattern : {"(a", "a)", "[a", "a\\", "a**", "+", "[z-a]", "a{2,1}", "(?P<a"}) {
    EXPECT_THROW(Regex{pattern}, InvalidArgument) << pattern;
  }
}

TEST(Regex, NeitherBacktracksNorRecursesOnALongText) {
  const std::string text(20'000, 'a');
  EXPECT_FALSE(matches("(a+)+b", text));
  EXPECT_FALSE(matches("(a|aa|.*)*b", text));
  EXPECT_TRUE(matches("(a|b)*$", text));
  EXPECT_REFUSED(matches("((?=((?=.*b).|.)*b).|.)*b", text), "too long");
}

TEST(ModuleList, HasASyntaxForEachProducer) {
  const std::string gate = "layers.1.mlp.gate";
  const std::string projection = gate + "_proj";
  EXPECT_TRUE(list_of(R"("layers.1.mlp.gate")", NameSyntax::exact).contains(gate));
  EXPECT_FALSE(list_of(R"("layers.1.mlp")", NameSyntax::exact).contains(gate));
  EXPECT_TRUE(list_of(R"("layers.1.mlp")", NameSyntax::parent).contains(gate));
  EXPECT_FALSE(list_of(R"("layers.1.mlp.gate")", NameSyntax::parent).contains(projection));
  EXPECT_TRUE(list_of(R"("mlp.gate")", NameSyntax::substring).contains(projection));
  EXPECT_TRUE(list_of(R"("layers.*.mlp")", NameSyntax::wildcard).contains(gate));
  EXPECT_TRUE(list_of(R"("layers.[!0].ml?.*")", NameSyntax::wildcard).contains(gate));
  EXPECT_FALSE(
      list_of(R"("*.mlp.gate", "layers+*", "[")", NameSyntax::wildcard).contains(projection));
}

TEST(ModuleList, FindsTheFirstEntry) {
  ModuleList list = list_of(R"("b", ".*c", "a.")", NameSyntax::regex);
  list.add("ac", NameSyntax::exact);
  list.add("z", NameSyntax::exact);
  list.add("z", NameSyntax::regex);
  EXPECT_EQ(list.find("ac"), 1);
  EXPECT_EQ(list.find("z"), 4);
  EXPECT_EQ(list.find("y"), std::nullopt);
}

TEST(ModuleList, BoundsTheWorkOfAllItsPatternsTogether) {
  const auto many = [](int count, std::string_view entry) {
    return list_of(comma_separated(std::vector(count, entry)), NameSyntax::regex);
  };
  EXPECT_REJECTED(many(100, R"("a{90000}")"), "config.json", "a{90000}", "steps");
  EXPECT_REJECTED(many(20, R"("(.?){40000}b")").find(std::string(50, 'a')), "too long");
}

}  // namespace
}  // namespace narrowgauge::test
