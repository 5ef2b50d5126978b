// Lists the ways in which the wgmma kernels can run a pass.
#include <algorithm>
#include <map>

#include "conv/dense/wgmma/cut.h"

namespace jaxconv::conv::wgmma {
namespace {

constexpr int kLeastGroups = 4, kMostGroups = kMostColumns / kGroupColumns;
constexpr int kMostSourceBoxes = 8, kMostConsumers = 3;
// The producer's code is unrolled over a slot's rows.
constexpr int kMostSlotBytes = 80 << 10;

// A row of up to this many units is packed sooner by one block than by two kernels.
constexpr int kMostUnsurveyedUnits = 80;

// The columns of sums that fit a consumer's registers, beside so many other warpgroups.
constexpr int most_columns(int consumers) { return consumers == 2 ? kMostColumns : 192; }

// A carry takes half as many registers again, and a producer that computes keeps more of them.
int most_gathered_columns(const Layout& l) {
  if (l.consumers == 2) return l.carries ? 224 : kMostColumns;
  return l.carries ? 112 : l.producer_copies() ? most_columns(l.consumers) : 176;
}

class Search {
 public:
  Search(const Pass& pass, const cuda::Device& device, int64_t workspace_bytes)
      : pass_(pass), device_(device), workspace_bytes_(workspace_bytes) {
    for (Stream& stream : streams_for(pass)) {
      stream_ = std::make_shared<Stream>(std::move(stream)), ++streams_;
      Layout l = stream_->layout;
      int least_padded = INT_MAX;
      for (int slice = l.row_channels(); slice; slice -= l.step_depth()) {
        if (round_up(l.source.channels, slice) >= least_padded || l.head_channels() % slice)
          continue;
        if (pass.neighbours.prologue.normalises && slice < l.source.channels) break;
        least_padded = round_up(l.source.channels, l.slice = slice);
        pass.writes == Writes::kKernel ? try_correlations(l) : try_gathers(l);
      }
    }
  }

  std::vector<Rated<Cut>> best(int limit) const {
    std::vector<Rated<Cut>> cuts;
    for (const auto& entry : best_) cuts.push_back(entry.second);
    std::stable_sort(cuts.begin(), cuts.end(),
                     [](auto& a, auto& b) { return a.cycles < b.cycles; });
    cuts.resize(lesser(limit, int(cuts.size())));
    for (Rated<Cut>& rated : cuts) rated.name = name_of(rated.cut.layout);
    return cuts;
  }

 private:
  static std::string name_of(const Layout& l) {
    const std::string name =
        concat("wgmma", l.is_fp8 ? " fp8" : "", " strip=", l.strip_columns, "/", l.columns,
               " views=", l.views, " tile=", l.tile_groups, "x", l.group_rows, " slice=", l.slice,
               " bands=", l.bands, l.ahead ? " ahead" : "");
    if (l.gathers()) return l.parts > 1 ? concat(name, " parts=", l.parts) : name;
    return concat(name, " job=", l.job_slices, "x", l.job_taps, " atoms=", l.consumers,
                  l.joins_atoms ? "x" : "+", l.atoms, " parts=", l.parts);
  }

  bool set_tile(Layout& l, int groups) const {
    l.tile_groups = groups, l.tiles = int(ceil_div(stream_->length, l.tile_pitch()));
    const int room = device_.shared_bytes_per_block(1) - kControlBytes - l.weight_ring_bytes();
    const int least_ring = 2 * l.slot_bytes();
    l.staged_batches = l.converts() * std::clamp((room - least_ring) / kStagedBytes,
                                                 kLeastStagedBatches, kMostStagedBatches);
    l.slots = lesser((room - l.staged_batches * kStagedBytes) / l.slot_bytes(), kMostSlots);
    return l.slots >= 2 && l.slot_bytes() <= kMostSlotBytes;
  }

  void try_gathers(Layout l) {
    auto is_long = [&](const Phase& p) { return p.taps * l.slices() > kMostFp8Products / l.slice; };
    l.carries = l.is_fp8 && std::any_of(stream_->phases.begin(), stream_->phases.end(), is_long);
    for (l.bands = 1; l.bands <= lesser(kMostConsumers, ceil_div(l.target.channels, kBand));
         ++l.bands) {
      l.consumers = greater(l.bands, 2), l.stretches = stretches_for(l);
      const int most_groups = most_gathered_columns(l) / kGroupColumns;
      for (int groups = kLeastGroups; groups <= most_groups && set_tile(l, groups); ++groups)
        try_sharing(l);
    }
  }

  int stretches_for(const Layout& l) const {
    const int units = l.taps * l.slices();
    if (!l.is_scaled() || l.standardises() || units <= kMostUnsurveyedUnits) return 1;
    const int most = std::clamp(device_.multiprocessors / l.row_scales(), 1, units / kPackedUnits);
    return ceil_div(units, ceil_div(units, most));
  }

  // Each part needs a chunk of every phase, and a multiprocessor.
  void try_sharing(Layout l) {
    l.parts = 1;
    int64_t most = l.is_fp8 ? 1 : device_.multiprocessors / l.items();
    for (const Phase& phase : stream_->phases) most = lesser(most, phase.views * l.slices());
    add(l);
    while (l.parts < most) l.parts = int(lesser(l.parts + 1 + l.parts / 4, most)), add(l);
  }

  void try_correlations(Layout l) {
    for (const auto& [consumers, bands] : {std::pair{3, 1}, {2, 1}, {2, 2}, {3, 3}}) {
      if (bands > ceil_div(l.target.channels, kBand)) continue;
      l.consumers = consumers, l.bands = bands;
      const int team = consumers / bands, room = team * (most_columns(consumers) / l.slice);
      for (int slices = 1; slices <= lesser(room, l.slices()); ++slices) {
        l.job_slices = slices, l.job_taps = ceil_div(l.taps, ceil_div(l.taps, room / slices));
        l.atoms = ceil_div(slices * l.job_taps, team), l.job_views = most_views(l.job_taps);
        if (l.source_boxes() > kMostSourceBoxes) continue;
        for (int groups = kLeastGroups; groups <= kMostGroups && set_tile(l, groups);
             groups += kLeastGroups)
          try_parts(l);
      }
    }
  }

  int most_views(int job_taps) const {
    const std::vector<Tap>& taps = stream_->taps;
    int most = 0;
    for (size_t first = 0; first < taps.size(); first += job_taps)
      most = greater(most,
                     taps[lesser(first + job_taps, taps.size()) - 1].view - taps[first].view + 1);
    return most;
  }

  // The columns of a transposed operand come in blocks of a whole row, which may lie any distance
  // apart. Those of atoms that a job lacks must be in the slot too.
  bool are_evenly_spaced(const Layout& l) const {
    for (int first_tap = 0; first_tap < l.taps; first_tap += l.job_taps) {
      for (int first = 0; first < l.consumers / l.bands * l.atoms; first += l.atoms) {
        auto offset = [&](int atom) {
          return l.atom_offset(stream_->taps.data(), first_tap, first + atom);
        };
        const int start = greater(offset(0), 0), pitch = greater(offset(1) - start, 0);
        for (int atom = 1; atom < l.atoms; ++atom) {
          const int even = start + atom * pitch;
          if (offset(atom) < 0 ? even + l.tile_pitch() * kRowBytes > l.slot_bytes()
                               : offset(atom) != even)
            return false;
        }
      }
    }
    return l.slice == kBand;
  }

  // The jobs behind the last full wave may be split, over one wave or two.
  void try_parts(Layout l) {
    const int blocks = device_.multiprocessors, rest = l.jobs() % blocks;
    l.joins_atoms = are_evenly_spaced(l), l.whole_jobs = l.jobs(), l.parts = 1;
    add(l);
    for (int waves = 1; waves <= 2 && rest; ++waves) {
      const int64_t affordable = workspace_bytes_ / (int64_t(rest) * l.job_vectors() * 16);
      l.whole_jobs = l.jobs() - rest,
      l.parts = int(lesser(lesser(waves * blocks / rest, l.job_tiles()), affordable));
      if (l.parts > 1) add(l);
    }
  }

  void add(Layout l) {
    // Copies can run ahead of a prologue only at the cost of a slot.
    const bool may_run_ahead = l.has_prologue() && !l.converts() && l.slots > 2;
    keep(l);
    if (may_run_ahead) l.ahead = l.slots / 2, keep(l);
  }

  // Of those that differ only in their sizes, it keeps the best.
  void keep(const Layout& l) {
    const Cut cut{stream_, l};
    if (cut.workspace_bytes() > workspace_bytes_ || l.items() > INT_MAX / 2) return;
    const double cycles = cycles_of(pass_, cut, device_);
    const auto [kept, is_new] = best_.try_emplace(
        {streams_, l.slice, l.consumers, l.bands, l.ahead > 0, l.sharing_warps() > 0},
        Rated<Cut>{cut, cycles});
    if (cycles < kept->second.cycles) kept->second = {cut, cycles};
  }

  const Pass& pass_;
  const cuda::Device& device_;
  const int64_t workspace_bytes_;
  std::shared_ptr<const Stream> stream_;
  int streams_ = 0;
  std::map<std::array<int, 6>, Rated<Cut>> best_;
};

}  // namespace

std::vector<Rated<Cut>> cuts_for(const Pass& pass, const cuda::Device& device,
                                 int64_t workspace_bytes, int limit) {
  return Search(pass, device, workspace_bytes).best(limit);
}

}  // namespace jaxconv::conv::wgmma
