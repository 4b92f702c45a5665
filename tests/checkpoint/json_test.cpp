#include "checkpoint/json.h"

#include "checkpoint/files.h"

namespace narrowgauge::test {
namespace {

constexpr Json::Range kSmall = {1, 100};

Json parse(std::string_view text) {
  return Json::parse(text, "config.json");
}

TEST(Json, ReadsFilesWithAByteOrderMarkAndCrlf) {
  const TemporaryFolder folder;
  const Json json = Json::read(folder.write("a.json", "\xEF\xBB\xBF{\r\n  \"size\": 7\r\n}\r\n"));
  EXPECT_EQ(json["size"].integer(kSmall), 7);
}

TEST(Json, TakesNullForAbsent) {
  const Json json = parse(R"({"size": null, "rope": null})");
  EXPECT_EQ(json["size"].integer(kSmall, 5), 5);
  EXPECT_EQ(json["rope"]["type"].text("default"), "default");
  EXPECT_REJECTED(json["size"].integer(kSmall), "config.json", "\"size\"", "missing");
}

TEST(Json, NamesTheEncodingOfUtf16) {
  EXPECT_REJECTED(parse(std::string_view("\xFF\xFE{\0}\0", 6)), "config.json", "UTF-8", "UTF-16");
}

TEST(Json, ReadsPastNumbersThatAreNotFinite) {
  const Json json = parse(R"({"limit": [0.0, Infinity, -Infinity], "loss": NaN, "size": 7,
                              "tagged": {"__float__": "Infinity"}, "NaN": "a \" NaN \\"})");
  EXPECT_EQ(json["size"].integer(kSmall), 7);
  EXPECT_EQ(json["NaN"].text(), R"(a " NaN \)");
  EXPECT_REJECTED(json["limit"].items(3)[2].integer(kSmall), "\"limit[2]\"", "but is -inf");
  EXPECT_REJECTED(json["loss"].positive_number(1), "\"loss\"", "but is nan");
  EXPECT_REJECTED(json["tagged"].positive_number(), "\"tagged\"", "but is inf");
  EXPECT_REJECTED(parse(R"({"a": Infinite})"), "invalid JSON");
  EXPECT_REJECTED(parse("NaN"), "must hold a JSON object");
}

TEST(Json, TakesAWholeFloatForAnInteger) {
  const Json json = parse(R"({"size": 64.0, "context": 1e2, "inexact": 1e18})");
  EXPECT_EQ(json["size"].integer(kSmall), 64);
  EXPECT_EQ(json["context"].integer(kSmall), 100);
  EXPECT_REJECTED(json["inexact"].integer({0, std::int64_t{1} << 62}), "1e+18");
}

TEST(Json, QuotesAnyKeyOnOneShortLine) {
  EXPECT_REJECTED(parse("{}")["a\nb"].text(), "\"a?b\"");
  EXPECT_REJECTED(parse("{}")[std::string(5000, 'k')].text(), "kkk...\" must");
}

TEST(Json, NamesTheKeyAndValueOfAWrongType) {
  const Json json = parse(R"({"rope": {"factor": "big"}, "ids": [1, 2.5], "flag": 1})");
  EXPECT_REJECTED(json["rope"]["factor"].positive_number(), "\"rope.factor\"", "\"big\"");
  EXPECT_REJECTED(json["ids"].items(2)[1].integer(kSmall), "\"ids[1]\"", "2.5");
  EXPECT_REJECTED(json["ids"].items(1), "at most 1 items");
  EXPECT_REJECTED(json["flag"].boolean(false), "\"flag\"", "true or false");
  EXPECT_REJECTED(json["flag"]["inner"], "\"flag\"", "object");
  EXPECT_REJECTED(json["flag"].text(), "\"flag\"", "string");
}

TEST(Json, RejectsNumbersOutOfRange) {
  const Json json = parse(R"({"wraps": 18446744073709551615, "vast": 1e300, "zero": 0})");
  EXPECT_REJECTED(json["wraps"].integer({-10, 10}), "18446744073709551615");
  EXPECT_REJECTED(json["zero"].integer(kSmall), "from 1 to 100");
  EXPECT_REJECTED(json["vast"].positive_number(), "\"vast\"");
  EXPECT_REJECTED(json["zero"].positive_number(), "\"zero\"");
}

TEST(Json, RejectsMalformedDocuments) {
  EXPECT_REJECTED(parse("{\n\"a\": 1,\n}"), "config.json", "invalid JSON", "line 3");
  EXPECT_REJECTED(parse("[1]"), "must hold a JSON object");
  EXPECT_REJECTED(parse(R"({"a": {"b": 1, "b": 2}})"), "\"b\" appears twice");
  EXPECT_REJECTED(parse(std::string(1'000'000, '[')), "more than 64 levels");
}

TEST(Json, ListsKeysAsTheyWereWritten) {
  const Json json = parse(R"({"z": [{"b": 1, "a": NaN}, {}], "y": "text"})");
  EXPECT_EQ(json.keys(), (std::vector<std::string>{"z", "y"}));
  EXPECT_EQ(json["z"].items(2)[0].keys(), (std::vector<std::string>{"b", "a"}));
  EXPECT_TRUE(json["z"].items(2)[1].keys().empty());
  EXPECT_TRUE(json.is_object() && !json["z"].is_object() && !json["x"].is_object());
  EXPECT_TRUE(json["y"].is_text() && !json["z"].is_text() && !json["x"].is_text());
}

TEST(Json, AllowsAKeyInSeveralObjects) {
  EXPECT_EQ(parse(R"({"a": {"b": 1}, "c": {"b": 2}, "b": 3})")["c"]["b"].integer(kSmall), 2);
}

}  // namespace
}  // namespace narrowgauge::test
