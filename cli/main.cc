// The command line's grammar. CLI11 is slow to compile, so no other file includes it.
#include <CLI/CLI.hpp>
#include <random>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/signals.h"
#include "emulator/case/case_file.h"
#include "support/parallel.h"
#include "support/relay.h"
#include "verify/api/rerun.h"
#include "verify/engine/result.h"
#include "verify/run/worker/library.h"

namespace lastbit {
namespace {

// Each subcommand's callback leaves the exit status in `status`.
struct Grammar {
  CLI::App& app;
  int& status;
  const RunOrigin& origin;
};

template <NamedEnum Enum>
CLI::Option* AddChoice(CLI::App* command, const std::string& flag, Enum& value,
                       const std::string& help) {
  const auto parse = [flag, &value](const std::string& word) { value = Parse<Enum>(flag, word); };
  return command->add_option_function<std::string>(flag, parse, help)
      ->type_name(Join(AllNames<Enum>(), "|"));
}

void AddThreads(CLI::App* command, int& threads) {
  threads = AvailableThreads();
  command->add_option("--threads", threads, "Threads to use (default: all)")
      ->check(CLI::Range(1, 4096));
}

void AddProfile(CLI::App* command, std::string& profile) {
  command
      ->add_option("--profile", profile, "The kernel's profile (default: the case's, else generic)")
      ->type_name("NAME|FILE");
}

void AddKernelFlags(CLI::App* command, KernelOptions& flags, CLI::Option* kernel) {
  flags.echo = Relay;
  const auto add = [&](const std::string& flag, auto& value, const std::string& type,
                       const std::string& help) {
    return command->add_option(flag, value, help)->type_name(type)->needs(kernel)->group("Kernel");
  };
  add("--device", flags.device, "cpu|cuda", "Where tensors go (default: cuda if present)")
      ->check(CLI::IsMember({"cpu", "cuda"}).description(""));
  add("--dtypes", flags.dtypes, "LIST", "Only these types of queries and caches: bf16,e4m3");
  add("--heads", flags.heads, "LIST", "Only these head counts: 1-16,128");
  add("--kv-heads", flags.kv_heads, "LIST", "Only these counts of KV heads");
  add("--head-dims", flags.head_dims, "LIST", "Only these widths of a head: 64,128");
  add("--page-sizes", flags.page_sizes, "LIST", "Only these page sizes");
  add("--timeout", flags.timeout, "SECONDS", "For a call (default: 60; a first call gets more)")
      ->check(CLI::PositiveNumber.description(""));
  add("--python", flags.python, "EXE", "The interpreter (default: lastbit's own, else python3)");
  const auto set_base = [&flags](const std::string& word) {
    flags.lse_base = Parse<LseBase>("--lse-base", word);
  };
  command->add_option_function<std::string>("--lse-base", set_base, "Of the kernel's LSE")
      ->type_name("e|2")
      ->needs(kernel)
      ->group("Kernel");
}

CLI::Option* AddKernel(CLI::App* command, std::string& spec) {
  return command
      ->add_option("--kernel", spec,
                   "libkernel.so, file.py:function, module:function, submission.py, an adapter "
                   "such as flashinfer-fa3, or emulator[:FAULT]")
      ->type_name("SPEC")
      ->group("Kernel");
}

std::string DrawnIfRandom(std::string seed) {
  if (seed != "random") return seed;
  std::random_device entropy;
  // Any reader of JSON holds such a number exactly.
  seed = std::to_string(std::uniform_int_distribution<uint64_t>(1, uint64_t{1} << 53)(entropy));
  PrintError(Text("drew --seed {}", seed));
  return seed;
}

void AddLive(CLI::App* command, LiveOptions& live) {
  CLI::Option* kernel = AddKernel(command, live.kernel);
  AddKernelFlags(command, live.flags, kernel);
  for (CLI::Option* option : {
           AddChoice(command, "--suite", live.suite, "How thorough to be (default: quick)"),
           command->add_option("--seed", live.seed, "Of the suite's inputs (default: 0)")
               ->type_name("N|random")
               ->transform(DrawnIfRandom),
           command
               ->add_option("--failures", live.failures,
                            "Where to save them (default: lastbit-failures)")
               ->type_name("FOLDER"),
       }) {
    option->needs(kernel)->group("Suite");
  }
}

CLI::Option* AddFile(CLI::App* command, const std::string& flag, std::string& path,
                     const std::string& help) {
  // In `--json cases/*`, the shell makes the first case the report.
  const auto spare_cases = [](const std::string& word) {
    return word.ends_with(kCaseExtension) ? word + " names a case: give the flag a FILE of its own"
                                          : "";
  };
  return command->add_option(flag, path, help)->type_name("FILE")->check(spare_cases);
}

CLI::Option* AddReport(CLI::App* command, const std::string& flag, std::string& path,
                       const std::string& help) {
  return AddFile(command, flag, path, help)->transform([](std::string word) {
    if (word == "-") word = "/dev/stdout";
    if (word == "/dev/stdout" && !ReserveStandardOutput()) {
      throw CLI::ValidationError("another report goes to standard output already");
    }
    return word;
  });
}

template <typename Options>
void AddReports(CLI::App* command, Options& options) {
  for (CLI::Option* option : {
           AddReport(command, "--json", options.json, "For programs"),
           AddReport(command, "--junit", options.junit, "JUnit XML, for CI systems"),
           AddReport(command, "--markdown", options.markdown, "A summary for a pull request"),
           AddReport(command, "--html", options.html, "One page for a browser"),
       }) {
    option->group("Reports");
  }
}

void AddGate(CLI::App* command, VerifyOptions& options) {
  for (CLI::Option* option : {
           command
               ->add_option("--only", options.only, "A name, a prefix or a glob; may be repeated")
               ->type_name("ID")
               ->allow_extra_args(false),
           command->add_option("--shard", options.shard, "Run one of N equal shares")
               ->type_name("I/N"),
           command
               ->add_option("--require", options.require,
                            "Exit 2 unless this much is judged: 90%,200,sinks,lse,heads=128")
               ->type_name("WHAT")
               ->allow_extra_args(false),
           command->add_flag("--list", options.list, "Print the cases' names, and run nothing"),
           command->add_flag("--fail-fast", options.fail_fast,
                             "Stop at the first failure or error"),
           AddFile(command, "--known-failures", options.known_failures,
                   "Cases that must fail, each with its reason"),
       }) {
    option->group("Cases");
  }
  AddReports(command, options);
}

void AddVerify(const Grammar& grammar) {
  auto options = std::make_shared<VerifyOptions>();
  CLI::App* command =
      grammar.app.add_subcommand("verify", "Judge recorded outputs, or a live kernel");
  command->add_option("CASE", options->cases, "Case files, or folders of them");
  AddProfile(command, options->profile);
  AddChoice(command, "--tier", options->tier, "How strictly to judge (default: tight)");
  const auto judge = std::make_shared<JudgeKind>(JudgeKind::kCpu);
  AddChoice(command, "--judge", *judge, "Where attention is judged (default: cpu)");
  AddThreads(command, options->threads);
  AddGate(command, *options);
  AddLive(command, options->live);
  command->callback(
      [grammar, options, judge] { grammar.status = RunVerify(*options, *judge, grammar.origin); });
}

void AddCalibrate(const Grammar& grammar) {
  auto options = std::make_shared<VerifyOptions>();
  auto output = std::make_shared<std::string>();
  CLI::App* command = grammar.app.add_subcommand(
      "calibrate", "Measure a kernel's conventions and arithmetic, and write its profile");
  command->add_option("CASE", options->cases, "Case files of one kernel, or folders of them");
  command->add_option("-o,--output", *output, "Where to write the profile")->required();
  AddProfile(command, options->profile);
  AddThreads(command, options->threads);
  AddLive(command, options->live);
  command->add_option("--only", options->only, "Of the suite: a name, a prefix or a glob")
      ->type_name("ID")
      ->allow_extra_args(false)
      ->needs("--kernel")
      ->group("Suite");
  command->footer("Exit status: that of `lastbit verify` under the profile that is written.");
  command->callback(
      [grammar, options, output] { grammar.status = RunCalibrate(*options, *output); });
}

void AddDiff(const Grammar& grammar) {
  auto options = std::make_shared<DiffOptions>();
  CLI::App* command =
      grammar.app.add_subcommand("diff", "Tell whether a change made any case worse");
  command->add_option("OLD", options->old_side, "A JSON report, a case file or a folder of cases")
      ->required();
  command->add_option("NEW", options->new_side, "The same, after the change")->required();
  AddProfile(command, options->profile);
  const auto set_tier = [options](const std::string& word) {
    options->tier = Parse<Tier>("--tier", word);
  };
  command->add_option_function<std::string>("--tier", set_tier, "For case files (default: tight)")
      ->type_name(Join(AllNames<Tier>(), "|"));
  command->add_flag("--allow-missing", options->allow_missing,
                    "Accept cases that NEW lacks, skips, or has with other inputs");
  command->add_flag("--allow-moved", options->allow_moved,
                    "Accept cases that NEW lacks or has with other inputs, if it judges no fewer");
  AddReports(command, *options);
  AddThreads(command, options->threads);
  command->footer("Exit status: 1 if a case got worse; else 2 if any cannot be compared; else 0.");
  command->callback([grammar, options] { grammar.status = RunDiff(*options, grammar.origin); });
}

void AddEmulate(const Grammar& grammar) {
  auto options = std::make_shared<EmulateOptions>();
  CLI::App* command = grammar.app.add_subcommand("emulate", "Replay a kernel's recipe on the CPU");
  command->add_option("CASE", options->input, "A case file, or a folder of them")->required();
  command->add_option("-o,--output", options->output, "Where to write the replayed case")
      ->required();
  AddProfile(command, options->profile);
  command->add_option("--fault", options->fault, "Plant this fault; `lastbit faults` lists them")
      ->type_name("NAME[:VARIANT]");
  AddThreads(command, options->threads);
  command->callback([grammar, options] { grammar.status = RunEmulate(*options); });
}

void AddIdentify(const Grammar& grammar) {
  auto options = std::make_shared<IdentifyOptions>();
  CLI::App* command = grammar.app.add_subcommand("identify", "Work out a kernel's recipe");
  command->add_option("CASE", options->cases, "Case files of one kernel, or folders of them");
  command->add_option("-o,--output", options->output, "Where to write the profile")->required();
  AddProfile(command, options->profile);
  AddKernelFlags(command, options->flags, AddKernel(command, options->kernel));
  command->add_flag("--from-scratch", options->from_scratch, "Start from no known kernel's recipe");
  command
      ->add_option("--effort", options->effort, "Search this many times as long before giving up")
      ->check(CLI::Range(0.001, 1000.0));
  AddThreads(command, options->threads);
  command->callback([grammar, options] { grammar.status = RunIdentify(*options); });
}

void AddCheckMetadata(const Grammar& grammar) {
  auto options = std::make_shared<MetadataOptions>();
  CLI::App* command = grammar.app.add_subcommand(
      "check-metadata", "Check or build what an engine derives from lengths and a block table");
  command->add_option("BATCH", options->input, "A JSON file or a case file")->required();
  command->add_option("-o,--output", options->output, "Write every derived field")
      ->type_name("FILE");
  AddReport(command, "--json", options->json, "Write a report for programs");
  command->callback([grammar, options] { grammar.status = RunCheckMetadata(*options); });
}

void AddInspect(const Grammar& grammar) {
  auto cases = std::make_shared<std::vector<std::string>>();
  auto profile = std::make_shared<std::string>();
  CLI::App* command = grammar.app.add_subcommand("inspect", "Show what a case file holds");
  command->add_option("CASE", *cases, "Case files, or folders of them")->required();
  AddProfile(command, *profile);
  command->callback([grammar, cases, profile] { grammar.status = RunInspect(*cases, *profile); });
}

void AddProfiles(const Grammar& grammar) {
  auto name = std::make_shared<std::string>();
  CLI::App* command = grammar.app.add_subcommand("profiles", "List the built-in kernel profiles");
  command->add_option("PROFILE", *name, "Print this built-in profile, or check this file");
  command->callback([grammar, name] { grammar.status = RunProfiles(*name); });
}

void AddProbe(const Grammar& grammar) {
  auto options = std::make_shared<ProbeOptions>();
  CLI::App* command = grammar.app.add_subcommand(
      "probe", "Find which models match this GPU's matrix and special-function instructions");
  command->add_option("-o,--output", options->output, "Save each instruction's inputs and results")
      ->type_name("FOLDER");
  command->add_option("--results", options->results, "For each instruction (default: 65536)")
      ->check(CLI::Range(8192, 1 << 22));
  command->add_option("--seed", options->seed, "Of the inputs (default: 0)");
  command->add_option("--hip-library", options->hip_library, "liblastbit_hip_probe.so, for AMD")
      ->type_name("FILE");
  AddThreads(command, options->threads);
  command->callback([grammar, options] { grammar.status = RunProbe(*options); });
}

void AddFaults(const Grammar& grammar) {
  auto name = std::make_shared<std::string>();
  CLI::App* command = grammar.app.add_subcommand("faults", "List the catalogue of kernel faults");
  command->add_option("FAULT", *name, "Describe this fault");
  command->callback([grammar, name] { grammar.status = RunFaults(*name); });
}

// An unset variable, as in --kernel "$KERNEL", must not choose the default.
void RefuseEmptyValues(CLI::App& app) {
  for (CLI::App* command : app.get_subcommands({})) {
    for (CLI::Option* option : command->get_options()) {
      option->check([](const std::string& word) {
        return word.empty() ? "its value is empty; is a variable not set?" : "";
      });
    }
  }
}

int Run(int argc, char** argv) {
  CLI::App app("Tells whether a GPU attention kernel is right, and if not, what is wrong.",
               "lastbit");
  app.footer("Exit status: 1 if a case failed; else 2 on any error, or if none passed; else 0.");
  app.set_version_flag("--version", "lastbit " LASTBIT_VERSION);
  app.require_subcommand(0, 1);
  int status = ExitStatus(Verdict::kError);
  std::vector<std::string> words(argv, argv + argc);
  words.at(0) = "lastbit";
  const RunOrigin origin = {LASTBIT_VERSION, ShellCommand(words)};
  const Grammar grammar{app, status, origin};
  AddVerify(grammar);
  AddCalibrate(grammar);
  AddDiff(grammar);
  AddEmulate(grammar);
  AddIdentify(grammar);
  AddCheckMetadata(grammar);
  AddInspect(grammar);
  AddProfiles(grammar);
  AddFaults(grammar);
  AddProbe(grammar);
  RefuseEmptyValues(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : ExitStatus(Verdict::kError);
  }
  if (app.get_subcommands().empty()) PrintError("a subcommand is needed\n" + app.help());
  return status;
}

}  // namespace
}  // namespace lastbit

int main(int argc, char** argv) {
#ifdef __GLIBC__
  // Each tile of rows takes and frees a few megabytes. Keeping them saves faulting them in again.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
#endif
  try {
    if (argc == 2 && std::string_view(argv[1]) == "worker") lastbit::ServeLibrary();
    return lastbit::RunUntilSignal([&] { return lastbit::Run(argc, argv); });
  } catch (const std::exception& error) {
    lastbit::PrintError(error.what());
    return lastbit::ExitStatus(lastbit::Verdict::kError);
  }
}
