// lastbit._core: the engine as the package's private modules see it.
// pybind11 is slow to compile, so no other source file includes it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "emulator/cache/quantize_tensor.h"
#include "emulator/case/case_file.h"
#include "python/extension/interruptible.h"
#include "support/relay.h"
#include "verify/api/calibration.h"
#include "verify/api/coverage.h"
#include "verify/api/emulation.h"
#include "verify/api/identification.h"
#include "verify/api/in_place.h"
#include "verify/api/inputs.h"
#include "verify/api/kernel_session.h"
#include "verify/api/pages_in_use.h"
#include "verify/engine/field_check.h"
#include "verify/ops/attention/cuda/driver.h"
#include "verify/ops/metadata/batch_json.h"
#include "verify/ops/registry.h"
#include "verify/profile/built_in.h"
#include "verify/report/findings_report.h"
#include "verify/report/html_report.h"
#include "verify/report/standing.h"
#include "verify/report/text_report.h"
#include "verify/run/diagnosis.h"
#include "verify/run/file_findings.h"

static_assert(PYBIND11_VERSION_MAJOR >= 3, "older releases are silently wrong with NumPy 2");

namespace lastbit {
namespace {

namespace py = pybind11;
using namespace py::literals;

using Chosen = std::optional<Profile>;
using Threads = std::optional<int>;
using Word = std::optional<std::string>;

// Text from a file or a kernel need not be UTF-8.
py::str Decoded(std::string_view text) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

py::tuple Decoded(const std::vector<std::string>& texts) {
  py::list decoded;
  for (const std::string& text : texts) decoded.append(Decoded(text));
  return decoded;
}

// A device's number, and a stream on it.
using Stream = std::optional<std::pair<int, uintptr_t>>;

Execution On(Threads threads, const Gpu* gpu = nullptr) {
  return {threads.value_or(AvailableThreads()), {}, gpu};
}

std::unique_ptr<Gpu> GpuOf(const Stream& stream) {
  return stream ? OpenGpu({stream->first, stream->second}) : nullptr;
}

Tensor Borrowed(const std::string& dtype, Shape shape, Shape strides, uintptr_t address,
                const py::object& owner) {
  const auto release = [](PyObject* object) {
    const py::gil_scoped_acquire acquired;
    Py_DECREF(object);
  };
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto* data = reinterpret_cast<const std::byte*>(address);
  // The owner points at the data, which is how RequireUnchanged finds a file behind it.
  const std::shared_ptr<PyObject> held(owner.inc_ref().ptr(), release);
  return {Parse<DType>("dtype", dtype), std::move(shape), std::move(strides), data,
          std::shared_ptr<const void>(held, data)};
}

Tensor Adopted(const Shape& shape, std::vector<double> values) {
  const auto owner = std::make_shared<std::vector<double>>(std::move(values));
  return {DType::kF64, shape, ContiguousStrides(shape),
          reinterpret_cast<const std::byte*>(owner->data()), owner};
}

py::dict FieldsOf(const ErrorFigures& figures, int64_t rows) {
  return py::dict("rms"_a = figures.rms, "gain"_a = figures.gain,
                  "median_ulps"_a = figures.median_ulps, "p99_ulps"_a = figures.p99_ulps,
                  "rows"_a = rows);
}

py::dict FieldsOf(const Calibrated& calibrated) {
  return py::dict("passed"_a = calibrated.verdict == Verdict::kPass,
                  "failures"_a = Decoded(calibrated.failures),
                  "report"_a = Decoded(calibrated.report), "toml"_a = Decoded(calibrated.profile));
}

// Drawing a result's plots takes longer than judging a small call, so it waits until they are
// shown.
struct Html {
  CaseResult result;
  std::vector<RunFinding> findings;

  py::str Draw() const { return Decoded(HtmlFragment(result, findings)); }
};

py::dict FieldsOf(const CaseResult& result, std::span<const RunFinding> findings) {
  py::list found;
  for (const RunFinding& one : findings) {
    found.append(py::make_tuple(Decoded(one.summary), Decoded(one.cases), Decoded(one.profile)));
  }
  const Shape shape = {std::ssize(result.row_ratios) / result.row_width, result.row_width};
  return py::dict("name"_a = Decoded(result.name), "verdict"_a = Name(result.verdict),
                  "tier"_a = Name(result.tier), "profile"_a = Decoded(result.profile),
                  "worst_ratio"_a = result.worst_ratio, "blind_share"_a = result.blind_share,
                  "differing"_a = result.differing, "compared"_a = result.compared,
                  "dequantization"_a = result.dequantization, "judge"_a = Name(result.judge),
                  "diagnosis"_a = Decoded(result.diagnosis), "message"_a = Decoded(result.summary),
                  "report"_a = Decoded(FindingsText(findings) + CaseText(result)),
                  "html"_a = Html{result, {findings.begin(), findings.end()}}, "findings"_a = found,
                  "row_ratios"_a = TensorOfValues(kFp32, shape, result.row_ratios));
}

py::dict FieldsOf(Expected expected) {
  const Shape& shape = expected.shape;
  const bool has_allowance = expected.allowance.size() == expected.reference.size();
  py::dict fields("reference"_a = Adopted(shape, std::move(expected.reference)));
  if (has_allowance) fields["allowance"] = Adopted(shape, std::move(expected.allowance));
  py::dict terms;
  for (auto& [name, values] : expected.terms)
    terms[name.c_str()] = Adopted(shape, std::move(values));
  fields["terms"] = terms;
  return fields;
}

// The names of tensors, metadata, outputs, and tensors of real numbers.
std::array<std::vector<std::string>, 4> KeywordsOf(const std::string& op) {
  std::array<std::vector<std::string>, 4> names;
  auto& [tensors, metadata, outputs, reals] = names;
  for (const Field& field : OpNamed(op).Fields()) {
    if (field.role == FieldRole::kRefused) continue;
    (field.IsTensor() ? tensors : metadata).push_back(field.name);
    if (field.IsOutput()) outputs.push_back(field.name);
    if (field.kind == FieldKind::kReals) reals.push_back(field.name);
  }
  return names;
}

void BindCases(py::module_& module) {
  py::class_<Tensor>(module, "Tensor", py::module_local())
      .def(py::init(&Borrowed))
      .def("layout", [](const Tensor& tensor) {
        return py::make_tuple(Name(tensor.dtype), tensor.shape, tensor.strides,
                              reinterpret_cast<uintptr_t>(tensor.data));
      });
  py::class_<Case>(module, "Case", py::module_local())
      .def(py::init<std::string, decltype(Case::metadata), decltype(Case::tensors)>())
      .def("parts", [](const Case& source) {
        return py::make_tuple(Decoded(source.name), source.metadata, source.tensors);
      });
  py::class_<Profile>(module, "Profile", py::module_local())
      .def(py::init(&LoadProfile))
      .def(py::init(&ParseProfile));

  module.def("op_names", &OpNames);
  module.def("profile_names", [] {
    std::vector<std::string_view> names;
    for (const BuiltInProfile& entry : BuiltInProfiles()) names.push_back(entry.name);
    return names;
  });
  module.def("case_names", &KeywordsOf);
  module.def("field_meant", [](const std::string& op, const std::string& name, const Word& value) {
    const Field* field = FieldMeant(OpNamed(op).Fields(), name);
    if (field == nullptr) return py::object(py::none());
    return py::object(py::make_tuple(field->name, field->role == FieldRole::kRefused,
                                     value && SaysNeutral(*field, *value)));
  });
  module.def("unknown_name", [](const std::string& what, const std::string& name,
                                const std::vector<std::string>& known) {
    return Decoded(UnknownName(what, name, known));
  });
  module.def("case_paths", [](const std::string& path) {
    py::list paths;
    for (const std::string& found : CasePaths({path})) paths.append(py::bytes(found));
    return paths;
  });
  module.def("load", [](const std::string& path) { return LoadCase(path); });
  module.def("save", [](const Case& source, const std::string& path) {
    RequireUnchanged(source);
    Interruptibly([&] { SaveCase(WithVersion(source), path); });
  });
  module.def("write_text",
             [](const std::string& path, const std::string& text) { WriteFile(path, text); });
  module.def("paged_tensor_names", &PagedTensorNames);
  module.def("strides_of", [](Case source) {
    RecordStrides(source);
    return source.metadata;
  });
  module.def("pages_in_use", [](const Case& source, const Chosen& chosen) {
    const PagesInUse found =
        Interruptibly([&] { return FindPagesInUse(source, ProfileFor(source, chosen)); });
    return py::make_tuple(found.rest, found.kept);
  });
}

py::dict WithStudy(py::dict fields, const std::optional<ErrorStudy>& study) {
  if (study) {
    fields["error"] = FieldsOf(study->measured, study->rows);
    fields["predicted_error"] = FieldsOf(study->predicted, study->rows);
  }
  return fields;
}

py::dict Verify(const Case& source, const Chosen& chosen, const std::string& tier, Threads threads,
                const Stream& stream) {
  FileFindings findings;
  std::optional<ErrorStudy> study;
  const CaseResult judged = Interruptibly([&] {
    const std::unique_ptr<Gpu> gpu = GpuOf(stream);
    const Execution execution = On(threads, gpu.get());
    const Profile profile = ProfileFor(source, chosen);
    CaseResult result = VerifyCase(source, profile, Parse<Tier>("tier", tier), execution);
    if (result.verdict == Verdict::kFail) findings.Study(source, profile, execution, "", result);
    if (result.verdict != Verdict::kError)
      study = OpNamed(source.OpName()).Study(source, result, profile);
    return result;
  });
  return WithStudy(FieldsOf(judged, findings.Findings()), study);
}

// Empty unless the case passes.
py::dict VerifyInPlace(const Case& source, const std::vector<std::string>& on_gpu,
                       const Chosen& chosen, const std::string& tier, Threads threads,
                       const Stream& stream) {
  const std::optional<Passed> passed = Interruptibly([&] {
    return PassInPlace(source, on_gpu, ProfileFor(source, chosen), Parse<Tier>("tier", tier),
                       On(threads, GpuOf(stream).get()));
  });
  return passed ? WithStudy(FieldsOf(passed->result, {}), passed->study) : py::dict();
}

py::tuple Emulate(const Case& source, const Chosen& chosen, const std::string& fault,
                  Threads threads) {
  std::vector<std::string> notes;
  const Case emulated = Interruptibly(
      [&] { return Emulated(source, ProfileFor(source, chosen), fault, On(threads), notes); });
  RequireUnchanged(source);
  return py::make_tuple(emulated, Decoded(notes));
}

py::tuple ExpectOf(const Case& source, const Chosen& chosen, const Word& tier, const Word& form,
                   Threads threads) {
  ExpectationSettings settings;
  if (tier) settings.tier = Parse<Tier>("tier", *tier);
  if (form) settings.form = Parse<Dequantization>("dequantization", *form);
  if (settings.tier == Tier::kExact) {
    Refuse("the tier 'exact' has no budget: use 'tight' or 'bound'");
  }
  CheckFields(source);
  Expectations found = Interruptibly([&] {
    return OpNamed(source.OpName())
        .Expect(source, ProfileFor(source, chosen), settings, On(threads));
  });
  RequireUnchanged(source);
  const py::object lse = found.lse ? py::object(FieldsOf(std::move(*found.lse))) : py::none();
  return py::make_tuple(FieldsOf(std::move(found.out)), lse,
                        found.form ? Word(Name(*found.form)) : Word());
}

KernelOptions KernelFlags(const py::dict& flags) {
  KernelOptions options;
  options.echo = Relay;
  const auto read = [&]<typename Value>(const char* name, Value& value) {
    if (flags.contains(name)) value = flags[name].cast<Value>();
  };
  read("dtypes", options.dtypes);
  read("heads", options.heads);
  read("kv_heads", options.kv_heads);
  read("head_dims", options.head_dims);
  read("page_sizes", options.page_sizes);
  read("device", options.device);
  read("python", options.python);
  read("timeout", options.timeout);
  read("command", options.command);
  if (flags.contains("lse_base")) {
    options.lse_base = Parse<LseBase>("lse_base", flags["lse_base"].cast<std::string>());
  }
  return options;
}

py::dict IdentifyFrom(const std::vector<Case>& cases, const std::string& kernel,
                      const py::dict& flags, const Chosen& chosen, bool from_scratch, double effort,
                      Threads threads) {
  IdentifyOptions options;
  options.kernel = kernel;
  options.flags = KernelFlags(flags);
  options.from_scratch = from_scratch;
  options.effort = effort;
  const Identified identified =
      Interruptibly([&] { return Identify(cases, options, chosen, On(threads)); });
  for (const Case& source : cases) RequireUnchanged(source);
  return py::dict("exact"_a = identified.found.IsExact(),
                  "unsettled"_a = Decoded(identified.found.unsettled),
                  "report"_a = Decoded(identified.report), "toml"_a = Decoded(identified.profile));
}

py::dict CalibrateFromCases(const std::vector<Case>& cases, const Chosen& chosen, Threads threads) {
  return FieldsOf(
      Interruptibly([&] { return CalibrateCases(cases, chosen, Tier::kTight, "", On(threads)); }));
}

py::dict CalibrateFromKernel(const std::string& kernel, const py::dict& flags, const Chosen& chosen,
                             const std::string& suite, uint64_t seed,
                             const std::vector<std::string>& only, Threads threads) {
  VerifyOptions options;
  options.only = only;
  options.threads = On(threads).threads;
  options.live = {kernel, KernelFlags(flags), Parse<SuiteSize>("suite", suite), seed};
  return FieldsOf(Interruptibly([&] { return CalibrateKernel(options, chosen, "", On(threads)); }));
}

py::tuple CheckBatch(const std::string& json) {
  const MetadataReport report = Interruptibly([&] { return CheckMetadata(ParseBatch(json)); });
  const Verdict verdict = report.findings.empty() ? Verdict::kPass : Verdict::kFail;
  return py::make_tuple(MetadataJson(report, verdict, report.Summary()), FieldsJson(report.built));
}

void BindNumbers(py::module_& module) {
  module.def("round_to", [](const Tensor& source, const std::string& format,
                            const std::string& rounding, bool saturate) {
    return Interruptibly([&] {
      return RoundTensor(source, format == "e4m3" ? kE4m3 : FormatNamed(format),
                         Parse<Rounding>("rounding", rounding),
                         saturate ? Overflow::kSaturate : Overflow::kNonFinite);
    });
  });
  module.def("quantize", [](const Tensor& source, const std::string& format,
                            std::optional<int64_t> group, const Word& scale_rule) {
    const QuantizedTensor result =
        Interruptibly([&] { return QuantizeAs(source, format, group, scale_rule); });
    return py::make_tuple(result.values, result.scale, result.dequantized);
  });
}

// It outlives every session.
const Gpu* FirstGpuIf(bool wanted) {
  if (!wanted) return nullptr;
  static const std::unique_ptr<Gpu> gpu = OpenGpu({});
  return gpu.get();
}

std::unique_ptr<KernelSession> OpenSession(const std::string& kernel, const py::dict& flags,
                                           const py::dict& run, Threads threads, bool on_gpu) {
  VerifyOptions options;
  options.gpu = FirstGpuIf(on_gpu);
  options.profile = run["profile"].cast<std::string>();
  options.tier = Parse<Tier>("tier", run["tier"].cast<std::string>());
  options.threads = On(threads).threads;
  options.live.kernel = kernel;
  options.live.flags = KernelFlags(flags);
  options.live.suite = Parse<SuiteSize>("suite", run["suite"].cast<std::string>());
  options.live.seed = run["seed"].cast<uint64_t>();
  options.only = run["only"].cast<std::vector<std::string>>();
  options.live.failures = run["failures"].cast<std::string>();
  options.known_failures = run["known_failures"].cast<std::string>();
  return Interruptibly([&] {
    const std::string& path = options.known_failures;
    return std::make_unique<KernelSession>(
        options, KernelSession::Saving::kEvery,
        path.empty() ? KnownFailures() : KnownFailures(ReadTextFile(path), path));
  });
}

using DemandPairs = std::vector<std::pair<std::string, std::string>>;

DemandPairs Pairs(std::span<const Detail> demands) {
  DemandPairs pairs;
  for (const auto& [label, value] : demands) pairs.emplace_back(label, value);
  return pairs;
}

// Each test is whether it was judged, its demands and its declined ones.
py::tuple CoverageOfTests(const std::vector<std::tuple<bool, DemandPairs, DemandPairs>>& tests,
                          const std::vector<std::string>& require) {
  std::vector<CaseResult> results;
  for (const auto& [judged, demands, declined] : tests) {
    CaseResult& result = results.emplace_back();
    result.verdict = judged ? Verdict::kPass : Verdict::kSkipped;
    for (const auto& [label, value] : demands) result.demands.push_back({label, value});
    for (const auto& [label, value] : declined) result.declined_demands.push_back({label, value});
  }
  const Coverage coverage = CoverageOf(results, ParseRequirements(require));
  return py::make_tuple(CoverageText(coverage), coverage.shortfall);
}

void BindSessions(py::module_& module) {
  py::class_<KernelSession>(module, "KernelSession", py::module_local())
      .def(py::init(&OpenSession))
      .def("ids", &KernelSession::Ids)
      .def("warnings", [](const KernelSession& session) { return Decoded(session.Warnings()); })
      .def("run", [](KernelSession& session, size_t trial, Threads threads, bool on_gpu) {
        const CaseResult result =
            Interruptibly([&] { return session.Run(trial, On(threads, FirstGpuIf(on_gpu))); });
        std::vector<RunFinding> findings;
        if (result.verdict == Verdict::kFail) findings = session.Findings();
        std::erase_if(findings, [&](const RunFinding& one) {
          return std::ranges::count(one.cases, result.name) == 0;
        });
        return py::make_tuple(Name(StandingOf(result)), Decoded(result.summary),
                              Decoded(FindingsText(findings) + CaseText(result)),
                              Decoded(result.known_failure), Pairs(result.demands),
                              Pairs(result.declined_demands));
      });
  module.def("coverage", &CoverageOfTests);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
void Translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    py::set_error(PyExc_ValueError, Decoded(Printable(error.what())));
  }
}

}  // namespace
}  // namespace lastbit

PYBIND11_MODULE(_core, module) {
  using namespace lastbit;
  pybind11::register_local_exception_translator(&Translate);
  BindCases(module);
  BindNumbers(module);
  BindSessions(module);
  py::class_<Html>(module, "Html", py::module_local())
      .def("__str__", &Html::Draw)
      .def("__reduce__", [](const Html& html) {
        const py::str text = html.Draw();
        return py::make_tuple(py::type::of(text), py::make_tuple(text));
      });
  module.def("verify", &Verify);
  module.def("pass_in_place", &VerifyInPlace);
  module.def("load_judge", [](int device, const std::string& nvrtc_folders) {
    Interruptibly([&] { OpenGpu({device, 0, nvrtc_folders}); });
  });
  module.def("emulate", &Emulate);
  module.def("expect", &ExpectOf);
  module.def("calibrate_cases", &CalibrateFromCases);
  module.def("calibrate_kernel", &CalibrateFromKernel);
  module.def("identify", &IdentifyFrom);
  module.def("check_batch", &CheckBatch);
}
