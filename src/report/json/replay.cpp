#include "dryfit/replay.h"
#include "base/json.h"

namespace dryfit {

DRYFIT_JSON_FIELDS(RecordedOutOfMemory, requested_bytes, reserved_bytes, capacity_bytes)

namespace {

Json run_json(const ReplayRun& run) {
  return {{"allocator", run.allocator},
          {"recorded_settings", run.recorded_settings},
          {"packed_start", run.packed_start},
          {"peak_reserved_bytes", run.reserved.peak_bytes},
          {"peak_allocated_bytes", run.peak_allocated_bytes},
          {"final_reserved_bytes", run.reserved.final_bytes},
          {"segments", run.reserved.segment_bytes.size()},
          {"fits", run.fits()},
          {"retries", run.retries},
          {"failed_requests", run.failed_requests},
          {"repeated_out_of_memory", run.repeated_out_of_memory}};
}

}  // namespace

std::string to_json(const ReplayResult& result) {
  Json object = {{"schema", kJsonSchema},
                 {"file", result.file},
                 {"device", result.device},
                 {"allocations", result.allocations},
                 {"memory_bytes", json_or_null(result.memory_bytes)}};
  object.update(run_json(result.runs.front()));
  object["recorded"] = {{"peak_reserved_bytes", result.recorded.peak_bytes},
                        {"final_reserved_bytes", result.recorded.final_bytes},
                        {"segments", result.recorded.segment_bytes.size()},
                        {"reproduced", result.reproduced},
                        {"out_of_memory", result.out_of_memory}};
  Json& alternatives = object["alternatives"] = Json::array();
  for (auto run = result.runs.begin() + 1; run != result.runs.end(); ++run) alternatives.push_back(run_json(*run));
  object["better_allocator"] = result.better_run ? Json(result.runs[*result.better_run].allocator) : Json();
  object["gain_is_doubtful"] = result.gain_is_doubtful;
  object["assumptions"] = result.assumptions;
  return dump_json(object);
}

}  // namespace dryfit
