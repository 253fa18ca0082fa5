#include "dryfit/replay.h"
#include "report/json/fields.h"

namespace dryfit {

DRYFIT_RECORD(RecordedOutOfMemory, requested_bytes, reserved_bytes, capacity_bytes)

namespace {

Json reserved_json(const ReservedMemory& reserved) {
  return {{"peak_reserved_bytes", reserved.peak_bytes},
          {"final_reserved_bytes", reserved.final_bytes},
          {"segments", reserved.segment_bytes.size()}};
}

Json run_json(const ReplayRun& run) {
  return merged({DRYFIT_JSON_OF(run, allocator, recorded_settings, packed_start, peak_allocated_bytes, retries,
                                failed_requests, repeated_out_of_memory),
                 reserved_json(run.reserved),
                 {{"fits", run.fits()}}});
}

}  // namespace

std::string to_json(const ReplayResult& result) {
  Json object = merged({{{"schema", kJsonSchema}},
                        DRYFIT_JSON_OF(result, file, device, allocations, memory_bytes),
                        run_json(result.runs.front())});
  object["recorded"] = merged({reserved_json(result.recorded), DRYFIT_JSON_OF(result, reproduced, out_of_memory)});
  Json& alternatives = object["alternatives"] = Json::array();
  for (auto run = result.runs.begin() + 1; run != result.runs.end(); ++run) alternatives.push_back(run_json(*run));
  object["better_allocator"] = result.better_run ? Json(result.runs[*result.better_run].allocator) : Json();
  return dump_json(merged({object, DRYFIT_JSON_OF(result, gain_is_doubtful, assumptions)}));
}

}  // namespace dryfit
