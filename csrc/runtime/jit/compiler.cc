#include "runtime/jit/compiler.h"

#include <atomic>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>

#include "device/error.h"
#include "runtime/disk_cache.h"
#include "runtime/jit/nvrtc.h"

namespace jaxconv::jit {
namespace {

std::string dump_path;
std::atomic<bool> has_failed = false;

std::vector<std::string> options_for(int architecture) {
  return {concat("-arch=sm_", architecture, architecture == 90 ? "a" : ""), "-std=c++17",
          "-default-device"};
}

void write(const std::string& path, const std::string& text) {
  require(bool(std::ofstream(path) << text << std::flush), "cannot write ", path);
}

}  // namespace

std::string define(const char* macro, const std::vector<int>& fields) {
  std::string line = concat("#define ", macro);
  for (int field : fields) line += concat(" Field{", field, "},");
  return line + "\n";
}

void dump_to(std::string folder) { dump_path = std::move(folder); }

std::string check(int architecture) {
  static std::mutex mutex;
  static auto& verdicts = *new std::map<int, std::string>;
  const std::lock_guard lock(mutex);
  const auto [verdict, is_new] = verdicts.try_emplace(architecture);
  try {
    if (is_new) run_nvrtc("__global__ void probe() {}", options_for(architecture));
  } catch (const std::exception& error) {
    verdict->second = error.what();
    has_failed = true;
  }
  return verdict->second;
}

bool is_available() { return !has_failed; }

void set_available(bool is_so) { has_failed = !is_so; }

std::string compile(const Source& source, int architecture) {
  const std::vector<std::string> options = options_for(architecture);
  const std::string text = concat(define("JAXCONV_CONSTANTS", source.constants),
                                  define("JAXCONV_PROGRAM", source.program), source.definitions,
                                  "#include \"", source.header, "\"\n");
  std::string key = text + nvrtc_version();
  for (const std::string& option : options) key += " " + option;
  if (dump_path.empty()) {
    if (const auto kept = disk_cache::read(disk_cache::Kind::kKernel, key)) return *kept;
    const std::string machine_code = run_nvrtc(text, options).machine_code;
    disk_cache::write(disk_cache::Kind::kKernel, key, machine_code);
    return machine_code;
  }
  const std::filesystem::path header = source.header;
  const std::string stem = concat(dump_path, "/", header.parent_path().filename().string(), "_",
                                  header.stem().string(), "_", std::hash<std::string>()(key));
  write(stem + ".cu", text);
  const Compiled compiled = run_nvrtc(text, options);
  write(stem + ".ptx", compiled.ptx);
  return compiled.machine_code;
}

}  // namespace jaxconv::jit
