// Tables as people save them: what each column becomes, and what is asked about.

#include "shoal/tables.h"

#include "input/fixture.h"
#include "shoal/math.h"

namespace shoal::test {
namespace {

using namespace data;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Tables : public Formats {
 protected:
  /// 60 rows. Each cell comes from `cell(row, column)`.
  static std::string csv(const Strings& names, const std::function<std::string(int, std::size_t)>& cell,
                         const std::string& separator = ",", const std::string& end = "\n") {
    std::string text;
    for (int row = -1; row < 60; ++row) {
      for (std::size_t i = 0; i < names.size(); ++i)
        text += (row < 0 ? names[i] : cell(row, i)) + (i + 1 < names.size() ? separator : end);
    }
    return text;
  }

  PreparedTable prepare(const std::string& content, TableOptions options = {}) {
    options.target = "y";
    return prepare_table(file("t.csv", content), options);
  }

  /// A table of x, whose cells take turns among `cells`, and y.
  static std::string column(const Strings& cells, const std::string& separator = "\t") {
    return csv(
        {"x", "y"},
        [&](int row, std::size_t i) { return i == 0        ? cells[row % cells.size()]
                                             : row % 7 < 3 ? "a"
                                                           : "b"; },
        separator);
  }

  /// What `predict` would give the model for a file, row by row.
  std::vector<std::vector<float>> features_of(const std::string& content, const Preparation& preparation,
                                              const TableFormat& format = {}) {
    std::vector<std::vector<float>> rows;
    const auto take = [&](const FeatureRows& one) {
      rows.push_back(one.skipped[0] ? std::vector<float>() : one.features.to_vector<float>());
    };
    notes = read_features(file("new.csv", content), Preparation::from_json(preparation.to_json()), 1, take,
                          "", format);
    return rows;
  }

  Strings notes;

  void expect_same(const std::string& content, const std::string& clean, const TableFormat& format = {}) {
    const std::string wanted = prepare(clean).training.fingerprint;
    EXPECT_EQ(prepare(content, {.format = format}).training.fingerprint, wanted) << content.substr(0, 200);
  }
};

TEST_F(Tables, AFileAsPeopleSaveItGivesTheSameExamples) {
  const auto cell = [](int row, std::size_t i) -> std::string {
    return i == 0         ? (row == 9 ? "" : std::to_string(row * row % 17) + ".25")
           : i == 1       ? (row % 3 == 0 ? "café" : "tea")
           : row % 2 == 0 ? "yes"
                          : "no";
  };
  const Strings names{"net_mass", "drink", "y"};
  const std::string clean = csv(names, cell);
  const auto replaced = [](std::string text, const std::string& from, const std::string& to) {
    for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
      text.replace(at, from.size(), to);
    return text;
  };
  const std::string windows = replaced(clean, "é", "\xE9");
  std::string utf16 = "\xFF\xFE";
  for (const char letter : windows) utf16 += {letter, '\0'};
  for (const std::string& content :
       {csv(names, cell, "\t"), csv(names, cell, " , ", " \r\n"), csv(names, cell, ",", "\r"),
        csv(names, cell, ",", ",\n"), replaced(csv(names, cell, ";"), ".", ","), "\xEF\xBB\xBF" + clean,
        utf16, csv({"Net Mass", "DRINK", " Y"}, cell), csv(names, cell, ",", "\n\n,,\n"),
        "Sales, 2024,\nsep=,\n\n" + clean,
        csv(
            names, [&](int row, std::size_t i) { return '"' + cell(row, i) + '"'; }, ", "),
        clean + "Total,,\n",
        csv({"y", "drink", "net_mass"}, [&](int row, std::size_t i) { return cell(row, 2 - i); }),
        replaced(clean, "\n,", "\nNA,"), replaced(clean, "\n,", "\nN/A,"), replaced(clean, "\n,", "\nnull,"),
        read_file(append_gzip(folder / "t.gz", clean))}) {
    expect_same(content, clean);
  }
  expect_same(windows, clean, {.encoding = "windows-1252"});
  expect_same(utf16.substr(2), clean, {.encoding = "utf-16le"});
  expect_same(utf16, clean, {.encoding = "windows-1252"});
  EXPECT_TRUE(throws([&] { prepare(windows); }, {"t.csv:2", "--encoding windows-1252"}));
  EXPECT_TRUE(
      throws([&] { prepare("x,y\n1,a\n" + utf16.substr(2, 8)); }, {"t.csv:3", "zero byte", "--encoding"}));
  const std::size_t middle = clean.find('\n', 300) + 1;
  file("parts/1.csv", clean.substr(0, middle));
  file("parts/2.csv", "net_mass;drink;y\n" + replaced(clean.substr(middle), ",", ";"));
  EXPECT_EQ(prepare_table(folder / "parts/*.csv", {.target = "y"}).training.fingerprint,
            prepare(clean).training.fingerprint);
  const Preparation known = prepare(clean).preparation;
  EXPECT_EQ(
      prepare_table(file("joined.csv", csv({"NetMass", "drink", "y"}, cell)), known, {}).training.fingerprint,
      prepare(clean).training.fingerprint);
}

TEST_F(Tables, SpellingsStayApartHoweverRareAndMarkersMatchByValue) {
  const std::string clean = column({"Café", "tea"});
  for (const char* rare : {"CAFÉ", "Café."}) {
    const PreparedTable table =
        prepare(std::string(clean).replace(clean.find("Café"), std::string_view("Café").size(), rare),
                {.holdout = {.share = 0}});
    EXPECT_EQ(table.preparation.feature_count(), 3);
    EXPECT_THAT(table.notes, Contains(HasSubstr("spell them alike")));
  }
  for (const Strings& values :
       {Strings{"AA", "Aa", "aa"}, {"01234", "10001", "94110"}, {"0", "1", "1", "0", "0", "1", "3+"}})
    EXPECT_EQ(prepare(column(values)).preparation.feature_count(), 3) << values.back();
  expect_same(column({"1.5", "-999", "2", "unknown"}), column({"1.5", "", "2", ""}),
              {.missing = {"-999", "unknown"}});
  expect_same(column({"1,5", "-999,0", "2", "-9,99e2"}), column({"1.5", "", "2", ""}), {.missing = {"-999"}});
  expect_same(column({"1.5", "9.999", "9999"}), column({"1.5", "9.999", ""}), {.missing = {"9999"}});
}

TEST_F(Tables, NumbersAndDatesMeanTheSameInAnyNotationOrAskWhichItIs) {
  const std::string numbers = column({"1234.5", "-0.25", "1000"});
  expect_same(column({"$1,234.50", "(0.25)", "1e3"}), numbers);
  expect_same(column({"1.234,5 €", "−25%", "1 000"}), numbers);
  EXPECT_TRUE(
      throws([&] { prepare(column({"1,234", "17"})); }, {"t.csv:2", "\"x\"", "\"1,234\"", "--decimal"}));
  for (const char* separator : {";", "\t", ","})
    EXPECT_TRUE(throws([&] { prepare(column({"1.292", "686"}, separator)); }, {"--decimal"}));
  expect_same(column({"1,234", "17"}), column({"1234", "17"}), {.decimal = '.'});

  const std::string dates = column({"2024-02-01", "2024-03-13T23:30:00Z"});
  expect_same(column({"01/02/2024", "13/03/2024 23:30"}), dates);
  expect_same(column({"2/1/24", "3/13/2024 11:30 PM"}), dates);
  expect_same(column({"Feb 1, 2024", "2024/03/14 05:00:00+05:30"}), dates);
  EXPECT_TRUE(throws([&] { prepare(column({"01/02/2024", "03/04/2024"})); }, {"t.csv:2", "--date-order"}));
  expect_same(column({"01/02/2024", "03/04/2024"}), column({"01.02.2024", "3 April 2024"}),
              {.date_order = DateOrder::day_first});
}

TEST_F(Tables, LabelsKeepTheirSpelling) {
  const auto labels = [&](const Strings& cells, const TableFormat& format = {}) {
    const auto cell = [&](int row, std::size_t i) {
      return i == 0 ? std::to_string(row % 7) : cells[row % cells.size()];
    };
    return prepare(csv({"x", "y"}, cell, "\t"), {.task = Task::classification, .format = format})
        .preparation.labels();
  };
  for (const Strings& distinct :
       {Strings{"1.1", "1.10", "1.2"}, {"10%", "20%"}, {"1234567890123456788", "1234567890123456789"}})
    EXPECT_EQ(labels(distinct), distinct);
  EXPECT_EQ(labels({"1,1", "1,10"}), (Strings{"1.1", "1.10"}));
  EXPECT_EQ(labels({"1", "1", "1.0", "2"}), (Strings{"1", "2"}));
  EXPECT_EQ(labels({"EU", "NA"}, {.not_missing = {"NA"}}), (Strings{"EU", "NA"}));
  EXPECT_EQ(labels({"EU", "NA", "US", "N/A", ""}, {.missing = {"NA"}}), (Strings{"EU", "US"}));
  EXPECT_EQ(labels({"0", "1", "NA"}), (Strings{"0", "1"}));
  for (const char* word : {"NA", "Na", "null"})
    EXPECT_TRUE(throws([&] { labels({"K", "Li", word}); }, {"t.csv:4", "--not-missing", "--missing"}));
  Strings rare(30, "CO");
  rare.back() = "Co";
  EXPECT_EQ(labels(rare), (Strings{"CO", "Co"}));
}

TEST_F(Tables, WhatCouldBeMisreadIsAskedAbout) {
  const std::string dates = column({"2021-03-04", "2022-11-25"});
  EXPECT_TRUE(throws([&] { prepare(column({"21-03-04", "22-11-25"})); }, {"--date-order ymd"}));
  expect_same(column({"21-03-04", "22-11-25"}), dates, {.date_order = DateOrder::year_first});
  expect_same(column({"03.04.2021", "11.25.2022"}), dates, {.date_order = DateOrder::month_first});

  for (const Strings& thousands : {Strings{"3750", "4100"}, {"3750.5", "4100"}}) {
    const Preparation known = prepare(column(thousands)).preparation;
    EXPECT_TRUE(
        throws([&] { prepare_table(file("new.tsv", "x\ty\n3.750\ta\n"), known, {}); }, {"--decimal"}));
  }
  EXPECT_TRUE(throws([&] { prepare(column({"tea", "\"", "milk"})); }, {"t.csv:3", "quote"}));
}

TEST_F(Tables, TheHeaderTheTotalsAndRepeatedIdentifiersAreToldFromData) {
  const auto cell = [](int row, std::size_t i) {
    return Strings{row % 2 == 0 ? "y" : "n", row == 31 ? "NA" : std::to_string(row % 7),
                   std::to_string(row % 5)}[i];
  };
  const std::string clean = csv({"y", "2019", "2020"}, cell);
  EXPECT_EQ(prepare(clean).preparation.columns(), (Strings{"2019", "2020"}));
  const std::string by_year =
      csv({"2019", "y", "2020"}, [&](int row, std::size_t i) { return cell(row, i < 2 ? 1 - i : i); });
  expect_same(by_year + ",Total,120\n-,,\n", clean);

  std::string stores = "store_id,y\n";
  for (int row = 0; row < 500; ++row) stores += std::to_string(row % 100) + (row % 2 == 0 ? ",a\n" : ",b\n");
  EXPECT_EQ(prepare(stores, {.holdout = {.share = 0}}).preparation.feature_count(), 100);
}

TEST_F(Tables, ColumnsAreSortedOutAndStandardisedFromTheTrainingRowsAlone) {
  const Holdout holdout{0.25, 3};
  const auto cell = [&](int row, std::size_t i) {
    const std::string n = std::to_string(row);
    return Strings{n,
                   "u" + std::to_string(row * 7919),
                   "\"it was, on\nday " + n + " fine\"",
                   "same",
                   holdout.validates(row) ? "1000"
                   : row == 0 || row == 1 ? ""
                                          : std::to_string(row % 5),
                   row % 3 == 0 ? "a" : "b",
                   std::to_string(row * 1.5),
                   std::to_string(row % 25) + " kg"}[i];
  };
  const PreparedTable table = prepare(
      csv({"n", "code", "note", "constant", "size", "kind", "y", "load"}, cell), {.holdout = holdout});
  EXPECT_THAT(table.preparation.columns(), ElementsAre("kind", "size"));
  EXPECT_TRUE(table.preparation.labels().empty());
  EXPECT_EQ(table.validation.size, 15);
  const Examples training = all_of(table.training);
  EXPECT_NEAR(mean(training.inputs, 0)[2].item<double>(), 0, 1e-6);
  EXPECT_NEAR(mean(square(training.targets)).item<double>(), 1, 1e-5);
  // A value of 1000 is bounded, four deviations beyond the largest that trained.
  EXPECT_NEAR(all_of(table.validation).inputs[0][2].item<double>(),
              max(training.inputs, 0)[2].item<double>() + 4, 1e-3);

  const Preparation saved = Preparation::from_json(table.preparation.to_json());
  EXPECT_THAT(
      saved.features({{{"Kind", " B"}, {"size", ""}}, {{"kind", "new"}, {"size", "NA"}}}).to_vector<float>(),
      ElementsAre(0, 1, 0, 1, 0, 0, 0, 1));
  EXPECT_TRUE(throws([&] { std::ignore = saved.features({{{"kind", "a"}, {"size", "big"}}}); },
                     {"row 0", "\"size\"", "\"big\""}));
}

TEST_F(Tables, WhatTrainingWasToldOrFoundAppliesUnlessAFlagOrTheFileSaysOtherwise) {
  const Preparation marked =
      prepare(column({"1.5", "-999", "4"}), {.format = {.missing = {"-999"}}}).preparation;
  const std::vector<float> missing{0, 1};
  EXPECT_THAT(features_of("x,z\n-999.0,1\n,1\n?!,1\n", marked, {.missing = {"?!"}}),
              ElementsAre(missing, missing, missing));
  EXPECT_EQ(marked.features({{{"x", "-999"}}}).to_vector<float>(), missing);
  EXPECT_NE(features_of("x\n-999\n", marked, {.not_missing = {"-999"}}).at(0), missing);

  const Preparation days = prepare(column({"13/03/2023", "20/11/2023"})).preparation;
  const auto november = features_of("x\n2023-11-03\n", days).at(0);
  EXPECT_EQ(features_of("x\n03/11/2023\n", days).at(0), november);
  EXPECT_EQ(days.features({{{"x", "03/11/2023"}}}).to_vector<float>(), november);
  EXPECT_EQ(features_of("x\n11/03/2023\n11/25/2023\n", days).at(0), november);
  EXPECT_EQ(features_of("x\n11/03/2023\n", days, {.date_order = DateOrder::month_first}).at(0), november);
  const Preparation dotted = prepare(column({"03.13.2023", "11.20.2023"})).preparation;
  EXPECT_EQ(features_of("x\n11.03.2023\n", dotted).at(0), november);

  const Preparation commas = prepare(column({"3.750,5", "4.100"})).preparation;
  const auto plain = features_of("x\n3800\n", commas).at(0);
  EXPECT_EQ(features_of("x\n3.800\n", commas).at(0), plain);
  EXPECT_EQ(features_of("x\n3800.0\n", commas).at(0), plain);
  EXPECT_EQ(commas.features({{{"x", "3.800,0"}}}).to_vector<float>(), plain);

  const Preparation cyrillic =
      prepare(column({"\xE4\xE0", "\xED\xE5\xF2"}), {.format = {.encoding = "windows-1251"}}).preparation;
  const std::vector<float> second{0, 1};
  EXPECT_EQ(features_of("x\n\xED\xE5\xF2\n", cyrillic).at(0), second);
  EXPECT_EQ(features_of("\uFEFFx\nнет\n", cyrillic).at(0), second);
  EXPECT_EQ(features_of("x\nнет\n", cyrillic, {.encoding = "utf-8"}).at(0), second);
}

TEST_F(Tables, SumsAreKnownByTheirNumbersAndEveryRowIsPredicted) {
  const auto cell = [](int row, std::size_t i) {
    return Strings{row % 3 == 0 ? "Total" : "Aral", std::to_string(row % 7 + 1),
                   std::to_string(row % 5) + ".5"}[i];
  };
  const std::string clean = csv({"brand", "litres", "y"}, cell);
  EXPECT_EQ(prepare(clean, {.holdout = {.share = 0}}).training.size, 60);
  expect_same(clean + "Zusammen,234,150\n", clean);
  expect_same(clean + ",234,2.5\nSource: a survey\n", clean);
  expect_same(std::string(clean).insert(clean.find('\n') + 1, "All,234,150\n"), clean);
  const auto with_subtotals = [&](int row, std::size_t i) {
    return cell(row, i) + (i < 2       ? ""
                           : row == 34 ? "\nA,140,87.5"
                           : row == 59 ? "\nB,94,62.5\nAll,234,150"
                                       : "");
  };
  expect_same(csv({"brand", "litres", "y"}, with_subtotals), clean);
  const PreparedTable table = prepare(clean + "Subtotal,234,150\n");
  EXPECT_THAT(table.notes, Contains(HasSubstr("t.csv:62")));

  for (const Strings& counts : {Strings{"0", "1"}, {"1", "1", "2"}, {"5", "5", "-3", "-3"}}) {
    const auto count = [&](int row, std::size_t i) {
      return i == 0 ? cell(row, 0) : counts[row % counts.size()];
    };
    EXPECT_EQ(prepare(csv({"brand", "y"}, count), {.holdout = {.share = 0}}).training.size, 60);
  }

  const auto rows = features_of("brand,litres\nAral,3\n,\n\nAral,3\nTotal,3\n,\n", table.preparation);
  EXPECT_THAT(rows, ElementsAre(rows[0], ElementsAre(0, 0, 0), rows[0], ElementsAre(0, 1, rows[0][2])));
}

TEST_F(Tables, AnIdentifierIsKnownByItsValuesAndAWholeWordOfItsName) {
  const Strings names{"HighestBid", "steroid", "Madrid", "year", "UserID", "id_card", "row", "y"};
  const auto cell = [](int row, std::size_t i) {
    return std::to_string(i == 3 ? 1961 + row : i == 6 ? row + 1 : i == 7 ? row % 2 : 1000 + row * 37 % 101);
  };
  EXPECT_THAT(prepare(csv(names, cell)).preparation.columns(),
              ElementsAre("highestbid", "madrid", "steroid", "year"));
}

TEST_F(Tables, OrdinaryLayoutsAreRead) {
  const auto cell = [](int row, std::size_t i) -> std::string {
    return i == 0         ? std::to_string(row % 9) + ".5"
           : i == 1       ? (row % 2 == 0 ? "p" : "q")
           : row % 3 == 0 ? ""
                          : std::to_string(row % 4);
  };
  const auto filled = [&](int row, std::size_t i) { return cell(row, i).empty() ? "NA" : cell(row, i); };
  const auto named = [&](int row, std::size_t i) {
    return (i == 0 ? '"' + std::to_string(row + 1) + "\" " : "") + filled(row, i);
  };
  const std::string clean = csv({"a", "y", "b"}, cell);
  std::string short_rows = clean;
  while (short_rows.find(",\n") != std::string::npos) short_rows.erase(short_rows.find(",\n"), 1);
  std::string from_r = csv({"\"a\"", "\"y\"", "\"b\""}, named, " ");
  for (const std::string& content :
       {short_rows, csv({"a", "y", "b"}, filled, "   ", "\n  "), csv({"a", "y", "b"}, cell, " "), from_r})
    expect_same(content, clean);
  std::ranges::replace(from_r, ' ', '\t');
  expect_same(from_r, clean);
  EXPECT_TRUE(throws([&] { prepare("a  y  b\n1.5  p  2\n2.5  q\n"); }, {"t.csv:3", "nothing shows which"}));
  EXPECT_EQ(prepare("\"a\" \"name\" \"y\"\n2 \"Roe, R\" p\n5 \"Doe, J\" q\n", {.holdout = {.share = 0}})
                .preparation.feature_count(),
            3);

  const Preparation twins = prepare(csv({"t", "y", "T"}, cell)).preparation;
  EXPECT_THAT(twins.columns(), ElementsAre("T", "t"));
  EXPECT_EQ(features_of("T,t\n1,2\n", twins).at(0),
            twins.features({{{"t", "2"}, {"T", "1"}}}).to_vector<float>());
  EXPECT_NE(features_of("T,t\n1,2\n", twins), features_of("t,T\n1,2\n", twins));
  EXPECT_TRUE(throws([&] { features_of("t,z\n1,2\n", twins); }, {"\"t\""}));
}

TEST_F(Tables, AFileWithoutAHeaderIsReadByAFlagAndNeverByChance) {
  const auto cell = [](int row, std::size_t i) {
    return i == 0 ? std::to_string(row % 2) : std::to_string(row * i % 9) + ".5";
  };
  const std::string with_header = csv({"1", "2", "3"}, cell);
  const std::string path = file("bare.csv", with_header.substr(with_header.find('\n') + 1));
  EXPECT_TRUE(throws([&] { prepare_table(path, {.target = "1"}); }, {"looks like data", "--no-header"}));
  const std::string words = file("words.csv", "5.1,3.5,setosa\n4.9,3.0,setosa\n7.0,3.2,other\n");
  EXPECT_TRUE(throws([&] { prepare_table(words, {.target = "setosa"}); }, {"words.csv:1", "--no-header"}));
  EXPECT_TRUE(throws(
      [&] { prepare_table(file("words.csv", "red,small,1\nblue,big,0\nred,big,1\n"), {.target = "1"}); },
      {"--no-header"}));
  const Preparation spectrum = prepare(csv({"y", "400", "402"}, cell)).preparation;
  EXPECT_EQ(features_of("400,402\n2.5,7.5\n", spectrum).size(), 1);
  const PreparedTable bare = prepare_table(path, {.target = "1", .format = {.no_header = true}});
  EXPECT_EQ(bare.training.fingerprint,
            prepare_table(file("t.csv", with_header), {.target = "1"}).training.fingerprint);
  EXPECT_EQ(features_of("2.5,7.5\n", bare.preparation), features_of("0,2.5,7.5\n", bare.preparation));
  EXPECT_TRUE(throws([&] { features_of("2.5\n", bare.preparation); }, {"1 columns", "trained on 3"}));
}

TEST_F(Tables, MonthsClockTimesAndCompactDatesAreTimes) {
  const std::string months = column({"2015-01-01", "2016-11-01"});
  for (const Strings& cells : {Strings{"2015-01", "2016-11"},
                               {"01/2015", "11/2016"},
                               {"Jan 2015", "November 2016"},
                               {"20150101", "20161101"}})
    expect_same(column(cells), months);
  EXPECT_EQ(prepare(column({"20150101", "20161301"})).preparation.feature_count(), 1);
  EXPECT_EQ(
      prepare(column({"2008-09", "2009-10", "2010-11", "2011-12", "2012-13"})).preparation.feature_count(),
      5);
  EXPECT_EQ(prepare(column({"08:09", "09:10", "10:11", "11:12", "45:10"})).preparation.feature_count(), 5);
  expect_same(column({"6:00 AM", "6:00:00 PM"}), column({"06:00", "18:00"}));
  const auto late = features_of("x\n23:59\n00:01\n", prepare(column({"06:00", "18:00"})).preparation);
  EXPECT_THAT(late[0], ElementsAre(::testing::Gt(1), ::testing::FloatNear(late[1][1], 0.01), late[1][2]));
}

TEST_F(Tables, AWildValueSpoilsNeitherItsColumnNorAPredictionAndAHeavyTailStays) {
  Strings cells;
  for (int row = 0; row < 60; ++row) cells.push_back(std::to_string(40 + row * 7 % 23));
  const auto usual =
      features_of("x\n41\n60\n", prepare(column(cells), {.holdout = {.share = 0}}).preparation);
  cells[7] = "99999999";
  const PreparedTable table = prepare(column(cells), {.holdout = {.share = 0}});
  EXPECT_THAT(table.notes, Contains(HasSubstr("t.csv:9: \"99999999\"")));
  const auto robust = features_of("x\n41\n60\n-5000\n", table.preparation);
  EXPECT_NEAR(robust[0][0], usual[0][0], 0.05);
  EXPECT_NEAR(robust[1][0], usual[1][0], 0.05);
  EXPECT_NEAR(robust[2][0], -5.7, 0.2);
  EXPECT_THAT(notes, Contains(HasSubstr("new.csv:4: \"-5000\" in column \"x\"")));

  const std::string target =
      csv({"x", "y"}, [&](int row, std::size_t i) { return i == 0 ? std::to_string(row % 7) : cells[row]; });
  EXPECT_TRUE(throws([&] { prepare(target); }, {"99999999", "from 40 to 62", "--missing"}));
  EXPECT_EQ(prepare(target, {.task = Task::regression}).training.size, 48);

  for (int row = 0; row < 60; ++row) cells[row] = std::to_string(std::llround(std::pow(1.3, row) + 1));
  const auto tail = features_of("x\n1000000\n2000000\n3000000\n",
                                prepare(column(cells), {.holdout = {.share = 0}}).preparation);
  EXPECT_NEAR(tail[2][0] - tail[1][0], tail[1][0] - tail[0][0], 1e-5);
}

TEST_F(Tables, ThousandsOfCategoriesAreNoIdentifiersAndGetAnEmbedding) {
  std::string content = "a,z,y\n";
  // The first 6,000 values are all distinct.
  for (int row = 0; row < 18'000; ++row)
    content += "c" + std::to_string(row % 6000) + (row % 2 == 0 ? ",1,p\n" : ",3,q\n");
  const Preparation embedded = prepare(content, {.holdout = {.share = 0}, .embeds = true}).preparation;
  EXPECT_THAT(embedded.embeddings(), ElementsAre(6002));
  EXPECT_THAT(
      features_of("a,z\nc0,1\nc999,1\nnew,3\n,3\n", embedded),
      ElementsAre(ElementsAre(-1, 1), ElementsAre(-1, 6000), ElementsAre(1, 0), ElementsAre(1, 6001)));
}

TEST_F(Tables, BadRowsAreNamedOrSkippedAndCounted) {
  const std::string clean = column({"1.5", "2.5"}, ",");
  for (const auto& [row, fragment] :
       std::map<std::string, std::string>{{"\"3,7,5\",a\n", "column \"x\": \"3,7,5\" is not a number"},
                                          {"3,5,a\n", "past column \"y\""},
                                          {"\"3,a\n", "column \"x\": a quote is never closed"}}) {
    std::string content = clean;
    content.insert(content.find('\n') + 1, "\n" + row);
    EXPECT_TRUE(throws([&] { prepare(content); }, {"t.csv:3: ", fragment, "--skip-bad-rows"}));
    expect_same(content, clean, {.skip_bad_rows = true});
    EXPECT_THAT(prepare(content, {.format = {.skip_bad_rows = true}}).notes,
                Contains(HasSubstr("Skipped 1 bad row")));
  }
  EXPECT_TRUE(throws([&] { prepare(clean + "é,a\n\xE9,a\n"); }, {"t.csv:63", "--encoding"}));
  EXPECT_TRUE(throws([&] { prepare("x,x,y\n1,2,3\n"); }, {"columns 1 and 2"}));
}

TEST_F(Tables, RowsBeyondTheMemoryBufferComeBackFromTheDisk) {
  std::string content = "y";
  for (int i = 0; i < 99; ++i) content += ",c" + std::to_string(i);
  for (int row = 0; row < 5400; ++row) {
    content += '\n' + std::to_string(row);
    for (int i = 0; i < 99; ++i) content += row % 2 == 0 ? ",0" : ",2";
  }
  const PreparedTable table = prepare(content, {.holdout = {.share = 0}});
  const Numbers rows{5399, 0, 1, 2, 5240, 5241, 5242, 5243, 17};
  const Examples batch = table.training.read(rows);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    EXPECT_NEAR(table.preparation.to_value(batch.targets[static_cast<std::int64_t>(i)].item<double>()),
                static_cast<double>(rows[i]), 1e-2);
    EXPECT_NEAR(batch.inputs[static_cast<std::int64_t>(i)][98].item<double>(), rows[i] % 2 == 0 ? -1 : 1,
                1e-6);
  }
}

}  // namespace
}  // namespace shoal::test
