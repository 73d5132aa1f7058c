// The subcommands. Each throws if it cannot go on at all, and reports a photo that it skips.
#pragma once

#include "tool/options.h"
#include "tool/report.h"

namespace onepass::tool {

void run_correct(const Options& options, Report& report);
void run_fit(const Options& options, Report& report);
void run_apply(const Options& options, Report& report);
void run_undo(const Options& options, Report& report);
void run_lut(const Options& options, Report& report);

}  // namespace onepass::tool
