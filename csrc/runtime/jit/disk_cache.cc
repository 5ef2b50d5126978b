// An entry is a line with the key, a line with the hash of its bytes, and those bytes.
#include "runtime/jit/disk_cache.h"

#include <filesystem>
#include <fstream>
#include <random>

#include "device/error.h"

namespace jaxconv::jit {

static std::string hash_of(const std::string& bytes) {
  return concat(std::hex, std::hash<std::string>()(bytes));
}

std::string cached_on_disk(const std::string& folder, const std::string& key,
                           const std::function<std::string()>& make) {
  const std::string path = concat(folder, "/", hash_of(key), ".kernel");
  std::ifstream stored(path, std::ios::binary);
  std::string stored_key, stored_hash;
  std::getline(std::getline(stored, stored_key), stored_hash);
  std::string bytes = concat(stored.rdbuf());
  if (stored_key == key && stored_hash == hash_of(bytes)) return bytes;

  bytes = make();
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::string draft = concat(path, ".", std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  file << key << '\n' << hash_of(bytes) << '\n' << bytes;
  file.close();
  if (file) std::filesystem::rename(draft, path, ignored);
  std::filesystem::remove(draft, ignored);
  return bytes;
}

}  // namespace jaxconv::jit
