// One compilation for this folder: torch's Python headers take far longer than the files
// themselves.
#include "python/backward.cpp"
#include "python/fallback.cpp"
#include "python/fallback_call.cpp"
#include "python/module.cpp"
#include "python/plans.cpp"
#include "python/recorder.cpp"
#include "python/saving.cpp"
#include "python/scripts.cpp"
#include "python/short_cut.cpp"
#include "python/stand_ins.cpp"
#include "python/walk.cpp"
#include "python/watches.cpp"
